// Means over blocks of consecutive elements. A few lanes of a warp share each, or for a long one
// all threads of a thread block.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <utility>

#include "cuda/table.cuh"

namespace toc::cuda {

template <class Rule, class = std::make_index_sequence<Rule::Operands::kCount>>
struct BlockMean;

template <class Rule, size_t... kIndex>
struct BlockMean<Rule, std::index_sequence<kIndex...>> {
  using Walk = Batch<Rule>::Walk;
  using Real = Rule::Real;

  // Each lane sums at least this many elements, which repays its index arithmetic.
  static constexpr int kLeastPerLane = 8;

  static constexpr int kLoadsInFlight = 9;  // A 3 × 3 kernel in one round.

  static TOC_INLINE int lanes_per_block(int64_t block) {
    if (block >= 2 * kThreads * kLeastPerLane) return kThreads;
    int lanes = 1;
    while (lanes < 32 && 2 * lanes * kLeastPerLane <= block) lanes *= 2;
    return lanes;
  }

  static int64_t tiles(const Task<Rule>& task, const Walk* /*dims*/) {
    const int64_t block = task.per_tensor.block;
    const BlockParts parts(task.numel, block);
    return ceil_div(parts.blocks * parts.each, kThreads / lanes_per_block(block));
  }

  template <size_t kOperand>
  static __device__ auto load(const Task<Rule>& task, int64_t offset) {
    using Value = Rule::Operands::template At<kOperand>::Value;
    const auto* data = static_cast<const Value*>(task.data[kOperand]);
    return data != nullptr ? data[offset] : Value{};
  }

  // The sum over elements first + lane, first + lane + lanes, ... below first + length.
  static __device__ Real lane_sum(const Rule& rule, const Task<Rule>& task, const Walk* dims,
                                  int64_t first, int64_t length, int lane, int lanes) {
    Real sum = 0;
    const bool flat = task.rank == 0;
    if (flat || dims->size % task.per_tensor.block == 0) {
      // The block lies within one row of the walk, as a convolution's kernel does.
      int64_t offsets[] = {(void(kIndex), flat ? first : 0)...};
      add_offsets(dims, task.rank, first, offsets);
      const int64_t strides[] = {(flat ? 1 : dims->strides[kIndex])...};
      for (int64_t start = lane; start < length; start += kLoadsInFlight * lanes) {
#pragma unroll
        for (int load_index = 0; load_index < kLoadsInFlight; ++load_index) {
          // Repeating an element keeps the loads free of branches, so that they overlap.
          const int64_t wanted = start + load_index * lanes;
          const int64_t i = wanted < length ? wanted : start;
          const Real value = rule(load<kIndex>(task, offsets[kIndex] + i * strides[kIndex])...);
          sum += wanted < length ? value : 0;
        }
      }
    } else {
      for (int64_t i = lane; i < length; i += lanes) {
        int64_t offsets[sizeof...(kIndex)] = {};
        add_offsets(dims, task.rank, first + i, offsets);
        sum += rule(load<kIndex>(task, offsets[kIndex])...);
      }
    }
    return sum;
  }

  static __device__ void run(const Rule::Options& options, const Task<Rule>& task, const Walk* dims,
                             int64_t tile) {
    const int64_t block = task.per_tensor.block;
    const int lanes = lanes_per_block(block);
    const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
    const int64_t team = (tile * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
    const bool whole = block <= BlockParts::kLength;
    const int64_t each = ceil_div(block, BlockParts::kLength);
    const int64_t within = whole ? 0 : team % each * BlockParts::kLength;
    const int64_t first = (whole ? team : team / each) * block + within;
    const int64_t length =
        at_most(at_most(task.numel - first, block - within), BlockParts::kLength);

    const Rule rule(options, task.per_tensor);
    Real sum = length > 0 ? lane_sum(rule, task, dims, first, length, lane, lanes) : 0;
    if (lanes == kThreads) {
      sum = cub::BlockReduce<Real, kThreads>().Sum(sum);
    } else {
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(0xffffffff, sum, distance);
      }
    }
    if (lane != 0) return;
    if (!whole) {
      task.per_tensor.means[ceil_div(task.numel, block) + team] = sum;
    } else if (length > 0) {
      task.per_tensor.means[team] = sum / static_cast<Real>(length);
    }
  }
};

// Follows BlockMean, with a thread for each block that was summed in parts.
template <class Rule>
struct MeanOfParts {
  using Walk = Batch<Rule>::Walk;

  static TOC_INLINE bool is_needed(const Task<Rule>& task) {
    return task.per_tensor.block > BlockParts::kLength;
  }

  static int64_t tiles(const Task<Rule>& task, const Walk* /*dims*/) {
    return is_needed(task) ? ceil_div(task.numel, task.per_tensor.block * kThreads) : 1;
  }

  static __device__ void run(const Rule::Options& /*options*/, const Task<Rule>& task,
                             const Walk* /*dims*/, int64_t tile) {
    const int64_t block = task.per_tensor.block;
    const BlockParts parts(task.numel, block);
    const int64_t index = tile * kThreads + threadIdx.x;
    if (!is_needed(task) || index >= parts.blocks) return;
    const auto* sums = task.per_tensor.means + parts.blocks + index * parts.each;
    double sum = 0;
#pragma unroll 8
    for (int64_t part = 0; part < parts.each; ++part) sum += sums[part];
    task.per_tensor.means[index] = sum / at_most(task.numel - index * block, block);
  }
};

}  // namespace toc::cuda
