// The launcher for steps that couple the elements along one dimension. rules/mirror/simplex.h says
// what its rules are.
#pragma once

#include "launch/allocate.h"
#include "launch/launchers.h"

namespace toc {

// Takes a rule's place in a Batch, in which each element stands for a whole row.
struct Rows {
  // The buffer, the remainder and the compensation are null where they do not exist.
  enum Role : uint8_t { kParam, kGrad, kBuffer, kRemainder, kCompensation, kCount };

  struct Operands {
    static constexpr size_t kCount = Role::kCount;
  };

  using PerTensor = Dim<kCount>;  // The row itself.
};

// Adds the rows along `dim`. Every operand needs its strides, unless the shape has no dimensions.
inline void add_rows(Batch<Rows>& batch, const View& shape, int dim,
                     const Strided (&operands)[Rows::kCount]) {
  if (shape.numel == 0) return;
  Vector<int64_t> sizes(shape.sizes, shape.sizes + shape.rank);
  Rows::PerTensor row{.size = 1, .strides = {}};
  if (shape.rank > 0) {
    std::swap(row.size, sizes[dim]);
    for (size_t i = 0; i < Rows::kCount; ++i) row.strides[i] = operands[i].strides[dim];
  }
  View starts = shape;
  starts.sizes = sizes.data();
  starts.numel /= row.size;
  batch.add(starts, operands, row);
}

// Where each operand's row `index` begins.
template <class Layout>
TOC_INLINE void locate_row(const Task<Layout>& task, const Dim<Rows::kCount>* dims, int64_t index,
                           int64_t (&offsets)[Rows::kCount]) {
  TOC_UNROLL
  for (int64_t& offset : offsets) offset = task.rank == 0 ? index : 0;
  // One dimension is the usual case, and needs no division.
  if (task.rank == 1) return add_offsets(dims, 1, index, offsets);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int dim = 0; dim < task.rank; ++dim) {
    const int64_t outer = index / dims[dim].size;
    add_offsets(dims + dim, 1, index - outer * dims[dim].size, offsets);
    index = outer;
  }
}

// How many rows in a run lie closer together than the parameter's elements within one.
inline int64_t interleaved_rows(const Task<Rows>& task, const Dim<Rows::kCount>* dims) {
  if (task.rank == 0) return task.numel;
  return dims->strides[Rows::kParam] < task.per_tensor.strides[Rows::kParam] ? dims->size : 1;
}

template <class Rule>
void for_each_row(const Context& context, const typename Rule::Options& options,
                  const Batch<Rows>& batch, const Allocate& allocate);

}  // namespace toc
