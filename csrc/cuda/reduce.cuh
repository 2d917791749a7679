// An elementwise rule that also takes sums and maxima. A fixed grid walks the tiles, so each block
// reduces once and the order never changes.
#pragma once

#include <cub/warp/warp_reduce.cuh>

#include "cuda/elementwise.cuh"

namespace toc::cuda {

inline constexpr int kWarp = 32;

// Every lane of the warp must call it. Lane 0 gets the result.
template <class Merge>
__device__ double warp_reduce(double value, const Merge& merge) {
  cub::WarpReduce<double>::TempStorage unused;  // Empty where a warp can shuffle.
  return cub::WarpReduce<double>(unused).Reduce(value, merge);
}

__device__ inline double warp_sum(double value) {
  return warp_reduce(value, [](double a, double b) { return a + b; });
}

// Reduces each of a thread's values over the block, and calls `done(index, total)` on one thread.
template <int kCount, class Merge, class Done>
__device__ void block_reduce(const double (&values)[kCount], const Merge& merge, const Done& done) {
  __shared__ double of_warp[kThreads / kWarp][kCount];
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const double total =
        warp_reduce(values[index], [&](double a, double b) { return merge(index, a, b); });
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][index] = total;
  }
  __syncthreads();
  if (const int index = static_cast<int>(threadIdx.x); index < kCount) {
    double total = of_warp[0][index];
    for (int warp = 1; warp < kThreads / kWarp; ++warp)
      total = merge(index, total, of_warp[warp][index]);
    done(index, total);
  }
}

template <class Rule>
struct ThreadTotals {
  double values[Rule::kTotals] = {};

  __device__ void add(int index, double value) { values[index] += value; }
  __device__ void raise(int index, double value) { values[index] = at_least(values[index], value); }
};

template <class Rule, size_t kBytes>
__global__ void __launch_bounds__(kThreads, 2)
    reduce_tiles(const __grid_constant__ typename Rule::Options options,
                 const __grid_constant__ Table<Rule, kBytes> table, Partials partials) {
  ThreadTotals<Rule> totals;
  for (uint32_t index = blockIdx.x; index < table.tile_count; index += gridDim.x) {
    const auto tile = table.find(index);
    Elementwise<Rule>::run(options, tile.task, tile.dims, tile.index, totals);
  }
  const auto merge = [](int index, double a, double b) { return merge_total<Rule>(index, a, b); };
  block_reduce(totals.values, merge, [&](int index, double total) {
    double& partial = partials.data[blockIdx.x * Rule::kTotals + index];
    partial = blockIdx.x < partials.used ? merge(index, partial, total) : total;
  });
}

// The blocks that the device runs at once when two fit on each multiprocessor.
inline int resident_blocks() {
  int device = 0;
  int multiprocessors = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  return 2 * multiprocessors;
}

}  // namespace toc::cuda
