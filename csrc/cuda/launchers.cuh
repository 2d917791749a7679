// The CUDA launchers. Each file in instances/ is compiled after this one.
#pragma once

#include "launch/launchers.h"

#include "cuda/block_mean.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/optional_packs.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/reduce.cuh"

namespace toc {

template <class Rule>
void for_each_element(const Context& context, const typename Rule::Options& options,
                      const Batch<Rule>& batch) {
  using Kernel =
      std::conditional_t<IsCostly<Rule>, cuda::ElementwiseAhead<Rule>, cuda::Elementwise<Rule>>;
  cuda::launch<Kernel>(context, options, batch);
}

template <class Rule>
void reduce_elements(const Context& context, const typename Rule::Options& options,
                     const Batch<Rule>& batch, Partials& partials) {
  const int most_blocks =
      std::min(cuda::kResidentBlocks<Rule> * cuda::multiprocessor_count(), Partials::kMost);
  cuda::for_each_table<cuda::Elementwise<Rule>>(batch, [&](const auto& table) {
    const int blocks = std::min(static_cast<int>(table.tile_count), most_blocks);
    cuda::reduce_tiles<<<blocks, cuda::kThreads, 0, static_cast<cudaStream_t>(context.stream)>>>(
        options, table, partials);
    partials.used = std::max(partials.used, blocks);
  });
}

template <class Conclusion>
void conclude(const Context& context, const Conclusion& conclusion, const Partials& partials) {
  cuda::conclude_totals<<<1, Conclusion::kTotals * cuda::kWarp, 0,
                          static_cast<cudaStream_t>(context.stream)>>>(conclusion, partials);
  cuda::check(cudaGetLastError());
}

template <class Rule>
void mean_of_each_block(const Context& context, const typename Rule::Options& options,
                        const Batch<Rule>& batch) {
  cuda::launch<cuda::BlockMean<Rule>>(context, options, batch);
  if (std::ranges::any_of(batch.tasks, cuda::MeanOfParts<Rule>::is_needed)) {
    cuda::launch<cuda::MeanOfParts<Rule>>(context, options, batch);
  }
}

}  // namespace toc
