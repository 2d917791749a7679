// Merges the totals of the threads that share a row. Each gets the same bits, in a fixed order.
#pragma once

#include "cuda/row_plan.cuh"

namespace toc::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

// A row's threads lie `columns` apart, within a group of `span` consecutive threads.
struct RowThreads {
  int columns;
  int span;

  [[nodiscard]] __device__ int column() const { return threadIdx.x & (columns - 1); }

  // `of_warp` must not be the array of the previous call, which some warps may still read.
  template <class Real, class Merge>
  __device__ Real reduce(Real value, Real* of_warp, const Merge& merge) const {
    const auto shuffle = [&](int end) {
#pragma unroll 1
      for (int distance = columns; distance < end; distance *= 2) {
        value = merge(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
    };
    shuffle(min(span, warpSize));
    if (span <= warpSize) return value;
    const int lane = threadIdx.x % 32;
    if (lane < columns) of_warp[threadIdx.x / 32 * columns + lane] = value;
    __syncthreads();
    const int entries = span / 32 * columns;
    const Real* own = of_warp + (threadIdx.x & -span) / 32 * columns;
    value = own[lane & (entries - 1)];
#pragma unroll 1
    for (int i = lane + 32; i < entries; i += 32) value = merge(value, own[i]);
    shuffle(min(entries, 32));
    return value;
  }

  [[nodiscard]] __device__ bool all(bool condition) const {
    return span <= warpSize ? __all_sync(kAllLanes, condition) : __syncthreads_and(condition);
  }
};

template <class Solver>
__device__ Solver::Totals merge_lanes(const Solver& solver, const RowThreads& threads,
                                    typename Solver::Totals own) {
  using Real = Solver::Real;
  __shared__ Real of_warp[3][kThreads];
  if (threads.span == threads.columns) return own;
  const auto add = [](Real a, Real b) { return a + b; };
  const Real peak = threads.reduce(own.peak, of_warp[0], [](Real a, Real b) { return fmax(a, b); });
  auto sums = solver.rebased(own.sums, own.peak, peak);
  sums.weight = threads.reduce(sums.weight, of_warp[1], add);
  if constexpr (!Solver::kOnePass) sums.slope = threads.reduce(sums.slope, of_warp[2], add);
  return {peak, sums};
}

// The blocks with one blockIdx.x, which a cooperative launch keeps resident together.
template <class Solver>
class Team {
 public:
  using Totals = Solver::Totals;

  // The scratch for a launch: a counter for each team, and then two boards for each.
  static char* prepare(int teams, int members, const Allocate& allocate, cudaStream_t stream) {
    void* scratch = allocate(teams * (kCounterBytes + 2 * members * kMostColumns * sizeof(Totals)));
    check(cudaMemsetAsync(scratch, 0, teams * kCounterBytes, stream));
    return static_cast<char*>(scratch);
  }

  __device__ explicit Team(char* scratch) : scratch_(scratch) {}

  // Given the block's totals, returns shares of the team's that `merge_lanes` completes.
  __device__ Totals exchange(const Solver& solver, const RowThreads& threads, const Totals& of_block) {
    // A block can be one round ahead of another, so the rounds alternate between two boards.
    const int entries = gridDim.y * threads.columns;
    auto* board = reinterpret_cast<Totals*>(scratch_ + gridDim.x * kCounterBytes) +
                  (2 * blockIdx.x + round_ % 2) * gridDim.y * kMostColumns;
    if (threadIdx.x < threads.columns) board[blockIdx.y * threads.columns + threadIdx.x] = of_block;
    meet();
    Totals totals;
    for (int i = threadIdx.x; i < entries; i += blockDim.x) {
      const auto& [peak, sums] = board[i];
      const Totals other{__ldcg(&peak), {__ldcg(&sums.weight), __ldcg(&sums.slope)}};
      totals = merged(solver, totals, other);
    }
    return totals;
  }

 private:
  static constexpr size_t kCounterBytes = 32;  // A sector of its own.

  __device__ void meet() {
    const unsigned expected = ++round_ * gridDim.y;
    __syncthreads();
    if (threadIdx.x == 0) {
      auto* arrivals = reinterpret_cast<unsigned*>(scratch_ + blockIdx.x * kCounterBytes);
      __threadfence();
      atomicAdd(arrivals, 1);
      while (static_cast<int>(*static_cast<volatile unsigned*>(arrivals) - expected) < 0) {
      }
      __threadfence();
    }
    __syncthreads();
  }

  char* scratch_;
  unsigned round_ = 0;
};

}  // namespace toc::cuda
