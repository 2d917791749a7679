// Adadelta for the rows of a table. A zero gradient leaves the weight alone and multiplies both
// accumulators by ρ, so an untouched row can make up for all such steps at once.
//
// A sparse rule is an elementwise rule (rule.h) whose operator() takes two numbers before its
// operands: the decay that the row has missed, and the element's gradient.
#pragma once

#include "rules/adadelta.h"

namespace toc::sparse {

template <class Real>
struct CatchUp {
  using Operands = OperandList<Update<Real>, Update<Real>>;
  using Options = Nothing;
  using PerTensor = Nothing;
  using Stored = Real;

  TOC_INLINE CatchUp(const Options& /*options*/, const PerTensor& /*per_tensor*/) {}

  TOC_INLINE void operator()(Real missed, Real /*grad*/, Real& square_avg, Real& acc_delta) const {
    square_avg = decayed(square_avg, missed);
    acc_delta = decayed(acc_delta, missed);
  }

 private:
  // Step by step an overflowed accumulator stays infinite, but `missed` can underflow to 0.
  static TOC_INLINE Real decayed(Real value, Real missed) {
    return is_finite(value) ? value * missed : value;
  }
};

template <class T>
struct AdadeltaRow {
  using Real = RealOf<T>;
  using Operands = WithCompensation<T, Update<T>, Update<Real>, Update<Real>>;
  using Options = Adadelta<T>::Options;
  using PerTensor = Nothing;
  using Stored = T;  // The type of the gradient rows.

  Adadelta<T> dense;

  TOC_INLINE AdadeltaRow(const Options& options, const PerTensor& /*per_tensor*/)
      : dense(options, {}) {}

  template <class... Compensation>
  TOC_INLINE void operator()(Real missed, Real grad, T& param, Real& square_avg, Real& acc_delta,
                             Compensation&... compensation) const {
    CatchUp<Real>({}, {})(missed, grad, square_avg, acc_delta);
    dense(param, grad, square_avg, acc_delta, compensation...);
  }
};

}  // namespace toc::sparse
