#pragma once

#include "rules/numeric.h"

namespace toc::cpu {

// One running total for each vector lane, which fixes the order of the sums on any processor.
template <class Rule>
struct Lanes {
  static constexpr int kCount = 16;

  struct Totals {
    Lanes& lanes;
    int lane;

    void add(int index, double value) const { lanes.values[index][lane] += value; }
    void raise(int index, double value) const {
      lanes.values[index][lane] = at_least(lanes.values[index][lane], value);
    }
  };

  double values[Rule::kTotals][kCount] = {};
};

}  // namespace toc::cpu
