// Hands a batch to a kernel in its arguments: no copy to the device, and a graph can capture it.
#pragma once

#include <climits>
#include <cstring>
#include <span>
#include <stdexcept>

#include "cuda/runtime.cuh"
#include "launch/launchers.h"

namespace toc::cuda {

inline constexpr int kThreads = 256;

// A launch costs more the larger its arguments are, so a batch takes the smaller table if it fits.
// The larger leaves room for a rule's options within CUDA's limit of 32,764 bytes.
inline constexpr size_t kSmallTableBytes = 3072;
inline constexpr size_t kLargeTableBytes = 32512;

// Each task is cut into tiles, one for each thread block. `bytes` holds the tasks, the dimensions
// of their walks and each task's first tile.
template <class Rule, size_t kBytes>
struct Table {
  using Walk = Batch<Rule>::Walk;

  uint32_t task_count;
  uint32_t tile_count;
  uint32_t dims_at;
  uint32_t first_tiles_at;
  alignas(8) char bytes[kBytes];

  struct Tile {
    const Task<Rule>& task;
    const Walk* dims;
    int64_t index;
  };

  __device__ Tile find(uint32_t tile) const {
    const auto* first_tiles = reinterpret_cast<const uint32_t*>(bytes + first_tiles_at);
    // Every task has a tile, so among small tensors these bounds leave nothing to search.
    const uint32_t extra_tiles = tile_count - task_count;
    uint32_t low = tile > extra_tiles ? tile - extra_tiles : 0;
    uint32_t high = min(tile, task_count - 1);
    while (low < high) {
      const uint32_t middle = (low + high + 1) / 2;
      if (first_tiles[middle] <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const auto& task = reinterpret_cast<const Task<Rule>*>(bytes)[low];
    return {task, reinterpret_cast<const Walk*>(bytes + dims_at) + task.first_dim,
            tile - first_tiles[low]};
  }
};

// `first_tiles` has one more entry than `tasks`: the total.
template <size_t kBytes, class Rule>
Table<Rule, kBytes> make_table(const Batch<Rule>& batch, std::span<const Task<Rule>> tasks,
                               std::span<const uint32_t> first_tiles) {
  const int32_t first_dim = tasks.front().first_dim;
  const auto dims = std::span(batch.dims)
                        .subspan(first_dim, tasks.back().first_dim + tasks.back().rank - first_dim);
  Table<Rule, kBytes> table;
  table.task_count = static_cast<uint32_t>(tasks.size());
  table.tile_count = first_tiles.back();
  table.dims_at = static_cast<uint32_t>(tasks.size_bytes());
  table.first_tiles_at = static_cast<uint32_t>(tasks.size_bytes() + dims.size_bytes());
  auto* copy = reinterpret_cast<Task<Rule>*>(table.bytes);
  for (const Task<Rule>& task : tasks) {
    *copy = task;
    (copy++)->first_dim -= first_dim;
  }
  std::ranges::copy(std::as_bytes(dims), reinterpret_cast<std::byte*>(table.bytes + table.dims_at));
  std::memcpy(table.bytes + table.first_tiles_at, first_tiles.data(),
              tasks.size() * sizeof(uint32_t));
  return table;
}

// Cuts each task into Kernel::tiles, and calls `launch(table)` with as few tables as hold them.
template <class Kernel, class Rule, class Launch>
void for_each_table(const Batch<Rule>& batch, const Launch& launch) {
  Vector<uint32_t> first_tiles;
  for (std::span rest(batch.tasks); !rest.empty();) {
    first_tiles.assign(1, 0);
    size_t bytes = 0;
    for (const Task<Rule>& task : rest) {
      const size_t needed = sizeof(task) + task.rank * sizeof(batch.dims[0]) + sizeof(uint32_t);
      const int64_t tiles =
          first_tiles.back() + Kernel::tiles(task, batch.dims.data() + task.first_dim);
      if (bytes + needed > kLargeTableBytes || tiles > INT_MAX) break;
      bytes += needed;
      first_tiles.push_back(static_cast<uint32_t>(tiles));
    }
    const auto tasks = rest.first(first_tiles.size() - 1);
    if (tasks.empty()) throw std::length_error("torch_optim_cuda: a tensor exceeds the CUDA grid");
    if (bytes <= kSmallTableBytes) {
      launch(make_table<kSmallTableBytes>(batch, tasks, first_tiles));
    } else {
      launch(make_table<kLargeTableBytes>(batch, tasks, first_tiles));
    }
    check(cudaGetLastError());
    rest = rest.subspan(tasks.size());
  }
}

template <class Kernel, class Rule, size_t kBytes>
__global__ void __launch_bounds__(kThreads)
    run_tiles(const __grid_constant__ typename Rule::Options options,
              const __grid_constant__ Table<Rule, kBytes> table) {
  const auto tile = table.find(blockIdx.x);
  Kernel::run(options, tile.task, tile.dims, tile.index);
}

// Runs Kernel::run on every tile, each in a block of its own.
template <class Kernel, class Rule>
void launch(const Context& context, const typename Rule::Options& options,
            const Batch<Rule>& batch) {
  for_each_table<Kernel>(batch, [&](const auto& table) {
    run_tiles<Kernel><<<table.tile_count, kThreads, 0, static_cast<cudaStream_t>(context.stream)>>>(
        options, table);
  });
}

}  // namespace toc::cuda
