// The elementwise kernel: each thread takes one pack of up to 16 bytes from every operand.
#pragma once

#include <algorithm>
#include <utility>

#include "cuda/table.cuh"
#include "cuda/wide.cuh"
#include "rules/optional_operands.h"

namespace toc::cuda {

// One operand's share of a pack. Each operand decides for itself whether it can use one wide
// access, so a tail, an odd offset or a stride slows that operand alone.
template <class Kind, int kWidth>
struct Pack {
  using Value = Kind::Value;
  using Wide = cuda::Wide<Value, kWidth>;

  Wide vector{};

  static __device__ bool is_wide(const Value* address, int64_t stride, int count) {
    return stride == 1 && count == kWidth && is_aligned(address, sizeof(Wide));
  }

  template <class Options, class PerTensor>
  __device__ Pack(const Options& options, const PerTensor& per_tensor, const void* memory,
                  int64_t offset, int64_t stride, int count) {
    if constexpr (Kind::kRead) {
      const auto* data = static_cast<const Value*>(memory);
      const bool plain = Kind::is_plain(per_tensor);
      if (!Kind::kWritten && plain && data == nullptr) return;
      if (plain && is_wide(data + offset, stride, count)) {
        vector = *reinterpret_cast<const Wide*>(data + offset);
      } else {
        Kind::template gather<kWidth>(options, per_tensor, data, offset, stride, count,
                                      vector.values);
      }
    }
  }

  __device__ void store(void* memory, int64_t offset, int64_t stride, int count) const {
    if constexpr (Kind::kWritten) {
      Value* address = static_cast<Value*>(memory) + offset;
      if (is_wide(address, stride, count)) {
        *reinterpret_cast<Wide*>(address) = vector;
      } else {
#pragma unroll
        for (int i = 0; i < kWidth && i < count; ++i) address[i * stride] = vector.values[i];
      }
    }
  }
};

template <class Rule, class = std::make_index_sequence<Rule::Operands::kCount>>
struct Elementwise;

template <class Rule, size_t... kIndex>
struct Elementwise<Rule, std::index_sequence<kIndex...>> {
  using Walk = Batch<Rule>::Walk;
  template <size_t kOperand>
  using Kind = Rule::Operands::template At<kOperand>;

  static constexpr int kWidth = 16 / std::max({sizeof(typename Kind<kIndex>::Value)...});

  // A pack never spans two rows of the walk's innermost dimension.
  static int64_t tiles(const Task<Rule>& task, const Walk* dims) {
    if (task.rank == 0) return ceil_div(task.numel, kWidth * kThreads);
    return ceil_div(task.numel / dims->size * ceil_div(dims->size, kWidth), kThreads);
  }

  // `totals` is given for a rule that reduces.
  template <class... Totals>
  static __device__ __forceinline__ void run(const Rule::Options& options, const Task<Rule>& task,
                                             const Walk* dims, int64_t tile, Totals&... totals) {
    const int64_t pack = tile * kThreads + threadIdx.x;
    if (task.rank == 0) {
      apply_in_run(options, task, pack * kWidth, totals...);
    } else {
      const int64_t packs_per_row = ceil_div(dims->size, kWidth);
      const int64_t row = pack / packs_per_row;
      if (row * dims->size >= task.numel) return;
      const int64_t column = (pack - row * packs_per_row) * kWidth;
      int64_t offsets[] = {column * dims->strides[kIndex]...};
      add_offsets(dims + 1, task.rank - 1, row, offsets);
      apply(options, task, offsets, dims->strides, dims->size - column, totals...);
    }
  }

  // The pack from element `first`, of a task whose operands are all consecutive.
  template <class... Totals>
  static __device__ __forceinline__ void apply_in_run(const Rule::Options& options,
                                                      const Task<Rule>& task, int64_t first,
                                                      Totals&... totals) {
    if (first >= task.numel) return;
    const int64_t offsets[] = {(void(kIndex), first)...};
    const int64_t strides[] = {(void(kIndex), 1)...};
    apply(options, task, offsets, strides, task.numel - first, totals...);
  }

  template <class... Totals>
  static __device__ __forceinline__ void apply(const Rule::Options& options, const Task<Rule>& task,
                                               const int64_t* offsets, const int64_t* strides,
                                               int64_t left_in_row, Totals&... totals) {
    const int count = static_cast<int>(at_most<int64_t>(left_in_row, kWidth));
    void* const data[] = {Kind<kIndex>::locate(options, task.data[kIndex])...};
    [&](Pack<Kind<kIndex>, kWidth>... packs) {
      const Rule rule(options, task.per_tensor);
      if constexpr (HasSeldomOperand<Rule>) consult_seldom(rule, /*before=*/true, count, packs...);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (sizeof...(Totals) == 0 || i < count) rule(packs.vector.values[i]..., totals...);
      }
      if constexpr (HasSeldomOperand<Rule>) consult_seldom(rule, /*before=*/false, count, packs...);
      (packs.store(data[kIndex], offsets[kIndex], strides[kIndex], count), ...);
    }({options, task.per_tensor, data[kIndex], offsets[kIndex], strides[kIndex], count}...);
  }
};

}  // namespace toc::cuda
