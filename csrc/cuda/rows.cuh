// The CUDA launchers of row rules. A thread takes one piece of one row, so rows of any width fill
// the warps: 16 bytes if every row is aligned for that, and otherwise one element.
#pragma once

#include "launch/rows.h"

#include <algorithm>
#include <utility>

#include "cuda/report.cuh"
#include "cuda/run_sum.cuh"
#include "rules/increment.h"

namespace toc::sparse {

using cuda::kThreads;

// Kernels loop beyond these. A sweep's grid is small so that finding nothing to do is quick.
inline constexpr int64_t kMostColumnBlocks = 1024;
inline constexpr int64_t kMostSweepBlocks = 16384;

// What the update needs to know about an entry, in one load.
template <class Real>
struct alignas(16) Run {
  int length;  // Zero unless a run begins at this entry.
  int position;
  uint32_t row;
  Real missed;
};

template <class Rule, int kWidth, class = std::make_index_sequence<Rule::Operands::kCount>>
struct PieceUpdate;

template <class Rule, int kWidth, size_t... kIndex>
struct PieceUpdate<Rule, kWidth, std::index_sequence<kIndex...>> {
  using Real = RealOf<typename Rule::Stored>;
  template <size_t kOperand>
  using Value = Rule::Operands::template At<kOperand>::Value;

  template <class T>
  static bool fits(const Rows& rows) {
    return rows.column_stride == 1 && rows.row_stride % kWidth == 0 &&
           is_aligned(rows.data, sizeof(Piece<T, kWidth>));
  }

  static bool fits(const Table& table, const Rows* gradient) {
    return table.width % kWidth == 0 && (fits<Value<kIndex>>(table.operands[kIndex]) && ...) &&
           (gradient == nullptr || fits<typename Rule::Stored>(*gradient));
  }

  // The operands are on their way while `gradients()` runs.
  template <class Gradients>
  static __device__ void run(const Rule::Options& options, const Table& table, int64_t row,
                             int64_t column, Real missed, const Gradients& gradients) {
    [&](Piece<Value<kIndex>, kWidth>... pieces) {
      const Piece<Real, kWidth> grads = gradients();
      const Rule rule(options, {});
#pragma unroll
      for (int i = 0; i < kWidth; ++i) rule(missed, grads.values[i], pieces.values[i]...);
      ((piece_at<Value<kIndex>, kWidth>(table.operands[kIndex], row, column) = pieces), ...);
    }(piece_at<Value<kIndex>, kWidth>(table.operands[kIndex], row, column)...);
  }
};

// Calls `launch.template operator()<kWidth>()` with the widest piece that fits.
template <class Rule, class Launch>
void with_piece_width(const Table& table, const Rows* gradient, const Launch& launch) {
  constexpr int kWide = 16 / sizeof(RealOf<typename Rule::Stored>);
  if (PieceUpdate<Rule, kWide>::fits(table, gradient)) {
    launch.template operator()<kWide>();
  } else {
    launch.template operator()<1>();
  }
  cuda::check(cudaGetLastError());
}

inline __device__ int64_t thread_index() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

inline __device__ int64_t thread_count() {
  return int64_t{gridDim.x} * kThreads;
}

// Blocks along x take kThreads entries each, and those along y share the columns. The log is read
// and written here, by one thread for each row, since many blocks may update a wide row.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    prepare_runs(const __grid_constant__ Table table, const __grid_constant__ Gradient gradient,
                 const __grid_constant__ Subtotals subtotals, Run<RealOf<T>>* runs) {
  const Entries& entries = gradient.entries;
  const auto entry = static_cast<int>(thread_index());
  if (entries.sorted.has_bad_lookup()) {
    if (entry == 0 && blockIdx.y == 0) report_bad_lookup(entries);
    return;
  }
  if (blockIdx.y == 0 && entry < entries.size()) {
    Run<RealOf<T>> run{};
    if (entries.begins_run(entry)) {
      run = {.length = entries.end_of_run(entry) - entry,
             .position = entries.position(entry),
             .row = entries.row(entry),
             .missed = table.log.touch<RealOf<T>>(entries.row(entry))};
    }
    runs[entry] = run;
  }
  constexpr int64_t kColumns = kFan * kWidth;
  for (int64_t first = blockIdx.y * kColumns; first < table.width; first += gridDim.y * kColumns) {
    write_subtotals<T, kWidth>(gradient, subtotals, static_cast<int>(blockIdx.x), first,
                               table.width);
  }
}

