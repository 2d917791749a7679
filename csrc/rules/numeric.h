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

template <class T>
inline constexpr bool kIs16Bit = sizeof(T) == 2;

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

// The host conversions are free of branches so that the CPU loops around them vectorise.
TOC_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(value)));
#else
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffU;
  const uint32_t rebias = magnitude >= 0x7c00U ? 224U << 23 : 112U << 23;
  const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
  const uint32_t result =
      magnitude < 0x400U ? bit_cast<uint32_t>(subnormal) : (magnitude << 13) + rebias;
  return bit_cast<float>(result | (bits & 0x8000U) << 16);
#endif
}

TOC_INLINE BFloat16 to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return BFloat16{__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
  return static_cast<BFloat16>(std::isnan(value) ? 0x7fffU : rounded);
#endif
}

TOC_INLINE Half to_half(float value) {
#ifdef __CUDA_ARCH__
  return Half{__half_as_ushort(__float2half_rn(value))};
#else
  const float size = std::abs(value);
  const auto bits = bit_cast<uint32_t>(size);
  const uint32_t normal = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1U)) >> 13;
  // Beside 0.5 a float's spacing is 2^-24, that of the subnormal halves, so the sum rounds for us.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5F) - bit_cast<uint32_t>(0.5F);
  const uint32_t finite = size < 0x1p-14F ? subnormal : normal;
  const uint32_t overflow = std::isnan(size) ? 0x7fffU : 0x7c00U;
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  return static_cast<Half>((size < 0x1p16F ? finite : overflow) | sign);
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
TOC_INLINE T narrow(RealOf<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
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
  return widen(narrow<T>(exact)) == rounded ? exact : rounded;
}

template <class T>
TOC_INLINE void store_weight(T value, T& stored) {
  stored = value;
}

template <class T>
TOC_INLINE void store_weight(float value, T& stored, float& compensation) {
  stored = narrow<T>(value);
  compensation = value - widen(stored);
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
