// Exponentials and logarithms without branches or calls, so that the CPU's loops vectorise.
#pragma once

#include <bit>
#include <numbers>

#include "rules/numeric.h"

namespace toc {

template <class Real>
inline constexpr Real kLeastNormal = std::numeric_limits<Real>::min();

// That T can hold, and that is normal in the type of the arithmetic.
template <class T>
inline constexpr RealOf<T> kLeastPositive = kLeastNormal<RealOf<T>>;
template <>
inline constexpr float kLeastPositive<Half> = 0x1p-24F;

template <class T>
inline constexpr RealOf<T> kLargest = std::numeric_limits<T>::max();
template <>
inline constexpr float kLargest<Half> = 65504;
template <>
inline constexpr float kLargest<BFloat16> = 0x1.fep127F;

template <class Real>
using BitsOf = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// `condition ? a : b`. Given several of those, GCC makes branches that it then cannot vectorise.
template <class Real>
TOC_INLINE Real choose(bool condition, Real a, std::type_identity_t<Real> b) {
#ifdef __CUDA_ARCH__
  return condition ? a : b;
#else
  using Bits = BitsOf<Real>;
  const Bits mask = -static_cast<Bits>(condition);
  return bit_cast<Real>((bit_cast<Bits>(a) & mask) | (bit_cast<Bits>(b) & ~mask));
#endif
}

// Unlike &&, this has no branches, and so vectorises.
template <class... Conditions>
TOC_INLINE bool all(Conditions... conditions) {
  return (static_cast<int>(conditions) & ...) != 0;
}

// Whether an early return saves work. A vector loop computes both sides of a branch.
#ifdef __CUDA_ARCH__
inline constexpr bool kBranchesPay = true;
#else
inline constexpr bool kBranchesPay = false;
#endif

// These keep a NaN.
template <class Real>
TOC_INLINE Real between(Real value, Real least, Real most) {
  return choose(value < least, least, choose(value > most, most, value));
}

template <class Real>
TOC_INLINE Real limited(Real value, Real limit) {
#if __CUDA_ARCH__ >= 860
  if constexpr (std::is_same_v<Real, float>) {
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
  }
#endif
#ifdef __CUDA_ARCH__
  return std::copysign(at_most(std::abs(value), limit), value);
#else
  return between(value, -limit, limit);
#endif
}

// Turns an overflow into the largest finite number.
template <class Real>
TOC_INLINE Real saturated(Real value) {
#ifdef __CUDA_ARCH__
  return limited(value, kLargest<Real>);
#else
  return bit_cast<Real>(bit_cast<BitsOf<Real>>(value) - (std::abs(value) == Real(INFINITY)));
#endif
}

// The same, for storing as T.
template <class T>
TOC_INLINE RealOf<T> storable(RealOf<T> value) {
  return kIs16Bit<T> ? limited(value, kLargest<T>) : saturated(value);
}

// Of a normal number, to one unit in the last place. A subnormal result may come out as zero.
template <class Real>
TOC_INLINE Real reciprocal(Real value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
#endif
  return 1 / value;
}

template <class Real>
struct Format {
  static constexpr bool kSingle = std::is_same_v<Real, float>;
  using Bits = BitsOf<Real>;

