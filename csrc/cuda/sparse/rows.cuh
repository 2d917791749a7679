// The CUDA launchers of sparse rules. A thread takes one piece of one row, so rows of any width
// fill the warps.
#pragma once

#include "launch/sparse_rows.h"

#include <algorithm>
#include <utility>

#include "cuda/sparse/jobs.cuh"
#include "cuda/sparse/report.cuh"
#include "cuda/sparse/run_sum.cuh"
#include "rules/increment.h"

namespace toc::sparse {

// A sweep loops over a small grid, so that finding nothing to do is quick.
inline constexpr int64_t kMostSweepBlocks = 16384;

// What the update needs to know about an entry, in one load.
template <class Real>
struct alignas(16) Run {
  int length;  // Zero unless a run begins at this entry.
  int position;
  uint32_t row;
  Real missed;
};

// The rule's operands, which a thread loads, updates and stores one piece at a time.
template <class Rule, class = std::make_index_sequence<Rule::Operands::kCount>>
struct Operands;

template <class Rule, size_t... kIndex>
struct Operands<Rule, std::index_sequence<kIndex...>> {
  using Real = RealOf<typename Rule::Stored>;
  template <size_t kOperand>
  using Value = Rule::Operands::template At<kOperand>::Value;

  static bool fit_vectors(const Table& table) {
    return (Piece<Real, true>::template fits<Value<kIndex>>(table.operands[kIndex], table.width) &&
            ...);
  }

  // The operands are on their way while `gradients()` runs.
  template <bool kVector, class Gradients>
  static __device__ void update(const Rule::Options& options, const Table& table, int64_t row,
                                const Piece<Real, kVector>& piece, Real missed,
                                const Gradients& gradients) {
    [&](auto... values) {
      const auto grads = gradients();
      const Rule rule(options, {});
#pragma unroll
      for (int i = 0; i < Piece<Real, kVector>::kWidth; ++i) rule(missed, grads[i], values[i]...);
      (piece.store(table.operands[kIndex], row, values), ...);
    }(piece.template load<Value<kIndex>>(table.operands[kIndex], row)...);
  }
};

// A table's step with its scratch.
template <class Real>
struct StepJob {
  TableStep step;
  Run<Real>* runs;
  Subtotals subtotals;

  static int64_t scratch_bytes(const TableStep& step) {
    const int64_t size = step.gradient.entries.size();
    const int64_t reals = (size / kFan + size / kFan / kFan) * step.table.width;
    return (size + ceil_div(reals * sizeof(Real), sizeof(Run<Real>))) * sizeof(Run<Real>);
  }

  static StepJob in(char* scratch, const TableStep& step) {
    const int size = step.gradient.entries.size();
    auto* runs = reinterpret_cast<Run<Real>*>(scratch);
    const Matrix of_groups{runs + size, step.table.width, 1};
    return {step, runs, {of_groups, {of_groups.at<Real>(size / kFan), step.table.width, 1}}};
  }
};

// A thread block takes kThreads entries and kFan pieces of their rows. The log is read and written
// here, by one thread for each row, since many blocks may update a wide row.
template <class T, bool kVector>
struct PrepareRuns {
  using Real = RealOf<T>;
  using Options = Nothing;
  using Job = StepJob<Real>;

  static TOC_INLINE int64_t slices(const Table& table) {
    return at_least<int64_t>(ceil_div(Piece<Real, kVector>::per_row(table.width), kFan), 1);
  }

  static int64_t blocks(const TableStep& step) {
    return ceil_div(step.gradient.entries.size(), kThreads) * slices(step.table);
  }

  static __device__ void run(const Options& /*options*/, const Job& job, int64_t thread_block) {
    const auto& [table, gradient, counter] = job.step;
    const Entries& entries = gradient.entries;
    const auto block = static_cast<int>(thread_block / slices(table));
    const int64_t slice = thread_block - block * slices(table);
    const int entry = block * kThreads + static_cast<int>(threadIdx.x);
    const bool refused = entries.sorted.has_bad_lookup();

    if (slice == 0 && entry < entries.size()) {
      if (refused && entry == 0) report_bad_lookup(entries);
      Run<Real> run{};
      if (!refused && entries.begins_run(entry)) {
        run = {.length = entries.end_of_run(entry) - entry,
               .position = entries.position(entry),
               .row = entries.row(entry),
               .missed = table.log.template touch<Real>(entries.row(entry))};
      }
      job.runs[entry] = run;
    }
    if (refused) return;
    write_subtotals<T, kVector>(gradient, job.subtotals, block, slice * kFan, table.width);
  }
};

template <class Rule, bool kVector>
struct UpdateRuns {
  using T = Rule::Stored;
  using Options = Rule::Options;
  using Job = StepJob<RealOf<T>>;
  using OwnPiece = Piece<RealOf<T>, kVector>;

  // A step without lookups still counts.
  static int64_t blocks(const TableStep& step) {
    const int64_t threads = step.gradient.entries.size() * OwnPiece::per_row(step.table.width);
    return std::max<int64_t>(ceil_div(threads, kThreads), 1);
  }

