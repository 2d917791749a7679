// The launchers that each back end defines. A library links those of cpu/ or those of cuda/.
#pragma once

#include <cstdint>

#include "launch/batch.h"
#include "rules/rule.h"

namespace toc {

// What the framework lends to a launch.
struct Context {
  using Work = void (*)(int64_t begin, int64_t end, void* argument);

  void* stream = nullptr;                                                    // CUDA
  void (*parallel_for)(int64_t count, Work work, void* argument) = nullptr;  // CPU
};

// Tells one capture of a CUDA graph from another. It is 0 outside any.
int64_t capture_id(const Context& context);

// Applies the rule to every element of every task.
template <class Rule>
void for_each_element(const Context& context, const typename Rule::Options& options,
                      const Batch<Rule>& batch);

// A reduction's totals, as rows that have yet to be merged. The CPU uses the first row only.
struct Partials {
  static constexpr int kMost = 1024;

  double* data = nullptr;
  int used = 0;
};

// Applies a rule that reduces, and merges its totals into `partials`.
template <class Rule>
void reduce_elements(const Context& context, const typename Rule::Options& options,
                     const Batch<Rule>& batch, Partials& partials);

// Calls `conclusion(totals)` once, where the totals lie. It has the rule's kTotals and kSums.
template <class Conclusion>
void conclude(const Context& context, const Conclusion& conclusion, const Partials& partials);

// A long block is summed in parts, which spreads it over a GPU and keeps its later elements from
// being rounded away. Their sums lie after the means.
struct BlockParts {
  static constexpr int64_t kLength = 1 << 15;

  int64_t blocks;
  int64_t each;

  TOC_INLINE BlockParts(int64_t numel, int64_t block)
      : blocks(ceil_div(numel, block)), each(ceil_div(block, kLength)) {}

  [[nodiscard]] int64_t room() const { return blocks * (each > 1 ? 1 + each : 1); }
};

// Writes to `per_tensor.means` the mean of the rule's result over every `per_tensor.block`
// elements. The last block may be shorter. The means need BlockParts::room, and the batch must be
// in row-major order.
template <class Rule>
void mean_of_each_block(const Context& context, const typename Rule::Options& options,
                        const Batch<Rule>& batch);

}  // namespace toc
