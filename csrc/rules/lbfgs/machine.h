// L-BFGS as a state machine that advances once for each evaluation of the loss.
//
// It holds every scalar of one problem and touches no vector. `evaluate` decides what a trial point
// means and leaves a plan. The launchers carry that out: update the history, compute a direction
// (which calls `aim`), and move the parameters to origin + step·direction.
#pragma once

#include <cmath>
#include <cstdint>

#include "rules/lbfgs/line_search.h"
#include "rules/lbfgs/measures.h"
#include "rules/lbfgs/progress.h"
#include "rules/numeric.h"

namespace toc::lbfgs {

// torch_optim_cuda/lbfgs/result.py names these, in this order.
enum Status : uint8_t {
  kRunning,
  kSmallGradient,
  kSmallStep,
  kSmallChange,
  kPrecisionLimit,
  kIterationLimit,
  kEvaluationLimit,
  kSearchFailed,
  kNonFiniteStart,
};

enum class Phase : uint8_t {
  kTrial,  // The parameters are where the machine put them.
  kEntry,  // The first evaluation of a step: the parameters and the batch may be new.
  kPair,   // Not an evaluation: the "parameters" and "gradient" are a pair for the history.
};

struct Settings {
  Phase phase;
  bool line_search;
  int capacity;  // Of the history, in pairs.
  double lr;
  double max_iter;
  double max_eval;
  double tolerance_grad;    // Negative for the scale-free default.
  double tolerance_change;  // Likewise.
  Precision precision;

  [[nodiscard]] TOC_INLINE bool follows_torch() const {
    return !line_search && tolerance_change >= 0;
  }
};

// A stored number as an index from 0 to `most`, whatever the memory held.
TOC_INLINE int index_of(double value, int most) {
  return value > 0 ? static_cast<int>(at_most<double>(value, most)) : 0;
}

// The history is a ring of slots.
struct Ring {
  int oldest;
  int capacity;

  [[nodiscard]] TOC_INLINE int slot(int age) const {
    return oldest + age < capacity ? oldest + age : oldest + age - capacity;
  }
};

// Every field is a double, so that the machine is a float64 tensor to Python and to a checkpoint.
// The order, within Progress too, is part of the checkpoint format: add fields at the end.
struct Machine {
  static constexpr int kStoredDoubles = 64;

  // The report on the present step. torch_optim_cuda/_lbfgs_solver.py reads these by position.
  double status;
  double loss;
  double grad_norm;
  double iterations;
  double evaluations;
  double searches;  // Iterations begun, which is what torch's n_iter counts.

  double pairs;
  double oldest;  // The slot of the oldest pair.
  // There are two sets of vectors, which swap roles when a point is accepted.
  double accepted;
  double origin;
  double step;
  // Whether the last move has yet to become a pair: 1, or 2 if it was not evaluated.
  double pending;
  double has_moved;

  // The plan.
  double latest;  // The set whose gradient the history is multiplied with.
  double new_pair;
  double new_direction;
  double s_scale;  // The new pair's vectors are stored divided by these powers of two.
  double y_scale;
  double y_weight;  // A further factor, with which y enters the history.

  double gamma;  // The initial inverse Hessian, H₀ = γI.
  double grad_squares;
  double grad_sum;
  double retry_step;  // Where a search that ran out of evaluations would have gone next.
  Progress progress;
  LineSearch search;

  double inset;  // Whether the loss was not finite on a bound, so that paths stop just inside.
  // Where rounding swallows the moves of large parameters, a last resort scales each move by the
  // square of its parameter. Whether this search does, whether one has, and the loss at that time.
  double relative;
  double has_rescaled;
  double loss_at_rescaling;

  TOC_INLINE void evaluate(const Settings& settings, double evaluated, const double* measures) {
    const double value = evaluated + measures[kPenalty];
    new_pair = new_direction = 0;
    if (settings.phase == Phase::kPair) return import_pair(settings, measures);
    const bool finite =
        is_finite(value) && is_finite(measures[kGg] + measures[kSs] + measures[kYy]);
    if (settings.phase == Phase::kEntry) return enter(settings, value, measures, finite);
    if (ignores(settings)) return;
    evaluations += 1;
    if (settings.line_search) {
      search_line(settings, finite ? value : NAN, measures);
    } else if (finite) {
      accept(settings, value, measures);
    } else {
      back_off(settings);
    }
  }

  // A graph may replay a few times more than needed, and a batch goes on for its other problems.
  [[nodiscard]] TOC_INLINE bool ignores(const Settings& settings) const {
    return settings.phase == Phase::kTrial && !is(status, kRunning);
  }

  [[nodiscard]] TOC_INLINE bool needs_products() const {
    return new_pair != 0 || new_direction != 0;
  }