  static __device__ void run(const Options& options, const Job& job, int64_t block) {
    const Table& table = job.step.table;
    const Gradient& gradient = job.step.gradient;
    const int64_t index = block * kThreads + threadIdx.x;
    if (index == 0 && !gradient.entries.sorted.has_bad_lookup()) {
      table.log.advance();
      Increment({}, {})(*job.step.counter);
    }
    const int64_t pieces = OwnPiece::per_row(table.width);
    if (index >= gradient.entries.size() * pieces) return;
    const auto entry = static_cast<int>(index / pieces);
    const OwnPiece piece(index - entry * pieces, table.width);
    const Run<RealOf<T>> run = job.runs[entry];
    if (run.length == 0) return;
    // Duplicates come first, so that their registers and the operands' are not needed at once.
    RunSum<T, kVector> sum(gradient, piece);
    if (run.length > 1) sum.add_run(job.subtotals, entry + 1, entry + run.length);
    Operands<Rule>::update(options, table, run.row, piece, run.missed, [&] {
      sum.add_lookup(run.position);
      return sum.total;
    });
  }
};

// The steps that share a kind of piece, and so their two launches.
template <class Rule, bool kVector>
class Steps {
 public:
  void add(const TableStep& step, char* scratch) {
    const auto job = Prepare::Job::in(scratch, step);
    prepare_.add(job, Prepare::blocks(step));
    update_.add(job, Update::blocks(step));
  }

  void launch(const Context& context, const Rule::Options& options) const {
    prepare_.launch(context, {});
    update_.launch(context, options);
  }

 private:
  using Prepare = PrepareRuns<typename Rule::Stored, kVector>;
  using Update = UpdateRuns<Rule, kVector>;

  Jobs<Prepare> prepare_;
  Jobs<Update> update_;
};

inline __device__ int64_t thread_index() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

inline __device__ int64_t thread_count() {
  return int64_t{gridDim.x} * kThreads;
}

template <class Rule, bool kVector>
__global__ void __launch_bounds__(kThreads)
    sweep(const __grid_constant__ typename Rule::Options options,
          const __grid_constant__ Table table, const __grid_constant__ Sorted after) {
  using Real = RealOf<typename Rule::Stored>;
  using OwnPiece = Piece<Real, kVector>;
  const DecayLog& log = table.log;
  if (log.sweep_follows ? after.has_bad_lookup() : log.is_settled()) return;
  const int64_t pieces = OwnPiece::per_row(table.width);
  for (int64_t index = thread_index(); index < table.rows * pieces; index += thread_count()) {
    const int64_t row = index / pieces;
    if (!log.awaits_sweep(row)) continue;
    const OwnPiece piece(index - row * pieces, table.width);
    Operands<Rule>::update(options, table, row, piece, log.missed<Real>(row),
                           [] { return typename OwnPiece::template Values<Real>{}; });
  }
}

static __global__ void __launch_bounds__(kThreads)
    zero_log(const __grid_constant__ DecayLog log, const __grid_constant__ Sorted after) {
  if (after.has_bad_lookup()) return;
  for (int64_t i = thread_index(); i < log.size(); i += thread_count()) log.entries[i] = 0;
}

template <class Rule>
void update_touched_rows(const Context& context, const typename Rule::Options& options,
                         std::span<const TableStep> steps, const Allocate& allocate) {
  using T = Rule::Stored;
  using Job = StepJob<RealOf<T>>;
  int64_t bytes = 0;
  for (const TableStep& step : steps) bytes += Job::scratch_bytes(step);
  auto* scratch = static_cast<char*>(allocate(bytes));

  Steps<Rule, true> by_vectors;
  Steps<Rule, false> by_scalars;
  for (const TableStep& step : steps) {
    if (Operands<Rule>::fit_vectors(step.table) &&
        Piece<RealOf<T>, true>::template fits<T>(step.gradient.rows, step.table.width)) {
      by_vectors.add(step, scratch);
    } else {
      by_scalars.add(step, scratch);
    }
    scratch += Job::scratch_bytes(step);
  }
  by_vectors.launch(context, options);
  by_scalars.launch(context, options);
}

template <class Rule>
void sweep_rows(const Context& context, const typename Rule::Options& options, const Table& table,
                const Sorted& after) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const auto blocks = [](int64_t threads) {
    return std::clamp<int64_t>(ceil_div(threads, kThreads), 1, kMostSweepBlocks);
  };
  const int64_t pieces =
      table.rows * Piece<RealOf<typename Rule::Stored>, true>::per_row(table.width);
  const auto kernel = Operands<Rule>::fit_vectors(table) ? sweep<Rule, true> : sweep<Rule, false>;
  kernel<<<blocks(pieces), kThreads, 0, stream>>>(options, table, after);
  zero_log<<<blocks(table.rows), kThreads, 0, stream>>>(table.log, after);
  cuda::check(cudaGetLastError());
}

}  // namespace toc::sparse
