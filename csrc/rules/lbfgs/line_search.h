// A strong Wolfe line search that is handed one trial at a time. It sees only a function of the
// step.
#pragma once

#include <cmath>
#include <cstdint>

#include "rules/numeric.h"

namespace toc::lbfgs {

// Values are relative to the start of the search, with rounding error already dealt with.
struct Point {
  double step;
  double value;
  double slope;
};

struct Trial {
  Point point;         // With a NaN value if the loss or the gradient was not finite.
  double start_slope;  // At step 0. Like the slope, it leaves out what the closure has clamped.
  double predicted;    // The change of the loss that the starting gradient predicts for this move.
  bool moved;          // Whether any parameter differs from the start.
  double wall;  // The step at which the path first bends, at a bound or at 0. Infinite if not yet.
};

enum class Verdict : uint8_t {
  kAccept,    // The trial is the next iterate.
  kContinue,  // Try `next`.
  kFail,      // No step decreases the loss.
};

// Invariants: `low` is step 0 or a step of sufficient decrease with a negative slope. `high`, once
// found, is a longer step that is too high, slopes upwards or is not finite. So a step that meets
// both Wolfe conditions lies between them, if the function is smooth.
struct LineSearch {
  static constexpr double kSufficientDecrease = 1e-4;
  static constexpr double kCurvature = 0.9;
  // A kink never meets the curvature condition, so a search with a decrease in hand ends sooner.
  static constexpr int kTrialsToSettle = 10;
  static constexpr int kMostTrials = 40;
  static constexpr double kPastWall = 1.001;  // So that rounding cannot fall short of it.

  Point low;
  Point high;  // Its step is 0 until it is found.
  double best_step;
  double best_value;
  double bracketed_trials;
  double trials;
  double settling;  // Whether `next` returns to the best step, to be taken whatever its slope.
  double next;

  TOC_INLINE void begin(double first_step) {
    *this = {};
    next = first_step;
  }

  // After kFail: whether the slope changed sign, so that the start is a minimum along the line.
  [[nodiscard]] TOC_INLINE bool surrounds_minimum() const {
    return high.step > 0 && high.slope >= 0;
  }

  [[nodiscard]] TOC_INLINE bool met_non_finite() const { return std::isnan(high.value); }

  // `spare` counts the evaluations that may follow this one.
  TOC_INLINE Verdict judge(const Trial& trial, double spare) {
    const Point& point = trial.point;
    const bool decreased =
        trial.predicted < 0 && point.value <= kSufficientDecrease * trial.predicted;
    if (decreased && is_far_enough(trial)) return Verdict::kAccept;
    if (settling != 0) return decreased ? Verdict::kAccept : Verdict::kFail;

    const bool is_best = decreased && point.value < best_value;
    if (is_best) {
      best_step = point.step;
      best_value = point.value;
    }
    if (low.step == 0) low.slope = trial.start_slope;
    const bool was_bracketed = high.step > 0;
    const Point previous = low;
    const bool descends = point.slope < 0 && (decreased || !trial.moved);
    const double old_width = high.step - low.step;
    (descends ? low : high) = point;
    trials += 1;
    bracketed_trials += was_bracketed ? 1 : 0;

    const bool stuck = was_bracketed && (!trial.moved || high.step - low.step <= 1e-3 * low.step);
    const bool enough = best_step > 0 && (spare <= 1 || bracketed_trials >= kTrialsToSettle);
    const bool uphill = !(trial.start_slope < 0) && !std::isnan(point.value);
    if (stuck || enough || uphill || trials >= kMostTrials)
      return settle(is_best || (decreased && spare < 1));
    const bool creeping = was_bracketed && high.step - low.step > 0.7 * old_width;
    next = high.step == 0 ? extrapolate(previous) : interpolate(creeping);
    if (!descends) next = towards_wall(kPastWall * trial.wall);
    return Verdict::kContinue;
  }

 private:
  [[nodiscard]] TOC_INLINE bool is_far_enough(const Trial& trial) const {
    const double slope = trial.point.slope;
    if (std::abs(slope) <= -kCurvature * trial.start_slope) return true;
    // Past a wall the slope has jumped, and may never be flat.
    return trial.wall < INFINITY && (slope > 0 || high.step > 0);
  }

  // The minimum may lie at the bend. Steps that only came near it would never free the search of
  // that variable, so the wall itself is tried before anything shorter.
  [[nodiscard]] TOC_INLINE double towards_wall(double wall) const {
    if (!(wall > low.step && wall < 0.99 * high.step)) return next;
    return next < wall || bracketed_trials >= 2 ? wall : next;
  }

  // Ends the search without the curvature condition.
  TOC_INLINE Verdict settle(bool take_trial) {
    if (take_trial) return Verdict::kAccept;
    if (best_step == 0) return Verdict::kFail;
    settling = 1;
    next = best_step;
    return Verdict::kContinue;
  }

  [[nodiscard]] TOC_INLINE double extrapolate(const Point& previous) const {
    const double gained = low.slope - previous.slope;
    if (!(gained > 0)) return low.step * (gained == 0 ? 100 : 4);
    const double secant = low.step - low.slope * (low.step - previous.step) / gained;
    return at_most(at_least(secant, 2 * low.step), 100 * low.step);
  }

  // `creeping` says that the last trial hardly shrank the bracket.
  [[nodiscard]] TOC_INLINE double interpolate(bool creeping) const {
    const double width = high.step - low.step;
    double fraction = minimiser(high.value - low.value, low.slope * width, high.slope * width);
    if (creeping) fraction = 0.5;
    if (std::isnan(fraction)) fraction = low.step > 0 ? 0.5 : 0.1;
    // A first step can be too long by any factor, but from then on the bracket must shrink.
    return low.step + width * at_most(at_least(fraction, low.step > 0 ? 0.1 : 1e-4), 0.9);
  }

  // Of a model on [0, 1] that rises by `rise` and has these slopes at its ends.
  static TOC_INLINE double minimiser(double rise, double first, double last) {
    const double secant = first / (first - last);
    // The model first·x + c·x^power follows a wall that is too steep for a cubic.
    const double power = (last - first) / (rise - first);
    if (power > 3 && last > 0) return std::pow(secant, 1 / (power - 1));
    const double bend = first + last - 3 * rise;
    const double root = std::sqrt(bend * bend - first * last);
    return 1 - (last + root - bend) / (last - first + 2 * root);
  }
};

}  // namespace toc::lbfgs
