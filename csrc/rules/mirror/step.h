// Mirror descent (Nemirovski and Yudin, 1983) as an elementwise rule, for any map of maps.h.
#pragma once

#include "rules/mirror/maps.h"
#include "rules/optional_operands.h"

namespace toc::mirror {

// For a map that needs nothing but x.
template <template <class> class MapOf, class T>
struct Step {
  using Real = RealOf<T>;
  using Operands = WithCompensation<T, Update<T>, Read<T>, Optional<Real>>;
  using Options = mirror::Options<Real>;
  using PerTensor = Scales<Real>;
  static constexpr bool kIsCostly = MapOf<T>::kIsCostly;
  static constexpr bool kHasShortcut = true;

  Descent<Real> descent;
  MapOf<T> map;

  TOC_INLINE Step(const Options& options, const PerTensor& scales)
      : descent(options, scales), map(options) {}

  template <class Held, class... Compensation>
  TOC_INLINE void operator()(Held& param, Held grad, Real& buffer,
                             Compensation&... compensation) const {
    const Real x = descent.weight(param, compensation...);
    buffer = descent.direction(x, widen(grad), buffer);
    store(map(x, descent.move(buffer)), param, compensation...);
  }

  template <class Held, class... Compensation>
  TOC_INLINE bool shortcut(Held& param, Held grad, Real& buffer,
                           Compensation&... compensation) const {
    const Real x = load_weight(param, compensation...);
    buffer = descent.unguarded_direction(x, widen(grad), buffer);
    auto [moved, holds] = map.shortcut(x, descent.unguarded_move(buffer));
    store_weight(moved, param, compensation...);
    return all(holds, descent.is_in_domain(x), cannot_hide<T>(x), cannot_hide<T>(moved));
  }
};

// For a map that clips, and keeps a remainder.
template <template <class> class MapOf, class T>
struct ClippedStep : Step<MapOf, T> {
  using Base = Step<MapOf, T>;
  using Real = RealOf<T>;
  using Operands = WithCompensation<T, Update<T>, Read<T>, Optional<Real>, Seldom<Real>>;
  static constexpr size_t kSeldom = 3;

  using Base::Base;
  using Base::descent;
  using Base::map;

  template <class Held, class... Compensation>
  TOC_INLINE void operator()(Held& param, Held grad, Real& buffer, Real& remainder,
                             Compensation&... compensation) const {
    const Real x = descent.weight(param, compensation...);
    buffer = descent.direction(x, widen(grad), buffer);
    const Point<Real> to = map({x, choose(map.is_clipped(x), remainder, 0)}, descent.move(buffer));
    remainder = to.remainder;
    store(to.x, param, compensation...);
  }

  template <class Held, class... Compensation>
  [[nodiscard]] TOC_INLINE bool needs_seldom(Held param, Held /*grad*/, Real /*buffer*/,
                                             const Real& /*remainder*/,
                                             Compensation... compensation) const {
    return map.is_clipped(descent.weight(param, compensation...));
  }

  template <class Held, class... Compensation>
  TOC_INLINE bool shortcut(Held& param, Held grad, Real& buffer, const Real& /*remainder*/,
                           Compensation&... compensation) const {
    return Base::shortcut(param, grad, buffer, compensation...);
  }
};

template <class T>
using EuclideanStep = Step<Euclidean, T>;
template <class T>
using BarrierStep = Step<Barrier, T>;
template <class T>
using EntropyStep = ClippedStep<Entropy, T>;
template <class T>
using PNormStep = ClippedStep<PNorm, T>;
template <class T>
using ElasticNetStep = ClippedStep<ElasticNet, T>;

}  // namespace toc::mirror
