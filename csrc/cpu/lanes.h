#pragma once

#include "rules/numeric.h"

namespace toc::cpu {

// One running total for each vector lane fixes the order of the sums on any processor.
inline constexpr int kLanes = 16;

template <class Real, class Merge>
Real fold(const Real (&lanes)[kLanes], const Merge& merge) {
  static_assert(kLanes == 16);
  Real quarter[4];
#pragma omp simd
  for (int i = 0; i < 4; ++i) {
    quarter[i] = merge(merge(lanes[i], lanes[i + 4]), merge(lanes[i + 8], lanes[i + 12]));
  }
  return merge(merge(quarter[0], quarter[2]), merge(quarter[1], quarter[3]));
}

template <class Rule>
struct Lanes {
  struct Totals {
    Lanes& lanes;
    int lane;

    void add(int index, double value) const { lanes.values[index][lane] += value; }
    void raise(int index, double value) const {
      lanes.values[index][lane] = at_least(lanes.values[index][lane], value);
    }
  };

  double values[Rule::kTotals][kLanes] = {};
};

}  // namespace toc::cpu
