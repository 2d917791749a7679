// An elementwise rule that also takes sums and maxima. A fixed grid walks the tiles, so each block
// reduces once and the order never changes.
#pragma once

#include <cub/warp/warp_reduce.cuh>

#include "cuda/elementwise.cuh"

namespace toc::cuda {

inline constexpr int kWarp = 32;

// Over groups of kLanes lanes, all of which must call it. The first of each gets the result.
template <int kLanes = kWarp, class Merge>
__device__ double warp_reduce(double value, const Merge& merge) {
  typename cub::WarpReduce<double, kLanes>::TempStorage unused;  // Empty, since it shuffles.
  return cub::WarpReduce<double, kLanes>(unused).Reduce(value, merge);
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
  using Real = Rule::Maximum;

  double sums[Rule::kSums] = {};
  Real maxima[std::max(Rule::kTotals - Rule::kSums, 1)] = {};

  __device__ void add(int index, double value) { sums[index] += value; }
  __device__ void raise(int index, Real value) {
    maxima[index - Rule::kSums] = fmax(maxima[index - Rule::kSums], value);
  }

  __device__ double operator[](int index) const {
    return index < Rule::kSums ? sums[index] : maxima[index - Rule::kSums];
  }

  // Takes in `other(total)` for each total.
  template <class Other>
  __device__ void merge(const Other& other) {
#pragma unroll
    for (double& sum : sums) sum += other(sum);
#pragma unroll
    for (Real& maximum : maxima) maximum = fmax(maximum, other(maximum));
  }
};

// With more operands than this, or wider ones, the registers of three blocks would spill.
template <class Rule>
inline constexpr int kResidentBlocks =
    Rule::Operands::kCount * sizeof(typename Rule::Maximum) > 32 ? 2 : 3;

template <class Rule, size_t kBytes>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Rule>)
    reduce_tiles(const __grid_constant__ typename Rule::Options options,
                 const __grid_constant__ Table<Rule, kBytes> table, Partials partials) {
  ThreadTotals<Rule> totals;
  for (uint32_t index = blockIdx.x; index < table.tile_count; index += gridDim.x) {
    const auto tile = table.find(index);
    Elementwise<Rule>::run(options, tile.task, tile.dims, tile.index, totals);
  }
  double values[Rule::kTotals];
#pragma unroll
  for (int i = 0; i < Rule::kTotals; ++i) values[i] = totals[i];
  const auto merge = [](int index, double a, double b) { return merge_total<Rule>(index, a, b); };
  block_reduce(values, merge, [&](int index, double total) {
    double& partial = partials.data[blockIdx.x * Rule::kTotals + index];
    partial = blockIdx.x < partials.used ? merge(index, partial, total) : total;
  });
}

// A warp merges each of the totals.
template <class Rule>
__device__ void merge_partials(const Partials& partials, double* totals) {
  const int index = threadIdx.x / kWarp;
  const auto merge = [&](double a, double b) { return merge_total<Rule>(index, a, b); };
  double total = 0;
#pragma unroll 4
  for (int i = threadIdx.x % kWarp; i < partials.used; i += kWarp) {
    total = merge(total, partials.data[i * Rule::kTotals + index]);
  }
  total = warp_reduce(total, merge);
  if (threadIdx.x % kWarp == 0) totals[index] = total;
}

template <class Conclusion>
__global__ void conclude_totals(Conclusion conclusion, Partials partials) {
  __shared__ double totals[Conclusion::kTotals];
  merge_partials<Conclusion>(partials, totals);
  __syncthreads();
  if (threadIdx.x == 0) conclusion(totals);
}

}  // namespace toc::cuda