  static constexpr int kFractionBits = kSignificandBits<Real> - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  // From here to twice this, the low bits of a number are its distance from here.
  static constexpr Real kIntegers = Bits{1} << kFractionBits;
  // ln 2 in two parts. The first is short, so its product with an exponent is exact.
  static constexpr Real kLn2High = 0x1.62ep-1;  // NOLINT(modernize-use-std-numbers)
  static constexpr Real kLn2Low = 3.1946184945309417232e-5;
};

// The largest size of t for which exp(t) and exp(−t) are both safely normal.
template <class Real>
inline constexpr Real kExpRange = (Format<Real>::kBias - 2) * std::numbers::ln2_v<Real>;

// To within 2⁻⁶⁰, which keeps the powers normal. Intel's processors are slow on subnormal ones.
template <int kPower, class Real>
TOC_INLINE Real by_squaring(Real x) {
  if constexpr (kPower == 1) {
    return x;
  } else {
    return by_squaring<kPower / 2>(x * x + Real(0x1p-60));
  }
}

// kTerms terms of a power series from kFirst on, divided by the first one's power of x. Estrin's
// scheme has half the depth of Horner's, and the CPU's loops are bound by that depth.
template <class Series, int kFirst, int kTerms, class Real>
TOC_INLINE Real series(Real x) {
  if constexpr (kTerms == 1) {
    constexpr auto kCoefficient = static_cast<Real>(Series::at(kFirst));
    return kCoefficient;
  } else {
    constexpr int kHalf = static_cast<int>(std::bit_floor(unsigned{kTerms - 1}));
    return series<Series, kFirst, kHalf>(x) +
           by_squaring<kHalf>(x) * series<Series, kFirst + kHalf, kTerms - kHalf>(x);
  }
}

struct ExpSeries {
  static constexpr double at(int power) {
    double coefficient = 1;
    for (int i = 2; i <= power; ++i) coefficient /= i;
    return coefficient;
  }
};

struct AtanhSeries {
  static constexpr double at(int power) { return 1.0 / (2 * power + 1); }
};

// 2^kScale · exp(t), which must be a normal number. With kRough, a GPU uses its own approximation.
// That is good to two units in the last place, but may be biased.
template <int kScale = 0, bool kRough = false, class Real>
TOC_INLINE Real exponential(Real t) {
  using F = Format<Real>;
  constexpr Real kRounder = Real(1.5) * F::kIntegers + F::kBias + kScale;
  const Real rounded = t * std::numbers::log2e_v<Real> + kRounder;
  const Real twos = rounded - kRounder;
  const Real rest = t - twos * F::kLn2High - twos * F::kLn2Low;
  const auto power = bit_cast<Real>(bit_cast<typename F::Bits>(rounded) << F::kFractionBits);
#ifdef __CUDA_ARCH__
  if constexpr (kRough && F::kSingle) {
    Real fraction = rest * std::numbers::log2e_v<Real>;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(fraction));
    return fraction * power;
  }
#endif
  return (1 + (rest + rest * rest * series<ExpSeries, 2, F::kSingle ? 6 : 12>(rest))) * power;
}

// x·exp(t) for any t. It overflows to infinity and underflows to zero.
template <class Real>
TOC_INLINE Real times_exp(Real x, Real t) {
  const Real root = exponential(limited(t / 2, kExpRange<Real>));
  return x * root * root;
}

// log(x / 2^shift), for a positive normal x.
template <class Real>
TOC_INLINE Real log_of_normal(Real x, Real shift = 0) {
  using F = Format<Real>;
  using Bits = F::Bits;
  // x = 2^twos · near_one, with near_one between 1/√2 and √2.
  const auto low = bit_cast<Bits>(std::numbers::sqrt2_v<Real> / 2);
  const Bits bits = bit_cast<Bits>(x) + (bit_cast<Bits>(Real(1)) - low);
  const Real twos = bit_cast<Real>(bits >> F::kFractionBits | bit_cast<Bits>(F::kIntegers)) -
                    (F::kIntegers + F::kBias + shift);
  const auto near_one = bit_cast<Real>((bits & ((Bits{1} << F::kFractionBits) - 1)) + low);
  const Real s = (near_one - 1) / (near_one + 1);
  return twos * std::numbers::ln2_v<Real> +
         2 * s * series<AtanhSeries, 0, F::kSingle ? 5 : 11>(s * s);
}

// Of a finite number that is at least 0. The error is a few units in the last place of the result
// or of 1, whichever is larger.
template <class Real>
TOC_INLINE Real logarithm(Real x) {
  using F = Format<Real>;
#ifdef __CUDA_ARCH__
  if constexpr (F::kSingle) return __fmul_rn(__log2f(x), std::numbers::ln2_v<float>);
#endif
  const bool subnormal = x < kLeastNormal<Real>;
  const Real result = log_of_normal(x * choose(subnormal, F::kIntegers, 1),
                                    choose(subnormal, Real(F::kFractionBits), 0));
  return choose(x > 0, result, x - Real(INFINITY));
}

// log(1 + x) for x of at least −1, accurate for a small x too.
template <class Real>
TOC_INLINE Real log_one_plus(Real x) {
  const Real sum = 1 + x;
#ifdef __CUDA_ARCH__
  if constexpr (Format<Real>::kSingle) {
    const Real s = x * reciprocal(2 + x);
    return std::abs(x) < Real(0.25) ? 2 * s * series<AtanhSeries, 0, 4>(s * s) : logarithm(sum);
  }
#endif
  const Real rounded_away = x - (sum - 1);
  return logarithm(sum) + rounded_away / (sum + kLeastNormal<Real>);
}

}  // namespace toc
