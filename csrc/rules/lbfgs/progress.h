// What a run's course says about rounding error and convergence. No scaling of the loss changes it.
#pragma once

#include <cmath>

#include "rules/lbfgs/measures.h"
#include "rules/numeric.h"

namespace toc::lbfgs {

struct Precision {
  double params;  // The machine epsilon of the arithmetic on the parameters.
  double loss;
};

// `loss` is always that of the accepted point. Every field is a double, as in Machine.
struct Progress {
  // Iterations in a row that may bring neither a lower loss nor a smaller gradient.
  static constexpr int kPatience = 50;
  static constexpr int kPatienceWhenStill = 5;

  double noise;  // Of the loss, relative to its size.
  double lowest_loss;
  double lowest_grad;
  double first_grad;
  double largest_param;
  double sensitivity;
  // Of the last iteration.
  double idle;
  double still;  // Whether the steps are down to rounding.
  double relative_step;
  double fine_step;
  double decrease;  // As the gradient predicted it.
  double age;       // Iterations in all.

  // Forgets the earlier iterations, as for a new batch.
  TOC_INLINE void restart() {
    lowest_loss = lowest_grad = relative_step = fine_step = INFINITY;
    idle = 0;
  }

  TOC_INLINE void note_point(double loss, const double* measures) {
    lowest_loss = at_most(lowest_loss, loss);
    lowest_grad = at_most(lowest_grad, measures[kGradMax]);
    if (first_grad == 0) first_grad = measures[kGradMax];
    largest_param = at_least(largest_param, measures[kParamMax]);
    sensitivity = measures[kSensitivity];
  }

  TOC_INLINE void note_iteration(Precision precision, double loss, const double* measures) {
    age += 1;
    noise *= 0.9;
    idle = loss < lowest_loss || measures[kGradMax] < lowest_grad ? 0 : idle + 1;
    // Out of a narrow valley the steps grow from next to nothing, long before the loss shows it.
    still = measures[kRelativeStep] < at_most(100 * precision.params, 1.5 * relative_step) ? 1 : 0;
    relative_step = measures[kRelativeStep];
    fine_step = measures[kFineStep];
    // A step that a wall has cut short says nothing of how far the minimum is.
    if (measures[kWall] > 0) relative_step = fine_step = INFINITY;
    decrease = -measures[kPredicted];
    note_point(loss, measures);
  }

  // Below this size, a parameter's accuracy counts in absolute terms.
  [[nodiscard]] TOC_INLINE double typical_size() const {
    return largest_param > 1e-30 ? at_most(largest_param, 1.0) : 1;
  }

  [[nodiscard]] TOC_INLINE double rounding(Precision precision, double loss) const {
    return at_least(noise, 4 * precision.loss) * std::abs(loss);
  }

  // From `loss` to a trial's `value`. Where the difference is lost in rounding, the trapezoid rule
  // on the two gradients stands in. Sufficient decrease then becomes Hager and Zhang's approximate
  // test.
  TOC_INLINE double change(Precision precision, double loss, double value, const double* measures) {
    const double observed = value - loss;
    const double first = measures[kPredicted];
    const double last = first + measures[kSy] - measures[kJump];
    const double trapezoid = (first + last) / 2;
    // A change far beyond what either slope allows shows how noisy the loss is.
    const double excess = std::abs(observed - trapezoid);
    const double most = at_most(10 * std::sqrt(precision.loss), 0.05) * std::abs(loss);
    if (excess > 2 * at_least(std::abs(first), std::abs(last)) && excess <= most) {
      noise = at_least(noise, 4 * excess / std::abs(loss));
    }
    // The rise counts from the lowest loss, so that tolerated rises cannot add up.
    const double slack = rounding(precision, loss);
    return std::abs(observed) <= slack && value <= lowest_loss + 2 * slack ? trapezoid : observed;
  }

  [[nodiscard]] TOC_INLINE bool is_idle() const {
    // A run that has been slow all along may still be gaining, by less than its loss can show.
    return idle >= at_least<double>(still != 0 ? kPatienceWhenStill : kPatience, age / 8);
  }

  [[nodiscard]] TOC_INLINE bool is_insensitive(Precision precision, double loss) const {
    return sensitivity <= at_least(1e-4 * std::abs(loss), 1e3 * rounding(precision, loss));
  }

  // A run that can go no further has settled if the gradient has all but gone, or if it sits in a
  // kink. Otherwise the gradient does not belong to the loss.
  [[nodiscard]] TOC_INLINE bool has_settled(Precision precision, double loss, double grad_norm,
                                            bool in_kink) const {
    return is_insensitive(precision, loss) || grad_norm <= (in_kink ? 10 : 1e-2) * first_grad;
  }

  // The next step, which has this slope, must be short, but so are the first steps along a narrow
  // valley. So the loss must also be insensitive to the parameters, or else be about to vanish, as
  // that of an exact fit does.
  [[nodiscard]] TOC_INLINE bool has_converged(Precision precision, double loss, double slope,
                                              double pairs) const {
    const double shrink = at_least(std::sqrt(-slope / decrease), 0.01);
    // With few pairs, a flat direction may not have been felt yet.
    const bool insensitive =
        pairs < 4 ? sensitivity <= 1e-8 * std::abs(loss) : is_insensitive(precision, loss);
    const bool vanishing = -slope >= loss && -slope <= 4 * loss;
    return pairs > 0 && ((insensitive && shrink * relative_step <= 1e-6) ||
                         (vanishing && shrink * fine_step <= 1e-7));
  }
};

}  // namespace toc::lbfgs
