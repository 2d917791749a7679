// Adadelta (Zeiler, 2012), with torch's weight decay.
#pragma once

#include "rules/rule.h"
#include "rules/scales.h"

namespace toc {

template <class T>
struct Adadelta {
  using Real = RealOf<T>;
  using Operands = WithCompensation<T, Update<T>, Read<T>, Update<Real>, Update<Real>>;
  using PerTensor = Scales<Real>;

  struct Options {
    Scalar<Real> lr;
    Real rho;
    Real one_minus_rho;  // Subtracted in double: 1 - float(rho) loses digits as rho nears 1.
    Real eps;
    Real weight_decay;
    Real grad_sign;
  };

  Options o;
  Real lr;

  TOC_INLINE Adadelta(const Options& options, const PerTensor& scales)
      : o(options), lr(options.lr.get() * scales.lr) {
    o.weight_decay *= scales.weight_decay;
  }

  // Grad is Held, or Real for a sum of lookups, which 16 bits would round or overflow.
  template <class Held, class Grad, class... Compensation>
  TOC_INLINE void operator()(Held& param, Grad grad, Real& square_avg, Real& acc_delta,
                             Compensation&... compensation) const {
    const Real weight = load_weight(param, compensation...);
    // Without decay an infinite weight, as in a mask, must not turn into 0 * inf.
    const Real decay = o.weight_decay == 0 ? 0 : o.weight_decay * weight;
    const Real g = o.grad_sign * widen(grad) + decay;

    square_avg = o.rho * square_avg + o.one_minus_rho * g * g;
    const Real delta = std::sqrt(acc_delta + o.eps) / std::sqrt(square_avg + o.eps) * g;
    acc_delta = o.rho * acc_delta + o.one_minus_rho * delta * delta;
    store_weight(weight - lr * delta, param, compensation...);
  }
};

}  // namespace toc