template <class Rule, int kWidth, class T = Rule::Stored>
__global__ void __launch_bounds__(kThreads)
    update_runs(const __grid_constant__ typename Rule::Options options,
                const __grid_constant__ Table table, const __grid_constant__ Gradient gradient,
                const __grid_constant__ Subtotals subtotals, const Run<RealOf<T>>* runs,
                float* step) {
  if (gradient.entries.sorted.has_bad_lookup()) return;
  const int64_t index = thread_index();
  if (index == 0) {
    table.log.advance();
    Increment({}, {})(*step);
  }
  const int64_t pieces = table.width / kWidth;
  if (index >= gradient.entries.size() * pieces) return;
  const auto entry = static_cast<int>(index / pieces);
  const int64_t column = (index - entry * pieces) * kWidth;
  const Run<RealOf<T>> run = runs[entry];
  if (run.length == 0) return;
  PieceUpdate<Rule, kWidth>::run(options, table, run.row, column, run.missed, [&] {
    RunSum<T, kWidth> sum(gradient, column);
    if (run.length == 1) {
      sum.add_lookup(run.position);
    } else {
      sum.add_run(subtotals, entry, entry + run.length);
    }
    return sum.total;
  });
}

template <class Rule, int kWidth>
__global__ void __launch_bounds__(kThreads)
    sweep(const __grid_constant__ typename Rule::Options options,
          const __grid_constant__ Table table, const __grid_constant__ Sorted after) {
  using Real = RealOf<typename Rule::Stored>;
  const DecayLog& log = table.log;
  if (log.sweep_follows ? after.has_bad_lookup() : log.is_settled()) return;
  const int64_t pieces = table.width / kWidth;
  for (int64_t index = thread_index(); index < table.rows * pieces; index += thread_count()) {
    const int64_t row = index / pieces;
    if (!log.awaits_sweep(row)) continue;
    PieceUpdate<Rule, kWidth>::run(options, table, row, (index - row * pieces) * kWidth,
                                   log.missed<Real>(row), [] { return Piece<Real, kWidth>{}; });
  }
}

static __global__ void __launch_bounds__(kThreads)
    zero_log(const __grid_constant__ DecayLog log, const __grid_constant__ Sorted after) {
  if (after.has_bad_lookup()) return;
  for (int64_t i = thread_index(); i <= log.rows; i += thread_count()) log.entries[i] = 0;
}

inline unsigned blocks_for(int64_t threads, int64_t most = INT_MAX) {
  return static_cast<unsigned>(std::clamp<int64_t>(ceil_div(threads, kThreads), 1, most));
}

template <class Rule>
void update_touched_rows(const Context& context, const typename Rule::Options& options,
                         const Table& table, const Gradient& gradient, float* step,
                         const Allocate& allocate) {
  using T = Rule::Stored;
  using Real = RealOf<T>;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const int64_t size = gradient.entries.size();
  const int64_t groups = size / kFan;
  const int64_t subtotal_bytes = (groups + groups / kFan) * table.width * int64_t{sizeof(Real)};
  auto* runs =
      static_cast<Run<Real>*>(allocate(size * int64_t{sizeof(Run<Real>)} + subtotal_bytes));
  const Rows of_groups{runs + size, table.width, 1};
  const Subtotals subtotals{of_groups, {of_groups.at<Real>(groups), table.width, 1}};

  with_piece_width<Rule>(table, &gradient.rows, [&]<int kWidth> {
    const int64_t pieces = table.width / kWidth;
    const dim3 grid(blocks_for(size), blocks_for(pieces * kFan, kMostColumnBlocks));
    prepare_runs<T, kWidth><<<grid, kThreads, 0, stream>>>(table, gradient, subtotals, runs);
    update_runs<Rule, kWidth><<<blocks_for(size * pieces), kThreads, 0, stream>>>(
        options, table, gradient, subtotals, runs, step);
  });
}

template <class Rule>
void sweep_rows(const Context& context, const typename Rule::Options& options, const Table& table,
                const Sorted& after) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  with_piece_width<Rule>(table, nullptr, [&]<int kWidth> {
    const unsigned blocks = blocks_for(table.rows * table.width / kWidth, kMostSweepBlocks);
    sweep<Rule, kWidth><<<blocks, kThreads, 0, stream>>>(options, table, after);
    zero_log<<<blocks_for(table.rows, kMostSweepBlocks), kThreads, 0, stream>>>(table.log, after);
  });
}

}  // namespace toc::sparse
