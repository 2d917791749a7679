#include "launch/launchers.h"

#include "cuda/block_mean.cuh"
#include "cuda/elementwise.cuh"

namespace toc {

template <class Rule>
void for_each_element(const Context& context, const typename Rule::Options& options,
                      const Batch<Rule>& batch) {
  cuda::launch<cuda::Elementwise<Rule>>(context, options, batch);
}

template <class Rule>
void mean_of_each_block(const Context& context, const typename Rule::Options& options,
                        const Batch<Rule>& batch) {
  cuda::launch<cuda::BlockMean<Rule>>(context, options, batch);
}

}  // namespace toc

#include "launch/instances.h"
