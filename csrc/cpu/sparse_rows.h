// The CPU launchers of sparse rules. One thread takes a whole row. Others help to sum a popular
// one.
#pragma once

#include "launch/sparse_rows.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <utility>

#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "cpu/window.h"
#include "rules/increment.h"

namespace toc::sparse {

// The hardware cannot foresee which row comes next, but follows a long one once it has begun.
inline constexpr int kPrefetchEntries = 8;
inline constexpr int64_t kPrefetchBytes = 256;

// Fewer lookups would not repay the memory of their sum.
inline constexpr int kLeastSummedAhead = 16;

template <class T>
TOC_INLINE void prefetch_row(const Matrix& rows, int64_t row, int64_t width) {
  const auto* first = reinterpret_cast<const char*>(rows.at<T>(row));
  const int64_t last = std::min(width * int64_t{sizeof(T)}, kPrefetchBytes) - 1;
  cpu::prefetch_values(first, last);
  __builtin_prefetch(first + last);
}

// The entries or rows that are worth another thread.
inline int64_t share_length(const Table& table) {
  constexpr int64_t kLeastWidth = 32;  // A narrower row costs as much, in cache misses.
  return ceil_div(cpu::kShare, std::max(table.width, kLeastWidth));
}

// Calls `function(share)` for each. Threads take shares as they become free, since duplicates are
// far less work than distinct rows.
template <class Function>
void share_out(const Context& context, int64_t shares, const Function& function) {
  std::atomic<int64_t> next = 0;
  cpu::for_each_share(context, shares, [&](int64_t /*share*/) {
    for (int64_t share = next++; share < shares; share = next++) function(share);
  });
}

// Presents rows as a task of the dense launcher, whose windows cope with any layout.
template <class Rule, class = std::make_index_sequence<Rule::Operands::kCount>>
class RowUpdate;

template <class Rule, size_t... kIndex>
class RowUpdate<Rule, std::index_sequence<kIndex...>> {
 public:
  using Real = RealOf<typename Rule::Stored>;

  RowUpdate(const Rule::Options& options, const Table& table)
      : options_(options),
        table_(table),
        rule_(options, {}),
        walk_{{table.width, {table.operands[kIndex].column_stride...}},
              {table.rows, {table.operands[kIndex].row_stride...}}} {}

  TOC_INLINE void prefetch(const Gradient& gradient, int entry) const {
    const Entries& entries = gradient.entries;
    if (entry >= entries.size() || entries.is_padding(entry)) return;
    prefetch_row<typename Rule::Stored>(gradient.rows, entries.position(entry), table_.width);
    if (!entries.begins_run(entry)) return;
    const int64_t row = entries.row(entry);
    (prefetch_row<Value<kIndex>>(table_.operands[kIndex], row, table_.width), ...);
    if (table_.log.entries != nullptr) __builtin_prefetch(table_.log.entries + row);
  }

  // Updates `rows` rows from `row` on. `gradients(first, count)` returns those of `count` elements.
  template <class Gradients>
  void operator()(int64_t row, int64_t rows, Real missed, const Gradients& gradients) const {
    const Task<Rule> task{.data = {table_.operands[kIndex].template at<Value<kIndex>>(row)...},
                          .per_tensor = {},
                          .numel = rows * table_.width,
                          .first_dim = 0,
                          .rank = rows > 1 ? 2 : 1};
    int64_t first = 0;
    cpu::for_each_chunk(options_, task, walk_, 0, task.numel, [&](int count, auto*... arrays) {
      const Real* grads = gradients(first, count);
      const Rule rule = rule_;  // No store can alias a local, so it stays in registers.
#pragma omp simd
      for (int i = 0; i < count; ++i) rule(missed, grads[i], arrays[i]...);
      first += count;
    });
  }

 private:
  template <size_t kOperand>
  using Value = Rule::Operands::template At<kOperand>::Value;

