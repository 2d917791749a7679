// L-BFGS on vectors that are sharded over ranks, with one exchange for each evaluation.
//
// The products of the first pass would normally wait for the decision. Here each rank takes them
// beforehand, supposing that the trial is accepted. No other outcome needs any. The ranks then
// merge their totals, and each advances its own copy of the machine by the same numbers.
//
// The totals are the measures, then a row of products for the trial's own pair, then one for each
// pair of the history, newest first.
#pragma once

#include "rules/lbfgs/direction.h"

namespace toc::lbfgs {

TOC_INLINE int64_t count_of_totals(int capacity) {
  return kMeasureCount + (int64_t{capacity} + 1) * kProductCount;
}

// A plan for the first pass: over the history, or with `own_pair` over a history of one slot that
// takes the trial's pair.
TOC_INLINE Machine supposing_accepted(Machine machine, const double* measures, bool own_pair) {
  machine.latest = 1 - machine.accepted;
  machine.new_direction = 1;
  machine.new_pair = own_pair ? 1 : 0;
  machine.scale_pair(measures);
  if (own_pair) machine.pairs = 1;
  return machine;
}

// Each rank scales the trial's pair by its own shard's size, so the totals are free of that scale.
// This is the factor that removes it from entry `i` of the plan's products, newest pair first.
TOC_INLINE double trial_scale(const Machine& plan, int i) {
  const int product = i % kProductCount;
  const double y_new = product == kSyNew || product == kYyNew ? plan.y_scale : 1;
  if (plan.new_pair == 0 || i >= kProductCount) return y_new;
  return y_new * (product == kSg || product == kSyNew ? plan.s_scale : plan.y_scale);
}

TOC_INLINE void put_product(const Machine& plan, int i, double product, double* totals) {
  totals[kMeasureCount + (plan.new_pair != 0 ? 0 : kProductCount) + i] =
      product * trial_scale(plan, i);
}

// For the machine that has decided on these totals.
TOC_INLINE double agreed_product(const Machine& machine, int i, const double* totals) {
  return totals[kMeasureCount + (machine.new_pair != 0 ? 0 : kProductCount) + i] /
         trial_scale(machine, i);
}

}  // namespace toc::lbfgs
