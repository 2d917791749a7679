#pragma once

#ifdef __CUDACC__
#include "cuda/sparse/rows.cuh"
#else
#include "cpu/sparse_rows.h"
#endif
#include "rules/sparse_adadelta.h"

#define TOC_SWEEP(Rule) \
  template void sweep_rows<Rule>(const Context&, const Rule::Options&, const Table&, const Sorted&);

#define TOC_STEP(Rule)                                                          \
  TOC_SWEEP(Rule)                                                               \
  template void update_touched_rows<Rule>(const Context&, const Rule::Options&, \
                                          std::span<const TableStep>, const Allocate&);

namespace toc::sparse {

TOC_STEP(AdadeltaRow<float>)
TOC_STEP(AdadeltaRow<double>)
TOC_STEP(AdadeltaRow<BFloat16>)
TOC_STEP(AdadeltaRow<Half>)
TOC_SWEEP(CatchUp<float>)
TOC_SWEEP(CatchUp<double>)

}  // namespace toc::sparse
