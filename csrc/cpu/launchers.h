// The CPU launchers. Each file in instances/ is compiled after this one.
#pragma once

#include "launch/launchers.h"

#include <algorithm>
#include <cmath>

#include "cpu/apply.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"
#include "cpu/window.h"

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
// glibc has vector versions of these, but announces them only under -ffast-math.
extern "C" {
[[gnu::simd("notinbranch")]] float powf(float, float) noexcept;
[[gnu::simd("notinbranch")]] double pow(double, double) noexcept;
}
#endif

namespace toc {

template <class Rule>
void for_each_element(const Context& context, const typename Rule::Options& options,
                      const Batch<Rule>& batch) {
  cpu::for_each_range(
      context, batch, [](const Task<Rule>&) { return cpu::kChunk; },
      [&](const Task<Rule>& task, const auto* dims, int64_t begin, int64_t end) {
        if constexpr (cpu::HasShortcut<Rule>) {
          cpu::apply_with_shortcut(options, task, dims, begin, end);
        } else {
          const Rule rule(options, task.per_tensor);
          cpu::for_each_chunk(options, task, dims, begin, end, [&](int count, auto*... arrays) {
            cpu::apply_to_chunk(rule, count, arrays...);
          });
        }
      });
}

template <class Rule>
void reduce_elements(const Context& context, const typename Rule::Options& options,
                     const Batch<Rule>& batch, Partials& partials) {
  using Totals = cpu::Lanes<Rule>::Totals;
  using cpu::kLanes;
  const cpu::Shares shares(batch);
  Vector<std::array<double, Rule::kTotals>> of_share(shares.count());
  cpu::for_each_share<!Rule::kIsRare>(context, shares.count(), [&](int64_t share) {
    cpu::Lanes<Rule> lanes;
    shares.for_each_range(
        share, [](const Task<Rule>&) { return cpu::kChunk; },
        [&](const Task<Rule>& task, const auto* dims, int64_t begin, int64_t end) {
          const Rule rule(options, task.per_tensor);
          cpu::for_each_chunk(options, task, dims, begin, end, [&](int count, auto*... arrays) {
            int i = 0;
            for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
              for (int lane = 0; lane < kLanes; ++lane)
                rule(arrays[i + lane]..., Totals{lanes, lane});
            }
            for (; i < count; ++i) rule(arrays[i]..., Totals{lanes, i % kLanes});
          });
        });
    for (int index = 0; index < Rule::kTotals; ++index) {
      double& total = of_share[share][index];
      for (const double value : lanes.values[index]) total = merge_total<Rule>(index, total, value);
    }
  });
  for (int index = 0; index < Rule::kTotals; ++index) {
    double& total = partials.data[index];
    if (partials.used == 0) total = 0;
    for (const auto& totals : of_share) total = merge_total<Rule>(index, total, totals[index]);
  }
  partials.used = 1;
}

template <class Conclusion>
void conclude(const Context& /*context*/, const Conclusion& conclusion, const Partials& partials) {
  conclusion(partials.data);
}

template <class Rule>
void mean_of_each_block(const Context& context, const typename Rule::Options& options,
                        const Batch<Rule>& batch) {
  using Real = Rule::Real;
  cpu::for_each_range(
      context, batch, [](const Task<Rule>& task) { return task.per_tensor.block; },
      [&](const Task<Rule>& task, const auto* dims, int64_t begin, int64_t end) {
        const Rule rule(options, task.per_tensor);
        const int64_t block = task.per_tensor.block;
        Real* mean = task.per_tensor.means + begin / block;
        double sum = 0;
        int64_t summed = 0;
        const auto finish_block = [&] {
          *mean++ = static_cast<Real>(sum / static_cast<double>(summed));
          sum = 0;
          summed = 0;
        };
        cpu::for_each_chunk(options, task, dims, begin, end, [&](int count, auto*... arrays) {
          Real values[cpu::kChunk];
#pragma omp simd
          for (int i = 0; i < count; ++i) values[i] = rule(arrays[i]...);
          for (int i = 0; i < count;) {
            const int stop = i + static_cast<int>(std::min<int64_t>(count - i, block - summed));
            summed += stop - i;
            Real part = 0;
            for (; i < stop; ++i) part += values[i];
            sum += part;
            if (summed == block) finish_block();
          }
        });
        if (summed > 0) finish_block();
      });
}

}  // namespace toc
