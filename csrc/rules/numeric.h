// The storage types, and how a stored number becomes one that a rule computes with.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define TOC_INLINE __host__ __device__ __forceinline__
#else
#define TOC_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define TOC_UNROLL _Pragma("unroll")
#else
#define TOC_UNROLL
#endif

namespace toc {

// Enums, not structs: compilers vectorise loops over integers but not over aggregates.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};
// Stands in for a Half in the CPU's loops, as the bits of a float. It is rounded only on its way
// back to memory, so a rule must not read one that it has written.
enum class WideHalf : uint32_t {};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, WideHalf>;
template <class T>
inline constexpr bool kIs16Bit = kIsHalf<T> || std::is_same_v<T, BFloat16>;

// The type of the arithmetic and of the state for parameters stored as T.
template <class T>
using RealOf = std::conditional_t<kIs16Bit<T>, float, T>;

template <class T>
inline constexpr int kSignificandBits = std::numeric_limits<T>::digits;
template <>
inline constexpr int kSignificandBits<Half> = 11;
template <>
inline constexpr int kSignificandBits<BFloat16> = 8;

template <class To, class From>
TOC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Unlike fmax and fmin, these keep a NaN in `value` and vectorise without fast-math.
template <class Real>
TOC_INLINE Real at_least(Real value, Real bound) {
  return value < bound ? bound : value;
}

template <class Real>
TOC_INLINE Real at_most(Real value, Real bound) {
  return value > bound ? bound : value;
}

template <class Real>
TOC_INLINE bool is_finite(Real value) {
  return std::abs(value) < Real(INFINITY);
}

TOC_INLINE float widen(float value) {
  return value;
}

TOC_INLINE double widen(double value) {
  return value;
}

TOC_INLINE float widen(BFloat16 value) {
  return bit_cast<float>(static_cast<uint32_t>(value) << 16);
}

TOC_INLINE float widen(WideHalf value) {
  return bit_cast<float>(value);
}

// The host conversions are free of branches so that the CPU loops around them vectorise. They also
// stay in 32-bit lanes, and never compute with a subnormal float, which some processors do slowly.
TOC_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(value)));
#else
  const auto bits = static_cast<uint32_t>(static_cast<int16_t>(value)) << 13;
  // The largest exponent becomes a float's largest, so infinities and NaNs stay what they are.
  const float normal = bit_cast<float>((bits & 0x0fffe000U) | 224U << 23) * 0x1p-112F;
  // The lesser of the two exactly where the half is subnormal, and has no leading one.
  const float subnormal = normal + normal - 0x1p-14F;
  const float size = subnormal < normal ? subnormal : normal;
  return bit_cast<float>(bit_cast<uint32_t>(size) | (bits & 0x80000000U));
#endif
}

// In the upper 16 bits.
TOC_INLINE uint32_t nearest_bfloat16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return (bits + 0x7fffU + (bits >> 16 & 1U)) | (std::isnan(value) ? ~0U : 0U);
}

// Around this number, floats lie as far apart as halves do around `value`. So a sum rounds for us.
TOC_INLINE float half_anchor(float value) {
  const uint32_t exponent = bit_cast<uint32_t>(value) & 0x7f800000U;
  return bit_cast<float>(at_least(exponent, bit_cast<uint32_t>(0x1p-14F)) + (13U << 23 | 1U << 22));
}

TOC_INLINE BFloat16 to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return BFloat16{__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  return static_cast<BFloat16>(nearest_bfloat16(value) >> 16);
#endif
}

TOC_INLINE Half to_half(float value) {
#ifdef __CUDA_ARCH__
  return Half{__half_as_ushort(__float2half_rn(value))};
#else
  const float size = std::abs(value);
  const auto anchor = bit_cast<uint32_t>(half_anchor(value));
  const uint32_t spacings = bit_cast<uint32_t>(size + bit_cast<float>(anchor)) - anchor;
  const uint32_t finite = (anchor >> 13) - (126U << 10 | 1U << 9) + spacings;
  const uint32_t nan = std::isnan(value) ? ~0U : 0U;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  return static_cast<Half>(at_most(finite, 0x7c00U) | nan | sign);
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
TOC_INLINE T narrow(RealOf<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else if constexpr (std::is_same_v<T, WideHalf>) {
    return bit_cast<T>(value);
  } else {
    return value;
  }
}

// widen(narrow<T>(value)), which the host does sooner without the 16 bits between. Where that
// would overflow, this gives some number that T cannot hold.
template <class T>
TOC_INLINE RealOf<T> rounded_to(RealOf<T> value) {
#ifndef __CUDA_ARCH__
  if constexpr (kIsHalf<T>) return value + half_anchor(value) - half_anchor(value);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(nearest_bfloat16(value) & 0xffff0000U);
  }
#endif
  return widen(narrow<T>(value));
}

// A 16-bit weight is the stored value plus a float32 compensation, which holds what rounding lost.
template <class T>
TOC_INLINE T load_weight(T stored) {
  return stored;
}

template <class T>
TOC_INLINE float load_weight(T stored, float compensation) {
  const float rounded = widen(stored);
  const float exact = rounded + compensation;
  // A compensation beyond half the spacing belongs to a weight that the user has since rewritten.
  return rounded_to<T>(exact) == rounded ? exact : rounded;
}

template <class T>
TOC_INLINE void store_weight(T value, T& stored) {
  stored = value;
}

template <class T>
TOC_INLINE void store_weight(float value, T& stored, float& compensation) {
  stored = narrow<T>(value);
  compensation = value - rounded_to<T>(value);
}

// A hyperparameter given as a number or, so that a captured graph can follow it, in device memory.
template <class Real>
struct Scalar {
  Real value;
  const float* as_float;
  const double* as_double;

  [[nodiscard]] TOC_INLINE Real get() const {
    if (as_float != nullptr) return static_cast<Real>(*as_float);
    return as_double != nullptr ? static_cast<Real>(*as_double) : value;
  }
};

}  // namespace toc
