// Converts runs of halves with the processor's own instructions, which compilers do not vectorise.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>

#include "cpu/isa.h"
#include "rules/numeric.h"

namespace toc::cpu {

inline constexpr int kHalfRun = 512;

#ifdef __x86_64__

// Both return how many they have done: all but a tail.
// NOLINTBEGIN(portability-simd-intrinsics)
[[gnu::target("avx,f16c")]] inline int convert_with_f16c(const Half* from, int count,
                                                         WideHalf* to) {
  int i = 0;
#pragma GCC unroll 4
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(reinterpret_cast<float*>(to + i), _mm256_cvtph_ps(halves));
  }
  return i;
}

[[gnu::target("avx,f16c")]] inline int convert_with_f16c(const WideHalf* from, int count,
                                                         Half* to) {
  int i = 0;
#pragma GCC unroll 4
  for (; i + 8 <= count; i += 8) {
    const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(from + i));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}
// NOLINTEND(portability-simd-intrinsics)

#endif

// One copy of it serves every loop.
template <class From, class To>
[[gnu::noinline]] void convert(const From* from, int count, To* to) {
  int done = 0;
#ifdef __x86_64__
  if (best_isa() != Isa::kBaseline) done = convert_with_f16c(from, count, to);
#endif
  for (int i = done; i < count; ++i) to[i] = narrow<To>(widen(from[i]));
}

template <class Value>
concept IsHalf = std::is_same_v<const Value, const Half>;

// A run of an array, in the type that loops are quickest with.
template <class Value>
struct Run {
  Value* values;

  Run(Value* array, int /*count*/) : values(array) {}
};

// Unless the array is constant, the run is written back when it ends.
template <IsHalf Value>
struct Run<Value> {
  alignas(64) WideHalf values[kHalfRun];

  Run(Value* array, int count) : array_(array), count_(count) { convert(array, count, values); }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  ~Run() {
    if constexpr (!std::is_const_v<Value>) convert(values, count_, array_);
  }

 private:
  Value* array_;
  int count_;
};

// Calls `function(first, count, runs...)` until it has seen all of the arrays.
template <class Function, class... Values>
void for_each_run(int size, const Function& function, Values*... arrays) {
  const int length = (IsHalf<Values> || ...) ? kHalfRun : size;
  for (int first = 0; first < size; first += length) {
    const int count = std::min(length, size - first);
    function(first, count, Run<Values>(arrays + first, count).values...);
  }
}

}  // namespace toc::cpu
