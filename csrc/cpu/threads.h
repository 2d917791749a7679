// Shares a batch evenly among threads, however its elements are spread over its tensors.
#pragma once

#include <algorithm>

#include "cpu/isa.h"
#include "launch/launchers.h"

namespace toc::cpu {

// The least work, in elements, that is worth another thread.
inline constexpr int64_t kShare = 1 << 15;

// Calls `function(share)` for each share, on the framework's threads.
template <bool kWide = true, class Function>
void for_each_share(const Context& context, int64_t shares, Function function) {
  context.parallel_for(
      shares,
      [](int64_t begin, int64_t end, void* argument) {
        vectorised<kWide>([&] {
          for (int64_t share = begin; share < end; ++share)
            (*static_cast<Function*>(argument))(share);
        });
      },
      &function);
}

// A batch cut into shares. The cuts do not depend on the number of threads, so no result does.
template <class Rule>
class Shares {
 public:
  explicit Shares(const Batch<Rule>& batch) : batch_(batch), starts_(batch.tasks.size() + 1, 0) {
    for (size_t i = 0; i < batch.tasks.size(); ++i)
      starts_[i + 1] = starts_[i] + batch.tasks[i].numel;
  }

  [[nodiscard]] int64_t count() const { return ceil_div(starts_.back(), kShare); }

  // Calls `function(task, dims, begin, end)` on each range of the share. A range begins at a
  // multiple of `unit(task)`.
  template <class Unit, class Function>
  void for_each_range(int64_t share, const Unit& unit, const Function& function) const {
    const int64_t low = share * kShare;
    const int64_t high = std::min(low + kShare, starts_.back());
    for (size_t i = std::ranges::upper_bound(starts_, low) - starts_.begin() - 1; starts_[i] < high;
         ++i) {
      const Task<Rule>& task = batch_.tasks[i];
      const int64_t step = unit(task);
      const auto round_up = [&](int64_t position) {
        return std::min(ceil_div(std::max<int64_t>(position - starts_[i], 0), step) * step,
                        task.numel);
      };
      function(task, batch_.dims.data() + task.first_dim, round_up(low), round_up(high));
    }
  }

 private:
  const Batch<Rule>& batch_;
  Vector<int64_t> starts_;
};

template <class Rule, class Unit, class Function>
void for_each_range(const Context& context, const Batch<Rule>& batch, const Unit& unit,
                    const Function& function) {
  const Shares shares(batch);
  for_each_share(context, shares.count(),
                 [&](int64_t share) { shares.for_each_range(share, unit, function); });
}

}  // namespace toc::cpu
