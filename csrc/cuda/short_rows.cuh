// The kernel for rows so short that the other's set-up would outweigh them. A row's lanes lie in
// one warp, and each holds at most one pack, in registers.
#pragma once

#include "cuda/row_cursor.cuh"
#include "cuda/row_totals.cuh"

namespace toc::cuda {

template <class Solver, class ForEachItem>
__device__ __forceinline__ Solver::Row search_in_warp(const Solver& solver,
                                                      const RowThreads& threads, bool solved,
                                                      const ForEachItem& for_each_item) {
  typename Solver::Row row{};
  for (int pass = 0;; ++pass) {
    typename Solver::Totals totals;
    auto& sums = totals.sums;
    for_each_item([&](auto item) { totals.peak = fmax(totals.peak, solver.key(row, item)); });
    totals.peak = threads.shuffle(totals.peak, threads.span, Higher{});
    for_each_item([&](auto item) {
      const auto terms = solver.terms(row, item, totals.peak);
      sums.weight += terms.weight;
      sums.slope += terms.slope;
    });
    sums.weight = threads.shuffle(sums.weight, threads.span, std::plus{});
    if (!Solver::kOnePass) sums.slope = threads.shuffle(sums.slope, threads.span, std::plus{});
    if (!solved) solved = solver.advance(row, totals, pass);
    if (Solver::kOnePass || __all_sync(kAllLanes, solved)) return row;
  }
}

template <class Solver, class Storage>
__device__ __forceinline__ void solve_short_row(const Solver& solver, const Storage& storage,
                                                const Task<PlannedRows>& task,
                                                const Dim<Rows::kCount>* dims,
                                                const RowThreads& threads, int64_t index) {
  using T = Storage::Stored;
  using Real = Solver::Real;
  const int left = static_cast<int>(task.per_tensor.row.size) - threads.lane();
  const int count = index < task.numel ? ((left - 1) >> threads.log_lanes) + 1 : 0;
  int64_t starts[Rows::kCount];
  locate_row(task, dims, index, starts);
  const auto state = [&](Rows::Role role) {
    return Cursor<Real>(task, starts, role, threads.lane(), count);
  };
  const auto for_each_held = [&](const auto& function) {
#pragma unroll
    for (int i = 0; i < kRowPack && i < count; ++i) function(i);
  };

  const Cursor<T> params(task, starts, Rows::kParam, threads.lane(), count);
  const Cursor<T> grads(task, starts, Rows::kGrad, threads.lane(), count);
  T stored[kRowPack];
  T gradients[kRowPack];
  Real compensations[kRowPack];
  Real directions[kRowPack] = {};
  const bool has_buffer = task.data[Rows::kBuffer] != nullptr;
  for_each_held([&](int i) {
    stored[i] = params[i];
    gradients[i] = grads[i];
  });
  if constexpr (kIs16Bit<T>) {
    state(Rows::kCompensation).for_each_element([&](int i, Real kept) { compensations[i] = kept; });
  }
  if (has_buffer) state(Rows::kBuffer).for_each_element([&](int i, Real b) { directions[i] = b; });

  typename Solver::Item items[kRowPack];
  for_each_held([&](int i) {
    const Real x = storage.weight(stored[i], compensations[i]);
    directions[i] = storage.descent.direction(x, widen(gradients[i]), directions[i]);
    const Real remainder = solver.is_clipped(x) ? state(Rows::kRemainder)[i] : 0;
    items[i] = solver.item({x, remainder}, storage.descent.move(directions[i]));
  });
  if (has_buffer) state(Rows::kBuffer).for_each_element([&](int i, Real& b) { b = directions[i]; });

  const auto row = search_in_warp(solver, threads, count == 0, [&](const auto& function) {
    for_each_held([&](int i) { function(items[i]); });
  });

  for_each_held([&](int i) {
    Real result = solver.result(row, solver.share(row, items[i]));
    if constexpr (Solver::kClips) {
      if (result == 0 || solver.is_clipped(items[i].x)) {
        const auto point = solver.settle(row, items[i], result);
        result = point.x;
        state(Rows::kRemainder)[i] = point.remainder;
      }
    }
    storage.store(result, params[i], compensations[i]);
  });
  if constexpr (kIs16Bit<T>) {
    state(Rows::kCompensation).for_each_element([&](int i, Real& kept) {
      kept = compensations[i];
    });
  }
}

template <class Rule, size_t kBytes>
__global__ void __launch_bounds__(kThreads, sizeof(typename Rule::Solver::Real) == 4 ? 4 : 2)
    solve_short_rows(const __grid_constant__ typename Rule::Options options,
                     const __grid_constant__ Table<PlannedRows, kBytes> table) {
  const auto tile = table.find(blockIdx.x);
  const auto& plan = tile.task.per_tensor;
  const RowThreads threads(plan);
  const typename Rule::Solver solver(options, static_cast<int>(plan.row.size));
  const typename Rule::Storage storage(options, static_cast<int>(plan.row.size));
#pragma unroll 1
  for (int i = 0; i < plan.strips; ++i) {
    const int64_t index = threads.row(tile.index * plan.strips + i);
    solve_short_row(solver, storage, tile.task, tile.dims, threads, index);
  }
}

}  // namespace toc::cuda
