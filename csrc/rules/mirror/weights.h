// How mirror descent loads and stores a weight. Its maps tell a zero from a tiny weight.
//
// A float16 weight of at most 2⁻²⁵ shows as zero, and lies in its compensation. A zero that the
// user writes may find an old compensation as small, but that is always a multiple of 2⁻⁴⁸. So a
// hidden weight is stored off that grid, at the cost of a unit in its last place.
#pragma once

#include "rules/elementary.h"

namespace toc::mirror {

inline constexpr float kMostHidden = 0x1p-25F;

// If so, `load` and `store` add nothing to `load_weight` and `store_weight`.
template <class T, class Real>
TOC_INLINE bool cannot_hide(Real x) {
  return !kIsHalf<T> || std::abs(x) > kMostHidden;
}

TOC_INLINE bool is_on_grid(float size) {
  return size + kMostHidden - kMostHidden == size;
}

template <class Held, class... Compensation>
TOC_INLINE RealOf<Held> load(Held param, Compensation... compensation) {
  const auto x = load_weight(param, compensation...);
  if constexpr (kIsHalf<Held>) {
    return choose(all(widen(param) == 0, is_on_grid(std::abs(x))), widen(param), x);
  } else {
    return x;
  }
}

template <class Held, class... Compensation>
TOC_INLINE void store(RealOf<Held> x, Held& param, Compensation&... compensation) {
  if constexpr (kIsHalf<Held>) {
    const float size = std::abs(x);
    x = bit_cast<float>(bit_cast<uint32_t>(x) -
                        all(size > 0, size <= kMostHidden, is_on_grid(size)));
  }
  store_weight(x, param, compensation...);
}

}  // namespace toc::mirror
