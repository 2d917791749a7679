// The delta rule (Widrow and Hoff, 1960; Rumelhart, Hinton and Williams, 1986), and its layer.
//
// With c the negative gradient:   W ← W + lr·(c + momentum·c_previous)
#pragma once

#include "rules/rule.h"
#include "rules/scales.h"

namespace toc {

template <class T>
struct DeltaRule {
  using Real = RealOf<T>;
  using Operands = WithCompensation<T, Update<T>, Read<T>, Update<Real>>;
  using PerTensor = Scales<Real>;

  struct Options {
    Scalar<Real> lr;
    Real momentum;
    Real grad_sign;
  };

  Real rate;
  Real momentum;

  TOC_INLINE DeltaRule(const Options& options, const PerTensor& scales)
      : rate(-options.grad_sign * options.lr.get() * scales.lr), momentum(options.momentum) {}

  template <class Held, class... Compensation>
  TOC_INLINE void operator()(Held& param, Held grad, Real& previous_grad,
                             Compensation&... compensation) const {
    move(widen(grad) + momentum * previous_grad, param, compensation...);
    previous_grad = widen(grad);
  }

  // `blend` is the gradient plus momentum times the previous one.
  template <class Held, class... Compensation>
  TOC_INLINE void move(Real blend, Held& param, Compensation&... compensation) const {
    store_weight(load_weight(param, compensation...) + rate * blend, param, compensation...);
  }
};

// torch_optim_cuda/delta/layer.py has their codes.
enum class Activation : uint8_t { kNone, kTanh, kSigmoid, kRelu, kCount };

template <class Real>
TOC_INLINE Real activate(Activation activation, Real value) {
  if (activation == Activation::kTanh) return std::tanh(value);
  if (activation == Activation::kSigmoid) return 1 / (1 + std::exp(-value));
  return activation == Activation::kRelu ? at_least<Real>(value, 0) : value;
}

}  // namespace toc