  // Takes the slope g·d of the new direction, and sets the first step along it.
  TOC_INLINE void aim(const Settings& settings, double slope) {
    // torch shortens its very first step, where this machine shortens the direction.
    const double torch_slope = pairs == 0 ? -grad_squares : slope;
    if (settings.tolerance_change >= 0 && torch_slope > -settings.tolerance_change) {
      return stop(kSmallChange);
    }
    if (settings.tolerance_grad < 0 && settings.tolerance_change < 0 &&
        progress.has_converged(settings.precision, loss, slope, pairs)) {
      return stop(kSmallStep);
    }
    step = retry_step > 0 ? retry_step : settings.lr;
    retry_step = 0;
    search.begin(step);
    if (evaluations < settings.max_eval) return;
    if (settings.line_search) return stop(kEvaluationLimit);
    status = kEvaluationLimit;  // With max_eval=1, a fixed step is taken unseen, as torch takes it.
    iterations = has_moved = 1;
    pending = 2;
  }

  TOC_INLINE void drop_history(const Settings& settings) {
    pairs = oldest = relative = 0;
    if (settings.line_search) {
      gamma = 1 / std::sqrt(grad_squares);
    } else {
      gamma = has_moved != 0 ? 1 : at_most(1 / grad_sum, 1.0);
    }
  }

  TOC_INLINE void scale_pair(const double* measures) {
    s_scale = power_of_two_below(measures[kStepMax]);
    y_scale = power_of_two_below(measures[kChangeMax]);
  }

  [[nodiscard]] TOC_INLINE int pair_count(int capacity) const { return index_of(pairs, capacity); }

  [[nodiscard]] TOC_INLINE Ring ring(int capacity) const {
    return {index_of(oldest, capacity - 1), capacity};
  }

 private:
  static TOC_INLINE bool is(double stored, Status status) {
    return stored == static_cast<double>(status);
  }

  TOC_INLINE void enter(const Settings& settings, double value, const double* measures,
                        bool finite) {
    const bool was_cut_short = is(status, kIterationLimit) || is(status, kEvaluationLimit);
    const bool had_stalled = is(status, kPrecisionLimit);
    status = kRunning;
    evaluations = 1;
    iterations = searches = 0;
    if (!finite && pending == 2) {
      pending = 0;
      searches = 1;
      return back_off(settings);
    }
    if (!finite) {
      status = kNonFiniteStart;
      return;
    }
    // The same loss as before is taken for the same problem, so short steps converge as one long.
    const bool same = value == loss;
    if (!same) retry_step = at_most(retry_step, settings.lr);
    if (!same) has_rescaled = 0;
    if (!same || !was_cut_short) progress.restart();
    progress.note_point(value, measures);
    record(value, measures);
    commit(settings, measures, pending != 0);
    if (same && had_stalled && progress.is_insensitive(settings.precision, loss) && grad_norm > 0) {
      searches = 1;
      return stop(kPrecisionLimit);
    }
    if (grad_norm <= at_least(settings.tolerance_grad, 0.0)) return stop(kSmallGradient);
    if (settings.max_iter < 1 || settings.lr == 0) return stop(kIterationLimit);
    begin_iteration(settings);
  }

  [[nodiscard]] TOC_INLINE Status stalled(const Settings& settings, bool in_kink) const {
    return progress.has_settled(settings.precision, loss, grad_norm, in_kink) ? kPrecisionLimit
                                                                              : kSearchFailed;
  }

  TOC_INLINE void back_off(const Settings& settings) {
    search.trials += 1;
    if (search.trials >= LineSearch::kMostTrials) return stop(kSearchFailed);
    try_step(settings, step / 4);
  }

  TOC_INLINE void search_line(const Settings& settings, double value, const double* measures) {
    const Trial trial{.point = {step, progress.change(settings.precision, loss, value, measures),
                                std::isnan(value) ? NAN : measures[kSlope]},
                      .start_slope = measures[kStartSlope],
                      .predicted = measures[kPredicted],
                      .moved = measures[kStepMax] != 0,
                      .wall = 1 / measures[kWall]};
    if (std::isnan(value) && inset == 0 && step <= 1.01 * trial.wall && trial.wall < INFINITY) {
      inset = 1;
      search.begin(settings.lr);
      return try_step(settings, settings.lr);
    }
    const Verdict verdict = search.judge(trial, settings.max_eval - evaluations);
    if (verdict == Verdict::kAccept) return accept(settings, value, measures);
    if (verdict == Verdict::kContinue) return try_step(settings, search.next);
    if (pairs == 0) {
      const Status why = stalled(settings, search.surrounds_minimum());
      return why == kPrecisionLimit && may_rescale(settings) ? rescale(settings) : stop(why);
    }
    const double last_gamma = gamma;
    drop_history(settings);
    gamma = at_most(gamma, last_gamma);
    new_direction = 1;
  }

  [[nodiscard]] TOC_INLINE bool is_idle(const Settings& settings) const {
    return settings.tolerance_change < 0 && settings.line_search && progress.is_idle();
  }

