// AdaHessian (Yao et al., 2021), with a clamp on the update.
#pragma once

#include "rules/curvature.h"
#include "rules/rule.h"
#include "rules/scales.h"

namespace toc {

// An exponential average's decay β. Both derived values are taken in double, on the host.
template <class Real>
struct Decay {
  Real beta;
  Real one_minus_beta;
  Real log_beta;

  static Decay of(double beta) {
    return {static_cast<Real>(beta), static_cast<Real>(1 - beta),
            static_cast<Real>(std::log(beta))};
  }

  // Leaves the average as it is.
  [[nodiscard]] Decay paused() const { return {1, 0, log_beta}; }

  [[nodiscard]] TOC_INLINE Real blend(Real average, Real value) const {
    return beta * average + one_minus_beta * value;
  }

  // 1 / (1 − β^steps)
  [[nodiscard]] TOC_INLINE Real bias_correction(Real steps) const {
    return -1 / std::expm1(steps * log_beta);
  }
};

template <class Real>
struct AdaHessianOptions {
  Scalar<Real> lr;
  Decay<Real> first;
  Decay<Real> second;
  Real eps;
  Real weight_decay;
  Real half_power;
  Real max_update;
  Real grad_sign;
  Real delta;
  bool bias_correction;
  bool skip_non_finite;
};

template <class Real>
struct AdaHessianTensor {
  const float* steps;
  const float* measurements;
  int64_t block;  // Above 1, the measured operand holds block means of the curvature.
  float least_relative;
  Scales<Real> scales;
};

template <class T, class Measured>
struct AdaHessian {
  using Real = RealOf<T>;
  using Operands =
      WithCompensation<T, Update<T>, Read<T>, ReadPerBlock<Measured>, Update<Real>, Update<Real>>;
  using Options = AdaHessianOptions<Real>;
  using PerTensor = AdaHessianTensor<Real>;

  Options o;
  Perturbation<T> perturbation;
  Real lr = 0;
  Real first_correction = 1;
  Real second_correction = 1;

  TOC_INLINE AdaHessian(const Options& options, const PerTensor& tensor)
      : o(options), perturbation{tensor.block == 1 ? options.delta : 0, tensor.least_relative} {
    const Real measurements = *tensor.measurements;
    if (measurements == 0) {
      // A parameter that joins between two measurements waits for its first one.
      first_correction = 0;
      o.eps = 1;
      return;
    }
    lr = o.lr.get() * tensor.scales.lr;
    o.weight_decay *= tensor.scales.weight_decay;
    if (o.bias_correction) {
      first_correction = o.first.bias_correction(*tensor.steps);
      second_correction = o.second.bias_correction(measurements);
    }
  }

  template <class Held, class HeldMeasured, class... Compensation>
  TOC_INLINE void operator()(Held& param, Held grad, HeldMeasured measured, Real& exp_avg,
                             Real& exp_hessian_diag_sq, Compensation&... compensation) const {
    const Real weight = load_weight(param, compensation...);
    const Real curvature = perturbation.curvature(param, widen(measured), grad);
    // A perturbation that has left the loss's domain says nothing, so the element waits.
    const bool skipped = o.skip_non_finite && !is_finite(curvature) && is_finite(widen(grad));

    exp_avg = o.first.blend(exp_avg, o.grad_sign * widen(grad));
    const Real blended = o.second.blend(exp_hessian_diag_sq, curvature * curvature);
    exp_hessian_diag_sq = skipped ? exp_hessian_diag_sq : blended;
    const Real v_hat = second_correction * exp_hessian_diag_sq;
    const Real scale = o.half_power == Real(0.5) ? std::sqrt(v_hat) : std::pow(v_hat, o.half_power);
    const Real update = first_correction * exp_avg / (scale + o.eps);

    const Real limit = o.max_update * at_least(std::abs(weight), Real(1));
    const Real clamped = skipped ? 0 : at_most(at_least(update, -limit), limit);
    store_weight((1 - lr * o.weight_decay) * weight - lr * clamped, param, compensation...);
  }
};

}  // namespace toc
