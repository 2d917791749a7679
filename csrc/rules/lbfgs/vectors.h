// The elementwise parts of L-BFGS: between the parameters and the solver's flat vectors.
#pragma once

#include "rules/lbfgs/limits.h"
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

// Likewise, for a problem with bounds or a penalty. Its sets hold the pseudo-gradient.
enum LimitIndex : uint8_t { kLower, kUpper, kL1, kLimitCount };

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
  bool relative;
  bool inset;

  TOC_INLINE explicit Along(const Machine& machine)
      : step(static_cast<Real>(machine.step)),
        relative(machine.relative != 0),
        inset(machine.inset != 0) {}

  [[nodiscard]] TOC_INLINE Real heading(Real origin, Real direction) const {
    return relative ? direction * origin * origin : direction;
  }

  [[nodiscard]] TOC_INLINE Limits<Real> limits(Real origin, Real lower, Real upper, Real l1) const {
    const Real low = at_most(beside(lower, 1), at_least(origin, lower));
    const Real high = at_least(beside(upper, -1), at_most(origin, upper));
    return {inset && is_finite(lower) ? low : lower, inset && is_finite(upper) ? high : upper, l1};
  }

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

 private:
  // A number of type T next to the bound. Next to 0, its reciprocal can still be squared.
  static TOC_INLINE Real beside(Real bound, Real side) {
    constexpr Real kEpsilon = Real{2} / (int64_t{1} << kSignificandBits<T>);
    constexpr Real kLeast = std::is_same_v<T, Half> ? 0x1p-14 : 0x1p-60;
    return widen(stored(bound + side * at_least(kEpsilon * std::abs(bound), kLeast)));
  }
};

template <class T, class Real>
struct Move {
  using Operands = OperandList<Write<T>, InSet<Read<Real>, Set::kOrigin>, Read<Real>>;
  using Options = VectorOptions;
  using PerTensor = Nothing;

  Along<T, Real> along;

  TOC_INLINE Move(const Options& options, const PerTensor& /*per_tensor*/)
      : along(*options.machine) {}

  TOC_INLINE void operator()(T& param, Real origin, Real direction) const {
    param = along.stored(along.point(origin, along.heading(origin, direction)));
  }
};

template <class T, class Real>
struct MoveWithin : Move<T, Real> {
  using Operands =
      OperandList<Write<T>, InSet<Read<Real>, Set::kOrigin>, Read<Real>,
                  InSet<Read<Real>, Set::kAccepted>, Read<Real>, Read<Real>, Read<Real>>;
  using Move<T, Real>::Move;

  TOC_INLINE void operator()(T& param, Real origin, Real direction, Real accepted_grad, Real lower,
                             Real upper, Real l1) const {
    const auto limits = this->along.limits(origin, lower, upper, l1);
    const Real open =
        limits.open_direction(origin, accepted_grad, this->along.heading(origin, direction));
    param = this->along.stored(limits.stop(origin, this->along.point(origin, open)));
  }
};

template <class T, class Real, class... Further>
using TrialOperands =
    OperandList<Read<T>, Read<T>, InSet<Read<Real>, Set::kOrigin>, Read<Real>,
                InSet<Read<Real>, Set::kAccepted>, InSet<Read<Real>, Set::kAccepted>,
                InSet<Write<Real>, Set::kTrial>, InSet<Write<Real>, Set::kTrial>, Further...>;

// Copies an evaluated point and its gradient into the trial set, and takes its measures.
template <class T, class Real>
struct MeasureTrial : Measures {
  using Maximum = Real;
  static constexpr bool kIsRare = sizeof(Real) > sizeof(RealOf<T>);  // Beside float64 parameters.
  using Operands = TrialOperands<T, Real>;
  using Options = VectorOptions;
  using PerTensor = Nothing;

  Along<T, Real> along;
  Real grad_sign;
  Real typical_size;
  bool keep_unrounded;

