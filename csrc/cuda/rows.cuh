// The row kernel and its launcher. row_plan.cuh says how the work is shared.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/row_items.cuh"
#include "cuda/row_totals.cuh"

namespace toc::cuda {

template <class Rule, int kSlots>
__device__ __forceinline__ void solve_strip(const typename Rule::Options& options,
                                            const Task<PlannedRows>& task,
                                            const Dim<Rows::kCount>* dims, int64_t strip,
                                            Team<Rule>& team) {
  const auto& plan = task.per_tensor;
  const int log_span = plan.log_lanes + plan.log_columns;
  const RowThreads threads{.columns = 1 << plan.log_columns, .span = 1 << log_span};
  const int64_t index =
      (strip << plan.log_strip) + (threadIdx.x >> log_span << plan.log_columns) + threads.column();
  const Rule rule(options, plan.row.size);
  RowItems<Rule, kSlots> items(rule, task, dims, index,
                               (threadIdx.x & (threads.span - 1)) >> plan.log_columns);
  const auto chunk = [](int batch) { return int64_t{batch} * gridDim.y + blockIdx.y; };

  typename Rule::Row row{};
  bool solved = index >= task.numel;
  for (int pass = 0;; ++pass) {
    typename Rule::Totals totals;
    for (int batch = 0; batch < plan.batches; ++batch) {
      if (pass == 0 || plan.batches > 1) items.load(chunk(batch), pass == 0);
      const auto peak = items.peak(row, totals.peak);
      const typename Rule::Totals of_batch{peak, items.sums(row, peak)};
      totals = batch == 0 ? of_batch : rule.merged(totals, of_batch);
    }
    totals = merge_lanes(rule, threads, totals);
    if (kSlots > kFewSlots && gridDim.y > 1) {
      totals = merge_lanes(rule, threads, team.exchange(rule, threads, totals));
    }
    if (!solved) solved = rule.advance(row, totals, pass);
    if (Rule::kOnePass || threads.all(solved)) break;
  }
  // Backwards: the last batch is still in the registers, and those before it in the cache.
  for (int batch = plan.batches - 1; batch >= 0; --batch) {
    if (batch < plan.batches - 1) items.load(chunk(batch), false);
    items.store(row);
  }
}

// The grid is teams × members. The bounds leave each thread 64 registers, or 40 with few slots.
template <class Rule, int kSlots, size_t kBytes>
__global__ void __launch_bounds__(kSlots > kFewSlots ? kMostRowThreads : kThreads,
                                  kSlots > kFewSlots ? 2 : 4)
    solve_rows(const __grid_constant__ typename Rule::Options options,
               const __grid_constant__ Table<PlannedRows, kBytes> table, char* scratch) {
  Team<Rule> team(scratch);
  for (uint32_t index = blockIdx.x; index < table.tile_count; index += gridDim.x) {
    const auto tile = table.find(index);
    solve_strip<Rule, kSlots>(options, tile.task, tile.dims, tile.index, team);
    if (kSlots == kFewSlots) break;
  }
}

template <class Rule>
class RowLauncher {
 public:
  RowLauncher(const Context& context, const Rule::Options& options, const Allocate& allocate)
      : stream_(static_cast<cudaStream_t>(context.stream)), options_(options), allocate_(allocate) {}

  static int resident_blocks(int threads) {
    int per_multiprocessor = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kManyKernel, threads, 0));
    return per_multiprocessor * multiprocessor_count();
  }

  void launch(const RowLaunch& shape, const Batch<PlannedRows>& batch) const {
    if (shape.slots == kFewSlots) {
      for_each_table<PlannedRows>(batch, [&](const auto& table) {
        solve_rows<Rule, kFewSlots>
            <<<table.tile_count, shape.threads, 0, stream_>>>(options_, table, nullptr);
      });
    } else {
      // These tensors are large, so small tables cost little, and save compiling a large kernel.
      for_each_table<PlannedRows, kSmallTableBytes>(batch, [&](const auto& table) {
        if (shape.team > 1) return launch_teams(shape, table);
        kManyKernel<<<table.tile_count, shape.threads, 0, stream_>>>(options_, table, nullptr);
      });
    }
  }

 private:
  static constexpr auto kManyKernel =
      solve_rows<Rule, kManySlots<typename Rule::Stored>, kSmallTableBytes>;

  void launch_teams(const RowLaunch& shape, Table<PlannedRows, kSmallTableBytes> table) const {
    const int teams = std::min<int>(resident_blocks(shape.threads) / shape.team, table.tile_count);
    void* scratch = allocate_(Team<Rule>::scratch_bytes(teams, shape.team));
    check(cudaMemsetAsync(scratch, 0, teams * Team<Rule>::kCounterBytes, stream_));
    auto options = options_;
    void* arguments[] = {&options, &table, &scratch};
    check(cudaLaunchCooperativeKernel(kManyKernel, dim3(teams, shape.team), shape.threads,
                                      arguments, 0, stream_));
  }

  cudaStream_t stream_;
  const Rule::Options& options_;
  const Allocate& allocate_;
};

}  // namespace toc::cuda

namespace toc {

template <class Rule>
void for_each_row(const Context& context, const typename Rule::Options& options,
                  const Batch<Rows>& batch, const Allocate& allocate) {
  using Launcher = cuda::RowLauncher<Rule>;
  const Launcher launcher(context, options, allocate);
  for (const auto& [shape, planned] :
       cuda::plan_launches<typename Rule::Stored>(batch, Launcher::resident_blocks)) {
    launcher.launch(shape, planned);
  }
}

}  // namespace toc
