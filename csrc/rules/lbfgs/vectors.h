// The elementwise parts of L-BFGS: between the parameters and the solver's flat vectors.
#pragma once

#include "rules/lbfgs/machine.h"
#include "rules/rule.h"

namespace toc::lbfgs {

// The solver's vectors lie one after another in this order. A set is a point and its gradient.
enum VectorIndex : uint8_t {
  kPoint = 0,
  kGradient = 1,
  kVectorsPerSet = 2,
  kDirection = 4,
  kVectorCount = 5
};

struct VectorOptions {
  const Machine* machine;
  int64_t length;  // Of each vector, with its padding.
  double grad_sign;
  // Fixed steps keep the point in full precision, so that those below a 16-bit parameter's spacing
  // add up. A line search lengthens such steps instead, and needs the point that was evaluated.
  bool keep_unrounded;
};

enum class Set : uint8_t { kAccepted, kTrial, kOrigin };

// An operand that is given in set 0, and that the machine may redirect to set 1.
template <class Kind, Set kSet>
struct InSet : Kind {
  static TOC_INLINE void* locate(const VectorOptions& options, void* data) {
    const Machine& machine = *options.machine;
    const int named = index_of(kSet == Set::kOrigin ? machine.origin : machine.accepted, 1);
    const int set = kSet == Set::kTrial ? 1 - named : named;
    return static_cast<Kind::Value*>(data) + options.length * set * kVectorsPerSet;
  }
};

template <class T, class Real>
struct Along {
  Real step;

  [[nodiscard]] TOC_INLINE Real point(Real origin, Real direction) const {
    // Measure repeats what Move computed and needs the same bits, so fusing is not left to chance.
#ifdef __CUDA_ARCH__
    const Real moved = fma(step, direction, origin);
#else
    const Real moved = step * direction + origin;
#endif
    return step == 0 ? origin : moved;
  }

  static TOC_INLINE T stored(Real point) { return narrow<T>(static_cast<RealOf<T>>(point)); }
};

template <class T, class Real>
struct Move {
  using Operands = OperandList<Write<T>, InSet<Read<Real>, Set::kOrigin>, Read<Real>>;
  using Options = VectorOptions;
  using PerTensor = Nothing;

  Along<T, Real> along;

  TOC_INLINE Move(const Options& options, const PerTensor& /*per_tensor*/)
      : along{static_cast<Real>(options.machine->step)} {}

  TOC_INLINE void operator()(T& param, Real origin, Real direction) const {
    param = along.stored(along.point(origin, direction));
  }
};

// Copies an evaluated point and its gradient into the trial set, and takes its measures.
template <class T, class Real>
struct MeasureTrial : Measures {
  using Maximum = Real;
  using Operands = OperandList<Read<T>, Read<T>, InSet<Read<Real>, Set::kOrigin>, Read<Real>,
                               InSet<Read<Real>, Set::kAccepted>, InSet<Read<Real>, Set::kAccepted>,
                               InSet<Write<Real>, Set::kTrial>, InSet<Write<Real>, Set::kTrial>>;
  using Options = VectorOptions;
  using PerTensor = Nothing;

  Along<T, Real> along;
  Real grad_sign;
  Real typical_size;
  bool keep_unrounded;

  TOC_INLINE MeasureTrial(const Options& options, const PerTensor& /*per_tensor*/)
      : along{static_cast<Real>(options.machine->step)},
        grad_sign(static_cast<Real>(options.grad_sign)),
        typical_size(static_cast<Real>(options.machine->progress.typical_size())),
        keep_unrounded(options.keep_unrounded) {}

  template <class Totals>
  TOC_INLINE void operator()(T param, T grad, Real origin, Real direction, Real accepted_point,
                             Real accepted_grad, Real& point, Real& gradient,
                             Totals&& totals) const {
    // The user may have rewritten the parameter, or the closure clamped it.
    const Real intended = along.point(origin, direction);
    const bool as_intended = widen(along.stored(intended)) == widen(param);
    const Real x = as_intended && keep_unrounded ? intended : static_cast<Real>(widen(param));
    const Real g = grad_sign * widen(grad);
    const Real s = x - accepted_point;
    const Real y = g - accepted_grad;
    const double d = as_intended ? direction : 0;
    point = x;
    gradient = g;

    totals.add(kSlope, g * d);
    totals.add(kStartSlope, accepted_grad * d);
    totals.add(kPredicted, double{accepted_grad} * s);
    totals.add(kSy, double{s} * y);
    totals.add(kSs, double{s} * s);
    totals.add(kYy, double{y} * y);
    totals.add(kGg, double{g} * g);
    totals.add(kGradSum, std::abs(double{g}));
    totals.add(kSensitivity, std::abs(double{g}) * (std::abs(x) + 1));
    totals.raise(kGradMax, std::abs(g));
    totals.raise(kStepMax, std::abs(s));
    totals.raise(kChangeMax, std::abs(y));
    totals.raise(kParamMax, std::abs(x));
    totals.raise(kFineStep, std::abs(s) / (std::abs(x) + Real(1e-4) * typical_size));
    totals.raise(kRelativeStep, std::abs(s) / (std::abs(x) + typical_size));
  }
};

// One element of a new pair, scaled to near 1 so that float16 can hold it.
template <class Stored, class Real>
TOC_INLINE Stored to_history(Real latest, Real previous, double inverse_scale) {
  return narrow<Stored>(static_cast<RealOf<Stored>>((latest - previous) * inverse_scale));
}

}  // namespace toc::lbfgs
