// The row kernel and its launcher. row_plan.cuh says how the work is shared.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/row_items.cuh"
#include "cuda/row_totals.cuh"
#include "cuda/short_rows.cuh"

namespace toc::cuda {

template <class Rule>
__device__ __forceinline__ void solve_strip(const typename Rule::Options& options,
                                            const Task<PlannedRows>& task,
                                            const Dim<Rows::kCount>* dims, int64_t strip,
                                            Team<typename Rule::Solver>& team) {
  const auto& plan = task.per_tensor;
  const RowThreads threads(plan);
  const int64_t index = threads.row(strip);
  using Solver = Rule::Solver;
  const Solver solver(options, plan.row.size);
  RowItems<Rule> items(options, solver, task, dims, index, threads.lane());

  // The last pass writes. Each runs against the one before, whose last batch is still here, and
  // whose others may be in the cache.
  typename Solver::Row row{};
  bool solved = index >= task.numel;
  bool writing = false;
  for (int pass = 0;; ++pass) {
    typename Solver::Totals totals;
    for (int i = 0; i < plan.batches; ++i) {
      const int64_t batch = pass % 2 == 0 ? i : plan.batches - 1 - i;
      if (pass == 0 || i > 0) items.load(batch * gridDim.y + blockIdx.y, pass == 0);
      if (writing) {
        items.store(row);
      } else {
        const auto of_batch = items.measure(row);
        totals = i == 0 ? of_batch : merged(solver, totals, of_batch);
      }
    }
    if (writing) return;
#pragma unroll 1
    for (bool whole_row = gridDim.y == 1;; whole_row = true) {
      totals = merge_lanes(solver, threads, totals);
      if (whole_row) break;
      totals = team.exchange(solver, threads, totals);
    }
    if (!solved) solved = solver.advance(row, totals, pass);
    writing = Solver::kOnePass || threads.all(solved);
  }
}

// The grid is teams × members.
template <class Rule, size_t kBytes>
__global__ void __launch_bounds__(kThreads, sizeof(typename Rule::Solver::Real) == 4 ? 3 : 2)
    solve_rows(const __grid_constant__ typename Rule::Options options,
               const __grid_constant__ Table<PlannedRows, kBytes> table, uint64_t* boards) {
  Team<typename Rule::Solver> team(boards);
  for (uint32_t index = blockIdx.x; index < table.tile_count; index += gridDim.x) {
    const auto tile = table.find(index);
    solve_strip<Rule>(options, tile.task, tile.dims, tile.index, team);
  }
}

// Also allows the kernels that much shared memory.
template <class Rule>
RowCapacity row_capacity() {
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int item_bytes = shared_bytes > 3 * kLargeItemBytes ? kLargeItemBytes : kSmallItemBytes;
  int blocks = INT_MAX;
  const auto prepare = [&](auto kernel) {
    int resident = 0;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, item_bytes));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kThreads, item_bytes));
    blocks = std::min(blocks, resident);
  };
  prepare(solve_rows<Rule, kSmallTableBytes>);
  prepare(solve_rows<Rule, kLargeTableBytes>);
  return {item_bytes, blocks * multiprocessor_count()};
}

}  // namespace toc::cuda

namespace toc {

template <class Rule>
void for_each_row(const Context& context, const typename Rule::Options& options,
                  const Batch<Rows>& batch, const Allocate& allocate) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  std::optional<cuda::RowCapacity> known;
  const auto capacity = [&] { return known ? *known : known.emplace(cuda::row_capacity<Rule>()); };
  const auto launches = cuda::plan_launches<typename Rule::Storage::Stored>(batch, capacity);
  // All launches share the boards, so that a lack of memory shows before anything is written.
  using Team = cuda::Team<typename Rule::Solver>;
  uint64_t* boards = nullptr;
  if (std::ranges::any_of(launches, [](const auto& entry) { return entry.first.team > 1; })) {
    boards = static_cast<uint64_t*>(allocate(Team::board_bytes(capacity().resident_blocks)));
  }
  for (const auto& entry : launches) {
    const cuda::RowLaunch& shape = entry.first;
    cuda::for_each_table<cuda::PlannedRows>(entry.second, [&](const auto& table) {
      if (shape.item_bytes == 0) {
        cuda::solve_short_rows<Rule>
            <<<table.tile_count, cuda::kThreads, 0, stream>>>(options, table);
        return;
      }
      cudaLaunchAttribute cooperative{.id = cudaLaunchAttributeCooperative,
                                      .val = {.cooperative = 1}};
      cudaLaunchConfig_t config{.gridDim = table.tile_count,
                                .blockDim = cuda::kThreads,
                                .dynamicSmemBytes = static_cast<size_t>(shape.item_bytes),
                                .stream = stream,
                                .attrs = &cooperative,
                                .numAttrs = shape.team > 1 ? 1U : 0U};
      if (shape.team > 1) {
        const int teams = std::min<int>(capacity().resident_blocks / shape.team, table.tile_count);
        config.gridDim = dim3(teams, shape.team);
        cuda::check(cudaMemsetAsync(boards, 0, Team::board_bytes(teams * shape.team), stream));
      }
      cuda::check(cudaLaunchKernelEx(&config, cuda::solve_rows<Rule, sizeof(table.bytes)>, options,
                                     table, boards));
    });
  }
}

}  // namespace toc