  [[nodiscard]] TOC_INLINE bool may_rescale(const Settings& settings) const {
    const bool has_gained =
        has_rescaled == 0 ||
        loss < loss_at_rescaling - 100 * progress.rounding(settings.precision, loss);
    return has_gained && settings.tolerance_change < 0 &&
           !progress.is_insensitive(settings.precision, loss);
  }

  TOC_INLINE void rescale(const Settings& settings) {
    drop_history(settings);
    new_pair = 0;
    relative = has_rescaled = new_direction = 1;
    loss_at_rescaling = loss;
    gamma = 0.1 / progress.sensitivity;
    progress.restart();
    progress.lowest_loss = loss;
  }

  TOC_INLINE void try_step(const Settings& settings, double next) {
    step = next;
    if (evaluations < settings.max_eval) return;
    retry_step = next;
    stop(kEvaluationLimit);
  }

  TOC_INLINE void accept(const Settings& settings, double value, const double* measures) {
    const double change = value - loss;
    iterations += 1;
    has_moved = 1;
    progress.note_iteration(settings.precision, value, measures);
    record(value, measures);
    const Status ending = ending_after(settings, std::abs(change), measures);
    // A wild point can leave a history whose steps round to nothing, and that nothing would
    // replace.
    if (measures[kStepMax] == 0 && !settings.follows_torch()) pairs = oldest = 0;
    if (ending != kRunning && !settings.line_search) {
      // As in torch, the pair is formed with the gradient that the next step starts from.
      pending = 1;
      origin = 1 - accepted;
      return stop(ending);
    }
    commit(settings, measures, true);
    if (settings.line_search) weigh_pair(settings, change, measures);
    if (ending != kRunning) return stop(ending);
    begin_iteration(settings);
    if (is_idle(settings)) rescale(settings);
  }

  TOC_INLINE void record(double value, const double* measures) {
    loss = value;
    grad_norm = measures[kGradMax];
  }

  [[nodiscard]] TOC_INLINE Status ending_after(const Settings& settings, double change,
                                               const double* measures) const {
    if (grad_norm <= at_least(settings.tolerance_grad, 0.0)) return kSmallGradient;
    if (settings.tolerance_change >= 0) {
      if (measures[kStepMax] <= settings.tolerance_change) return kSmallStep;
      if (change < settings.tolerance_change) return kSmallChange;
    } else if (is_idle(settings) && !may_rescale(settings)) {
      return stalled(settings, !search.met_non_finite());
    }
    if (iterations >= settings.max_iter) return kIterationLimit;
    return evaluations >= settings.max_eval ? kEvaluationLimit : kRunning;
  }

  // Makes the evaluated point the accepted one.
  TOC_INLINE void commit(const Settings& settings, const double* measures, bool with_pair) {
    accepted = origin = latest = 1 - accepted;
    grad_squares = measures[kGg];
    grad_sum = measures[kGradSum];
    step = pending = relative = 0;
    if (with_pair) add_pair(settings, measures);
  }

  TOC_INLINE void add_pair(const Settings& settings, const double* measures) {
    const double sy = measures[kSy];
    if (!(settings.follows_torch() ? sy > 1e-10 : has_curvature(sy, measures[kSs], measures[kYy])))
      return;
    new_pair = y_weight = 1;
    scale_pair(measures);
    if (pair_count(settings.capacity) < settings.capacity) {
      pairs = pair_count(settings.capacity) + 1;
    } else {
      oldest = ring(settings.capacity).slot(1);
    }
  }

  // sᵀy is the mean curvature along the step. The change of the loss adds the cubic term, and so
  // gives the curvature at the step's end, where the next one starts (Biggs, 1971).
  TOC_INLINE void weigh_pair(const Settings& settings, double change, const double* measures) {
    const double sy = measures[kSy] - measures[kJump];
    if (!(sy > 1e3 * progress.rounding(settings.precision, loss))) return;
    const double beyond_trapezoid = measures[kPredicted] + sy / 2 - change;
    y_weight = at_most(at_least(1 + 6 * beyond_trapezoid / sy, 0.25), 4.0);
  }

  TOC_INLINE void import_pair(const Settings& settings, const double* measures) {
    latest = 1 - accepted;
    grad_squares = measures[kGg];
    if (pairs == 0) gamma = 1;
    add_pair(settings, measures);
  }

  TOC_INLINE void begin_iteration(const Settings& settings) {
    searches += 1;
    new_direction = 1;
    if (pairs == 0) drop_history(settings);
  }

  TOC_INLINE void stop(Status why) {
    status = why;
    step = 0;
  }

  static TOC_INLINE double power_of_two_below(double value) {
    return bit_cast<double>(bit_cast<uint64_t>(at_least(value, 0x1p-1000)) >> 52 << 52);
  }
};

static_assert(sizeof(Machine) <= Machine::kStoredDoubles * sizeof(double));

}  // namespace toc::lbfgs
