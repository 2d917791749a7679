// Merges the totals of the threads that share a row. Each gets the same bits, in a fixed order.
#pragma once

#include <array>
#include <functional>

#include "cuda/row_plan.cuh"

namespace toc::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

struct Higher {
  template <class Real>
  __device__ Real operator()(Real a, Real b) const {
    return fmax(a, b);
  }
};

// A row's threads lie `columns` apart, within a group of `span` consecutive threads.
struct RowThreads {
  int log_columns;
  int log_lanes;
  int columns = 1 << log_columns;
  int span = columns << log_lanes;

  __device__ explicit RowThreads(const PlannedRows::PerTensor& plan)
      : log_columns(plan.log_columns), log_lanes(plan.log_lanes) {}

  [[nodiscard]] __device__ int lane() const { return (threadIdx.x & (span - 1)) >> log_columns; }

  [[nodiscard]] __device__ int64_t row(int64_t strip) const {
    const int within = (threadIdx.x & -span) >> log_lanes | (threadIdx.x & (columns - 1));
    return strip * (kThreads >> log_lanes) + within;
  }

  // Over the row's threads among `width` consecutive ones of a warp.
  template <class Real, class Merge>
  __device__ Real shuffle(Real value, int width, const Merge& merge) const {
#pragma unroll 1
    for (int distance = columns; distance < width; distance *= 2) {
      value = merge(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  // `of_warp` must not be the array of the previous call, which some warps may still read.
  template <class Real, class Merge>
  __device__ Real reduce(Real value, Real* of_warp, const Merge& merge) const {
    value = shuffle(value, min(span, kWarp), merge);
    if (span <= kWarp) return value;
    const int in_warp = threadIdx.x % kWarp;
    if (in_warp < columns) of_warp[threadIdx.x / kWarp * columns + in_warp] = value;
    __syncthreads();
    const int entries = span / kWarp * columns;
    const Real* own = of_warp + (threadIdx.x & -span) / kWarp * columns;
    value = own[in_warp & (entries - 1)];
#pragma unroll 1
    for (int i = in_warp + kWarp; i < entries; i += kWarp) value = merge(value, own[i]);
    return shuffle(value, min(entries, kWarp), merge);
  }

  [[nodiscard]] __device__ bool all(bool condition) const {
    return span <= kWarp ? __all_sync(kAllLanes, condition) : __syncthreads_and(condition);
  }
};

template <class Solver>
__device__ Solver::Totals merge_lanes(const Solver& solver, const RowThreads& threads,
                                      typename Solver::Totals own) {
  using Real = Solver::Real;
  __shared__ Real of_warp[3][kThreads];
  if (threads.span == threads.columns) return own;
  const Real peak = threads.reduce(own.peak, of_warp[0], Higher{});
  auto sums = solver.rebased(own.sums, own.peak, peak);
  sums.weight = threads.reduce(sums.weight, of_warp[1], std::plus{});
  if constexpr (!Solver::kOnePass) sums.slope = threads.reduce(sums.slope, of_warp[2], std::plus{});
  return {peak, sums};
}

// The blocks with one blockIdx.x, which a cooperative launch keeps resident together.
//
// Each posts its totals on a board and waits for the others'. Every 64-bit word there holds 32 bits
// of the totals and the number of its round, so a reader needs no fence, which would empty the L1
// cache under the other blocks of its multiprocessor.
template <class Solver>
class Team {
 public:
  using Totals = Solver::Totals;

  // A block can be one round ahead of another, so each team alternates between two boards.
  static int64_t board_bytes(int blocks) {
    return int64_t{sizeof(uint64_t)} * 2 * blocks * kMostColumns * kWords;
  }

  __device__ explicit Team(uint64_t* boards) : boards_(boards) {}

  // Given the block's totals, returns shares of the team's. `merge_lanes` must follow: it completes
  // them, and its barrier keeps this block from posting again while any of its threads still reads.
  __device__ Totals exchange(const Solver& solver, const RowThreads& threads,
                             const Totals& of_block) {
    const int entries = gridDim.y * threads.columns;
    volatile uint64_t* board =
        boards_ + (2 * blockIdx.x + ++round_ % 2) * gridDim.y * kMostColumns * kWords;
    if (threadIdx.x < threads.columns) {
      const auto words = bit_cast<Words>(of_block);
      for (int i = 0; i < kWords; ++i) {
        board[i * entries + blockIdx.y * threads.columns + threadIdx.x] =
            uint64_t{round_} << 32 | words[i];
      }
    }
    Totals totals;
#pragma unroll 1
    for (int entry = threadIdx.x; entry < entries; entry += kThreads) {
      Words words;
      for (bool posted = false; !posted;) {
        posted = true;
        for (int i = 0; i < kWords; ++i) {
          const uint64_t word = board[i * entries + entry];
          words[i] = static_cast<uint32_t>(word);
          posted &= word >> 32 == round_;
        }
      }
      totals = merged(solver, totals, bit_cast<Totals>(words));
    }
    return totals;
  }

 private:
  static constexpr int kWords = sizeof(Totals) / sizeof(uint32_t);
  using Words = std::array<uint32_t, kWords>;

  uint64_t* boards_;
  uint32_t round_ = 0;
};

}  // namespace toc::cuda
