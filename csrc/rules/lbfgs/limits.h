// Bounds and an L1 penalty on one variable. Both put walls in the loss: at each bound, and at 0.
//
// The solver sees only the pseudo-gradient, which is 0 for a variable that a wall holds, and it
// searches along a path that ends at the first wall. Once the held set settles, that is plain
// L-BFGS on the other variables. For the penalty alone it is OWL-QN (Andrew and Gao, 2007), except
// that only a variable at 0 has its direction aligned with the pseudo-gradient.
#pragma once

#include "rules/numeric.h"

namespace toc::lbfgs {

template <class Real>
struct Limits {
  Real lower;
  Real upper;
  Real l1;

  [[nodiscard]] TOC_INLINE bool is_wall(Real x) const {
    return x <= lower || x >= upper || (l1 > 0 && x == 0);
  }

  // The derivative with the penalty, on the side of 0 where `side` lies.
  [[nodiscard]] TOC_INLINE Real derivative(Real side, Real gradient) const {
    return gradient + (side > 0 ? l1 : -l1);
  }

  // The one-sided derivative of the way that leads down, if one is open.
  [[nodiscard]] TOC_INLINE Real pseudo_gradient(Real x, Real gradient) const {
    const Real upwards = derivative(x >= 0 ? 1 : -1, gradient);
    const Real downwards = derivative(x, gradient);
    const Real if_not_up = downwards <= 0 || x <= lower ? 0 : downwards;
    const Real result = upwards < 0 && x < upper ? upwards : if_not_up;
    return std::isnan(gradient) ? gradient : result;
  }

  // A variable leaves a wall only downhill.
  [[nodiscard]] TOC_INLINE Real open_direction(Real x, Real pseudo, Real direction) const {
    const bool downhill = (pseudo < 0 && direction > 0) || (pseudo > 0 && direction < 0);
    return is_wall(x) && !downhill ? 0 : direction;
  }

  // Where a move from `origin` towards `goal` ends.
  [[nodiscard]] TOC_INLINE Real stop(Real origin, Real goal) const {
    const bool crosses = l1 > 0 && ((origin > 0 && goal < 0) || (origin < 0 && goal > 0));
    return at_most(at_least<Real>(crosses ? 0 : goal, lower), upper);
  }
};

}  // namespace toc::lbfgs
