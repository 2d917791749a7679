// Widens runs of halves with the processor's own instruction, which compilers do not vectorise.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>

#include "cpu/isa.h"
#include "rules/numeric.h"

namespace toc::cpu {

#ifdef __x86_64__

inline constexpr int kWidenedRun = 256;

// Returns how many it has done: all but a tail.
[[gnu::target("avx,f16c")]] inline int widen_with_f16c(const Half* values, int count, float* out) {
  int i = 0;
  // NOLINTBEGIN(portability-simd-intrinsics)
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values + i));
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(halves));
  }
  // NOLINTEND(portability-simd-intrinsics)
  return i;
}

#endif

// Calls `function(first, count, a, b)` on runs of two arrays, in a type that is quick to widen.
template <class T, class Function>
TOC_INLINE void for_each_run(const T* a, const T* b, int size, const Function& function) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, Half>) {
    const bool has_f16c = best_isa() != Isa::kBaseline;
    const auto widened = [&](const Half* values, int count, float* out) {
      const int done = has_f16c ? widen_with_f16c(values, count, out) : 0;
      for (int i = done; i < count; ++i) out[i] = widen(values[i]);
      return out;
    };
    alignas(64) float runs[2][kWidenedRun];
    for (int first = 0; first < size; first += kWidenedRun) {
      const int count = std::min(kWidenedRun, size - first);
      function(first, count, widened(a + first, count, runs[0]),
               widened(b + first, count, runs[1]));
    }
  } else
#endif
  {
    function(0, size, a, b);
  }
}

}  // namespace toc::cpu