  const Rule::Options& options_;
  const Table& table_;
  Rule rule_;
  Batch<Rule>::Walk walk_[2];
};

// Calls `take(i, value)` on `count` elements of one lookup's gradient, from `column` on.
template <class T, class Take>
void read_lookup(const Gradient& gradient, int entry, int64_t column, int count, const Take& take) {
  const int position = gradient.entries.position(entry);
  const T* values = gradient.rows.at<T>(position, column);
  const int64_t stride = gradient.rows.column_stride;
  const auto divisor = static_cast<RealOf<T>>(gradient.entries.lookups.count(position));
  if (stride == 1 && divisor == 1) {
#pragma omp simd
    for (int i = 0; i < count; ++i) take(i, widen(read(values + i)));
  } else {
    for (int i = 0; i < count; ++i) take(i, widen(read(values + i * stride)) / divisor);
  }
}

// Some consecutive entries of a table. The shares of a table follow each other.
template <class Real>
struct Share {
  const TableStep* step;
  int first;
  int last;
  Real* sums = nullptr;  // Of its lookups, if all of them continue a run from an earlier share.
};

template <class T>
void sum_ahead(const Share<RealOf<T>>& share) {
  const Gradient& gradient = share.step->gradient;
  const int64_t width = share.step->table.width;
  std::fill_n(share.sums, width, 0);
  for (int entry = share.first; entry < share.last; ++entry) {
    const int ahead = std::min(entry + kPrefetchEntries, share.last - 1);
    prefetch_row<T>(gradient.rows, gradient.entries.position(ahead), width);
    read_lookup<T>(gradient, entry, 0, static_cast<int>(width),
                   [sums = share.sums](int i, RealOf<T> value) { sums[i] += value; });
  }
}

// Updates the rows whose runs begin within the share.
template <class Rule, class Real>
void update_runs(const typename Rule::Options& options, const Share<Real>& share) {
  using T = Rule::Stored;
  const TableStep& step = *share.step;
  const Gradient& gradient = step.gradient;
  const Entries& entries = gradient.entries;
  const RowUpdate<Rule> update(options, step.table);
  alignas(cpu::kLineBytes) Real sums[cpu::kChunk];

  for (int begin = share.first; begin < share.last; ++begin) {
    if (!entries.begins_run(begin)) continue;
    const int64_t row = entries.row(begin);
    const int end = entries.end_of_run(begin);
    update(row, 1, step.table.log.touch<Real>(row), [&](int64_t column, int count) {
      const Share<Real>* own = &share;
      for (int entry = begin; entry < end; ++entry) {
        if (entry == own->last) ++own;
        if (own->sums != nullptr) {
          std::transform(sums, sums + count, own->sums + column, sums, std::plus());
          entry = own->last - 1;
          continue;
        }
        if (column == 0) update.prefetch(gradient, entry + kPrefetchEntries);
        // To zero the sums first would stall the loads that follow.
        read_lookup<T>(gradient, entry, column, count, [&](int i, Real value) {
          sums[i] = entry == begin ? value : sums[i] + value;
        });
      }
      return sums;
    });
  }
}

template <class Rule>
void update_touched_rows(const Context& context, const typename Rule::Options& options,
                         std::span<const TableStep> steps, const Allocate& allocate) {
  using Real = RealOf<typename Rule::Stored>;
  Vector<Share<Real>> shares;
  Vector<size_t> inner;
  int64_t inner_width = 0;
  for (const TableStep& step : steps) {
    const Entries& entries = step.gradient.entries;
    const auto length = static_cast<int>(share_length(step.table));
    for (int first = 0; first < entries.size(); first += length) {
      const int last = std::min(first + length, entries.size());
      if (first > 0 && length >= kLeastSummedAhead && !entries.is_padding(first) &&
          entries.key(first - 1) == entries.key(last - 1)) {
        inner.push_back(shares.size());
        inner_width += step.table.width;
      }
      shares.push_back({&step, first, last});
    }
  }
  if (inner_width > 0) {
    Real* sums = array_of<Real>(allocate, inner_width);
    for (const size_t i : inner) {
      shares[i].sums = std::exchange(sums, sums + shares[i].step->table.width);
    }
    share_out(context, std::ssize(inner),
              [&](int64_t i) { sum_ahead<typename Rule::Stored>(shares[inner[i]]); });
  }
  share_out(context, std::ssize(shares), [&](int64_t i) { update_runs<Rule>(options, shares[i]); });
  for (const TableStep& step : steps) {
    step.table.log.advance();
    Increment({}, {})(*step.counter);
  }
}

template <class Rule>
void sweep_rows(const Context& context, const typename Rule::Options& options, const Table& table,
                const Sorted& /*after*/) {
  using Real = RealOf<typename Rule::Stored>;
  const DecayLog& log = table.log;
  if (!log.sweep_follows && log.is_settled()) return;
  const RowUpdate<Rule> update(options, table);
  const Real zeros[cpu::kChunk] = {};
  const int64_t length = share_length(table);
  share_out(context, ceil_div(table.rows, length), [&](int64_t share) {
    const int64_t begin = share * length;
    const int64_t end = std::min(begin + length, table.rows);
    // Neighbours that have missed the same decay go together, so narrow rows still fill vectors.
    for (int64_t row = begin, next = begin; row < end; row = next) {
      for (++next; next < end && log.entries[next] == log.entries[row];) ++next;
      if (!log.awaits_sweep(row)) continue;
      update(row, next - row, log.missed<Real>(row), [&](int64_t, int) { return zeros; });
    }
    std::fill(log.entries + begin, log.entries + end, 0);
  });
  std::fill(log.entries + log.rows, log.entries + log.size(), 0);
}

}  // namespace toc::sparse
