// Curvature by finite differences: h = (∇L(θ + δz) − ∇L(θ)) / δ.
#pragma once

#include "rules/probe.h"
#include "rules/rule.h"

namespace toc {

// The least perturbation, as a fraction of the weight, for a weight that the model sees with this
// many significant bits. Anything less drowns in the rounding of the weight and of its gradient.
inline float least_relative_perturbation(int significand_bits) {
  const float spacings = significand_bits < kSignificandBits<float> ? 4 : 32;
  return std::ldexp(spacings, 1 - significand_bits);
}

// How far each weight moves.
template <class T>
struct Perturbation {
  using Real = RealOf<T>;

  Real delta;  // Zero where the curvature comes from elsewhere.
  Real least_relative;

  // An amount that T can hold on both sides of the weight, so that it does not depend on the probe.
  template <class Held>
  [[nodiscard]] TOC_INLINE Real amount(Held param) const {
    constexpr Real kLeastNormal = std::is_same_v<T, Half> ? 0x1p-14 : 0x1p-126;
    const Real size = std::abs(widen(param));
    const Real wanted = at_least(at_least(delta, kLeastNormal), least_relative * size);
    const Real held = widen(narrow<T>(size + wanted)) - size;
    return is_finite(held) ? held : delta;
  }

  // h from the two gradients. Where nothing was perturbed, `measured` is h already.
  template <class Held>
  [[nodiscard]] TOC_INLINE Real curvature(Held param, Real measured, Held grad) const {
    return delta == 0 ? measured : (measured - widen(grad)) / amount(param);
  }
};

struct ProbedTensor {
  ProbeStream stream;
  float least_relative;
};

template <class T>
struct Perturb {
  using Real = RealOf<T>;
  using Operands = OperandList<Update<T>, Write<T>, ProbeSign<Real>>;
  using PerTensor = ProbedTensor;

  struct Options {
    ProbeKey probe;
    Real delta;
  };

  Perturbation<T> perturbation;

  TOC_INLINE Perturb(const Options& options, const PerTensor& per_tensor)
      : perturbation{options.delta, per_tensor.least_relative} {}

  TOC_INLINE void operator()(T& param, T& saved, Real sign) const {
    saved = param;
    param = narrow<T>(widen(param) + sign * perturbation.amount(param));
  }
};

// Subtracting the perturbation again would not bring every bit back.
template <class T>
struct Restore {
  using Operands = OperandList<Write<T>, Read<T>>;
  using Options = Nothing;
  using PerTensor = Nothing;

  TOC_INLINE Restore(const Options& /*options*/, const PerTensor& /*per_tensor*/) {}

  TOC_INLINE void operator()(T& param, T saved) const { param = saved; }
};

// Adds one sample's or one micro-batch's signed z·h to a sum.
template <class T>
struct AddCurvature {
  using Real = RealOf<T>;
  using Operands = OperandList<Update<Real>, Read<T>, Read<T>, Read<T>, ProbeSign<Real>>;
  using PerTensor = ProbedTensor;

  struct Options {
    ProbeKey probe;
    Real delta;
    Real weight;
  };

  Perturbation<T> perturbation;
  Real weight;

  TOC_INLINE AddCurvature(const Options& options, const PerTensor& per_tensor)
      : perturbation{options.delta, per_tensor.least_relative}, weight(options.weight) {}

  TOC_INLINE void operator()(Real& sum, T param, T measured, T grad, Real sign) const {
    sum += weight * sign * perturbation.curvature(param, widen(measured), grad);
  }
};

// |z·h|, which is |h|, for the launcher that averages it over blocks.
template <class T, class Measured>
struct CurvatureSize {
  using Real = RealOf<T>;
  using Operands = OperandList<Read<Measured>, Read<T>, Read<T>>;

  struct Options {
    Real delta;
  };
  struct PerTensor {
    Real* means;
    int64_t block;
    float least_relative;
  };

  Perturbation<T> perturbation;

  TOC_INLINE CurvatureSize(const Options& options, const PerTensor& per_tensor)
      : perturbation{options.delta, per_tensor.least_relative} {}

  TOC_INLINE Real operator()(Measured measured, T param, T grad) const {
    return std::abs(perturbation.curvature(param, widen(measured), grad));
  }
};

}  // namespace toc
