#pragma once

// No other list needs the row launcher, so only this one pays for compiling it.
#ifdef __CUDACC__
#include "cuda/rows.cuh"
#else
#include "cpu/rows.h"
#endif

#include "rules/mirror/simplex.h"

#define TOC_INSTANTIATE_ROWS(Rule)                                                           \
  template void for_each_row<Rule>(const Context&, const Rule::Options&, const Batch<Rows>&, \
                                   const Allocate&);

#define TOC_ROWS_FOR_EACH_TYPE(Rule)   \
  TOC_INSTANTIATE_ROWS(Rule<float>)    \
  TOC_INSTANTIATE_ROWS(Rule<double>)   \
  TOC_INSTANTIATE_ROWS(Rule<BFloat16>) \
  TOC_INSTANTIATE_ROWS(Rule<Half>)

namespace toc {

TOC_ROWS_FOR_EACH_TYPE(mirror::NormalisedStep)
TOC_ROWS_FOR_EACH_TYPE(mirror::ProjectedStep)
TOC_ROWS_FOR_EACH_TYPE(mirror::BarrierSimplexStep)

}  // namespace toc
