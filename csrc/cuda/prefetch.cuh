// Loads that hold no register, for kernels that have too few threads to keep the memory busy.
#pragma once

#include "cuda/elementwise.cuh"

namespace toc::cuda {

// 32 bytes, into the L2 cache.
__device__ inline void prefetch_sector(const void* address) {
  asm volatile("prefetch.L2 [%0];" ::"l"(address));
}

// The elementwise kernel on several tiles in turn, for rules with much arithmetic. It asks for all
// tiles of the first two operands at once, and searches the table once for them.
template <class Rule>
struct ElementwiseAhead {
  using Kernel = Elementwise<Rule>;
  using Walk = Kernel::Walk;
  using Value = Kernel::template Kind<0>::Value;

  static constexpr int kTiles = 4;

  static int64_t tiles(const Task<Rule>& task, const Walk* dims) {
    return ceil_div(Kernel::tiles(task, dims), kTiles);
  }

  static __device__ void run(const Rule::Options& options, const Task<Rule>& task, const Walk* dims,
                             int64_t tile) {
    constexpr int kTileLength = Kernel::kWidth * kThreads;
    constexpr int kSector = 32 / sizeof(Value);
#pragma unroll
    for (int ahead = kTileLength; ahead < kTiles * kTileLength; ahead += kThreads * kSector) {
      const int within = ahead + static_cast<int>(threadIdx.x) * kSector;
      const int64_t index = tile * kTiles * kTileLength + within;
      if (task.rank == 0 && within < kTiles * kTileLength && index < task.numel) {
        prefetch_sector(static_cast<const Value*>(task.data[0]) + index);
        prefetch_sector(static_cast<const Value*>(task.data[1]) + index);
      }
    }
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) Kernel::run(options, task, dims, tile * kTiles + i);
  }
};

}  // namespace toc::cuda
