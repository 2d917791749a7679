// What every mirror descent step shares: the options, and the move that it makes in the dual space.
#pragma once

#include "rules/elementary.h"
#include "rules/mirror/weights.h"
#include "rules/scales.h"

namespace toc::mirror {

enum class Map : uint8_t {
  kEuclidean,
  kNegativeEntropy,
  kLogBarrier,
  kReverseKl,
  kSignedEntropy,
  kPNorm,
  kElasticNet,
};

template <class Real>
struct Options {
  Scalar<Real> lr;
  Scalar<Real> momentum;
  Real weight_decay;
  Real grad_sign;
  Real floor;
  Real p_minus_one;  // Subtracted in double, for a p near 1.
  Real l1;
  Real least_positive;  // That the parameters' type can hold.
  Map map;
};

// Some maps clip a weight: many dual points then share one x. The remainder tells them apart. It is
// used only while x is clipped, so it costs no traffic otherwise, and a user's write to x wins.
template <class Real>
struct Point {
  Real x;
  Real remainder;
};

template <class Real>
class Descent {
 public:
  TOC_INLINE explicit Descent(const Options<Real>& o, Scales<Real> scales = {})
      : lr_(saturated(o.lr.get() * scales.lr)),
        momentum_(o.momentum.get()),
        weight_decay_(o.weight_decay * scales.weight_decay),
        grad_sign_(o.grad_sign),
        lowest_(needs_positive(o.map) ? 0 : -Real(INFINITY)) {}

  // A kernel cannot raise an error, so a weight outside the domain becomes NaN.
  template <class T, class... Compensation>
  [[nodiscard]] TOC_INLINE Real weight(T param, Compensation... compensation) const {
    Real x = load(param, compensation...);
    // A zero may hide a negative weight that another map has left.
    if constexpr (kIs16Bit<T>) x = choose(x < lowest_, lowest_, x);
    return choose(widen(param) < lowest_, Real(NAN), x);
  }

  [[nodiscard]] TOC_INLINE bool is_in_domain(Real x) const { return x >= lowest_; }

  // The new momentum buffer, as in torch's SGD. It is finite if the gradient is, and else NaN.
  [[nodiscard]] TOC_INLINE Real direction(Real x, Real grad, Real buffer) const {
    return saturated(unguarded_direction(x, grad, buffer)) + 0 * grad;
  }

  // What the step adds to the dual point.
  [[nodiscard]] TOC_INLINE Real move(Real direction) const {
    return saturated(unguarded_move(direction));
  }

  // The same two, wherever the move comes out finite.
  [[nodiscard]] TOC_INLINE Real unguarded_direction(Real x, Real grad, Real buffer) const {
    return grad_sign_ * grad + weight_decay_ * x + choose(momentum_ != 0, momentum_ * buffer, 0);
  }

  [[nodiscard]] TOC_INLINE Real unguarded_move(Real direction) const { return -lr_ * direction; }

 private:
  static TOC_INLINE bool needs_positive(Map map) {
    return map == Map::kNegativeEntropy || map == Map::kLogBarrier || map == Map::kReverseKl;
  }

  Real lr_;
  Real momentum_;
  Real weight_decay_;
  Real grad_sign_;
  Real lowest_;
};

}  // namespace toc::mirror
