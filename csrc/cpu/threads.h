// Shares a batch evenly among threads, however its elements are spread over its tensors.
#pragma once

#include <algorithm>

#include "cpu/isa.h"
#include "launch/launchers.h"

namespace toc::cpu {

// The least work, in elements, that is worth another thread.
inline constexpr int64_t kShare = 1 << 15;

// Calls `function(task, dims, begin, end)` on disjoint ranges that cover every task. Ranges begin
// at multiples of `unit(task)`, so that no result depends on the number of threads.
template <class Rule, class Unit, class Function>
void for_each_range(const Context& context, const Batch<Rule>& batch, const Unit& unit,
                    const Function& function) {
  Vector<int64_t> starts(batch.tasks.size() + 1, 0);
  for (size_t i = 0; i < batch.tasks.size(); ++i) starts[i + 1] = starts[i] + batch.tasks[i].numel;

  auto run_shares = [&](int64_t first_share, int64_t last_share) {
    const int64_t low = first_share * kShare;
    const int64_t high = std::min(last_share * kShare, starts.back());
    for (size_t i = std::ranges::upper_bound(starts, low) - starts.begin() - 1; starts[i] < high;
         ++i) {
      const Task<Rule>& task = batch.tasks[i];
      const int64_t step = unit(task);
      const auto round_up = [&](int64_t position) {
        return std::min(ceil_div(std::max<int64_t>(position - starts[i], 0), step) * step,
                        task.numel);
      };
      vectorised([&] {
        function(task, batch.dims.data() + task.first_dim, round_up(low), round_up(high));
      });
    }
  };
  context.parallel_for(
      ceil_div(starts.back(), kShare),
      [](int64_t begin, int64_t end, void* run) {
        (*static_cast<decltype(run_shares)*>(run))(begin, end);
      },
      &run_shares);
}

}  // namespace toc::cpu