  TOC_INLINE MeasureTrial(const Options& options, const PerTensor& /*per_tensor*/)
      : along(*options.machine),
        grad_sign(static_cast<Real>(options.grad_sign)),
        typical_size(static_cast<Real>(options.machine->progress.typical_size())),
        keep_unrounded(options.keep_unrounded) {}

  template <class Totals>
  TOC_INLINE void operator()(T param, T grad, Real origin, Real direction, Real accepted_point,
                             Real accepted_grad, Real& point, Real& gradient,
                             Totals&& totals) const {
    const Real heading = along.heading(origin, direction);
    const Real intended = along.point(origin, heading);
    const Real x = point_of(param, intended);
    const Real g = grad_sign * widen(grad);
    const Real d = is_at(param, intended) ? heading : 0;
    point = x;
    gradient = g;
    measure({x, g, d}, {accepted_point, accepted_grad, d}, totals);
  }

 protected:
  // One end of the step, with the direction of the path there.
  struct End {
    Real x;
    Real g;
    Real d;
  };

  // The user may have rewritten the parameter, or the closure clamped it.
  [[nodiscard]] TOC_INLINE bool is_at(T param, Real intended) const {
    return widen(along.stored(intended)) == widen(param);
  }

  [[nodiscard]] TOC_INLINE Real point_of(T param, Real intended) const {
    return is_at(param, intended) && keep_unrounded ? intended : static_cast<Real>(widen(param));
  }

  template <class Totals>
  TOC_INLINE void measure(End trial, End start, Totals& totals) const {
    const Real x = trial.x;
    const Real g = trial.g;
    const Real s = x - start.x;
    const Real y = g - start.g;
    totals.add(kSlope, double{g} * trial.d);
    totals.add(kStartSlope, double{start.g} * start.d);
    totals.add(kPredicted, double{start.g} * s);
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

template <class T, class Real>
struct MeasureWithin : MeasureTrial<T, Real> {
  using Operands = TrialOperands<T, Real, Read<Real>, Read<Real>, Read<Real>>;
  using MeasureTrial<T, Real>::MeasureTrial;

  template <class Totals>
  TOC_INLINE void operator()(T param, T grad, Real origin, Real direction, Real accepted_point,
                             Real accepted_grad, Real& point, Real& gradient, Real lower,
                             Real upper, Real l1, Totals&& totals) const {
    const auto limits = this->along.limits(origin, lower, upper, l1);
    const Real open =
        limits.open_direction(origin, accepted_grad, this->along.heading(origin, direction));
    const Real goal = this->along.point(origin, open);
    const Real intended = limits.stop(origin, goal);
    const Real x = this->point_of(param, intended);
    const Real smooth = this->grad_sign * widen(grad);
    const Real g = limits.pseudo_gradient(x, smooth);
    const Real d = this->is_at(param, intended) ? open : 0;
    const bool stopped = intended != goal;
    point = x;
    gradient = g;
    this->measure({x, g, stopped ? 0 : d}, {accepted_point, accepted_grad, d}, totals);
    // A wall may hold an infinite derivative, as that of √x at 0.
    const Real jump = g - limits.derivative(x + accepted_point, smooth);
    totals.add(kJump, double{is_finite(jump) ? jump : 0} * (x - accepted_point));
    totals.raise(kWall, stopped && intended != origin ? d / (intended - origin) : 0);
    totals.add(kPenalty, double{l1} * std::abs(x));
  }
};

// The two rules for parameters of type T.
template <class T, class Real, bool kLimited>
struct Rules {
  using Measure = std::conditional_t<kLimited, MeasureWithin<T, Real>, MeasureTrial<T, Real>>;
  using Mover = std::conditional_t<kLimited, MoveWithin<T, Real>, Move<T, Real>>;
};

// One element of a new pair, scaled to near 1 so that float16 can hold it.
template <class Stored, class Real>
TOC_INLINE Stored to_history(Real latest, Real previous, double inverse_scale) {
  return narrow<Stored>(static_cast<RealOf<Stored>>((latest - previous) * inverse_scale));
}

}  // namespace toc::lbfgs
