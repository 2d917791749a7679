// The decay that a table's rows have missed while no gradient touched them.
#pragma once

#include "rules/numeric.h"

namespace toc::sparse {

// Time is the sum of log2(ρ) over the steps so far, so that ρ may change at any step for free. It
// starts at 0 and falls. Each row's entry is the time to which its state has decayed. Two more hold
// the present and what rounding has lost of it, which would otherwise add up to a slightly wrong ρ.
struct DecayLog {
  static constexpr int64_t kClockEntries = 2;

  double* entries = nullptr;  // Null if untouched rows stand still.
  int64_t rows = 0;
  double tick = 0;             // This step's share of the time.
  bool sweep_follows = false;  // It steps the untouched rows, and then zeroes the log.

  static double tick_of(double rho) {
    constexpr double kVanishes = -2200;  // Takes any double to 0, and keeps differences finite.
    return at_least(std::log2(rho), kVanishes);
  }

  [[nodiscard]] TOC_INLINE int64_t size() const { return rows + kClockEntries; }
  [[nodiscard]] TOC_INLINE bool is_settled() const { return now() == 0; }
  [[nodiscard]] TOC_INLINE bool awaits_sweep(int64_t row) const { return entries[row] != kStepped; }

  // The product of the ρ that the row has missed.
  template <class Real>
  [[nodiscard]] TOC_INLINE Real missed(int64_t row) const {
    return std::exp2(static_cast<Real>(now() - entries[row]));
  }

  // The same for a row that takes this step, which is then up to date.
  template <class Real>
  [[nodiscard]] TOC_INLINE Real touch(int64_t row) const {
    if (entries == nullptr) return 1;
    const Real decay = missed<Real>(row);
    entries[row] = sweep_follows ? kStepped : next();
    return decay;
  }

  // Comes after every touch of the step.
  TOC_INLINE void advance() const {
    if (entries == nullptr || sweep_follows) return;
    const double time = next();
    lost() = (tick + lost()) - (time - now());
    now() = time;
  }

 private:
  static constexpr double kStepped = 1;

  [[nodiscard]] TOC_INLINE double& now() const { return entries[rows]; }
  [[nodiscard]] TOC_INLINE double& lost() const { return entries[rows + 1]; }
  [[nodiscard]] TOC_INLINE double next() const { return now() + (tick + lost()); }
};

}  // namespace toc::sparse
