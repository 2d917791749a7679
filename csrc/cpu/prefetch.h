#pragma once

#include "rules/numeric.h"

namespace toc::cpu {

inline constexpr int64_t kLineBytes = 64;

// Every function that only prefetches must be inlined: GCC drops a call that it finds has no
// effect.
template <class Value>
TOC_INLINE void prefetch_values(const Value* first, int64_t count) {
  constexpr int64_t kPerLine = kLineBytes / sizeof(Value);
  for (int64_t i = 0; i < count; i += kPerLine) __builtin_prefetch(first + i);
}

}  // namespace toc::cpu
