// The tensors of one launch, each reduced to the fewest dimensions that walk all its operands.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "launch/vector.h"
#include "launch/view.h"

namespace toc {

enum class Order : uint8_t {
  kMemory,    // That of the first operand's memory: for rules that treat elements one by one.
  kRowMajor,  // For reductions over consecutive elements.
};

// A walk is `rank` dimensions, innermost first, each a size followed by one stride per operand.
template <size_t kOperands>
struct Dim {
  int64_t size;
  int64_t strides[kOperands];
};

template <class Rule>
struct Task {
  void* data[Rule::Operands::kCount];
  [[no_unique_address]] Rule::PerTensor per_tensor;
  int64_t numel;
  int32_t first_dim;  // Into Batch::dims.
  int32_t rank;       // Zero where every operand is one run of consecutive elements.
};

// Adds each operand's offset of item `index` in a walk over dims[0], ..., dims[rank - 1].
template <size_t kOperands>
TOC_INLINE void add_offsets(const Dim<kOperands>* dims, int rank, int64_t index, int64_t* offsets) {
  for (int dim = 0; dim < rank; ++dim) {
    const int64_t outer = dim + 1 < rank ? index / dims[dim].size : 0;
    const int64_t position = index - outer * dims[dim].size;
    TOC_UNROLL
    for (size_t operand = 0; operand < kOperands; ++operand) {
      offsets[operand] += position * dims[dim].strides[operand];
    }
    index = outer;
  }
}

TOC_INLINE int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

template <class Rule>
class Batch {
 public:
  static constexpr size_t kOperands = Rule::Operands::kCount;
  using Walk = Dim<kOperands>;

  Vector<Task<Rule>> tasks;
  Vector<Walk> dims;

  explicit Batch(size_t expected_tasks) { tasks.reserve(expected_tasks); }
  Batch() = default;

  // Operands past the rule's own are ignored, so that callers can always name the compensation.
  template <size_t kGiven>
  void add(const View& shape, const Strided (&operands)[kGiven],
           const Rule::PerTensor& per_tensor = {}, Order order = Order::kMemory) {
    static_assert(kGiven >= kOperands);
    if (shape.numel == 0) return;
    Task<Rule>& task = tasks.emplace_back();
    task.per_tensor = per_tensor;
    task.numel = shape.reals();
    task.first_dim = static_cast<int32_t>(dims.size());
    bool row_major = true;
    for (size_t operand = 0; operand < kOperands; ++operand) {
      task.data[operand] = operands[operand].data;
      row_major = row_major && operands[operand].strides == nullptr;
    }
    if (!row_major) task.rank = append_walk(shape, operands, order);
  }

 private:
  int32_t append_walk(const View& shape, const Strided* operands, Order order) {
    const size_t first = dims.size();
    if (shape.complex) dims.push_back(run_of(2));
    int64_t row_major_stride = 1;
    for (int dim = shape.rank - 1; dim >= 0; row_major_stride *= shape.sizes[dim--]) {
      if (shape.sizes[dim] == 1) continue;
      Walk& walk = dims.emplace_back();
      walk.size = shape.sizes[dim];
      for (size_t operand = 0; operand < kOperands; ++operand) {
        const int64_t* strides = operands[operand].strides;
        walk.strides[operand] =
            (strides != nullptr ? strides[dim] : row_major_stride) * shape.parts();
      }
    }
    const std::span<Walk> walk = std::span(dims).subspan(first);
    if (order == Order::kMemory) {
      std::ranges::sort(walk, {}, [](const Walk& dim) { return dim.strides[0]; });
    }
    size_t rank = merge_neighbours(walk);
    if (rank == 1 && continues(run_of(1), walk[0])) rank = 0;
    dims.resize(first + rank);
    return static_cast<int32_t>(rank);
  }

  static Walk run_of(int64_t size) {
    Walk walk{.size = size, .strides = {}};
    std::ranges::fill(walk.strides, 1);
    return walk;
  }

  static bool continues(const Walk& inner, const Walk& outer) {
    return std::ranges::equal(inner.strides, outer.strides, [&](int64_t step, int64_t outer_step) {
      return step * inner.size == outer_step;
    });
  }

  static size_t merge_neighbours(std::span<Walk> walk) {
    size_t rank = 0;
    for (const Walk& dim : walk) {
      if (rank > 0 && continues(walk[rank - 1], dim)) {
        walk[rank - 1].size *= dim.size;
      } else {
        walk[rank++] = dim;
      }
    }
    return rank;
  }
};

}  // namespace toc
