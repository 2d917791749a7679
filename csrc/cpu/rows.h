// The CPU launchers of row rules. One thread takes a whole row, and sums its lookups in order.
#pragma once

#include "launch/rows.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "cpu/threads.h"
#include "cpu/window.h"
#include "rules/increment.h"

namespace toc::sparse {

// The hardware cannot foresee which row comes next, but follows a long one once it has begun.
inline constexpr int kPrefetchEntries = 8;
inline constexpr int64_t kPrefetchBytes = 256;
inline constexpr int64_t kLineBytes = 64;

// Every function that only prefetches must be inlined: GCC drops a call that it finds has no
// effect.
template <class T>
TOC_INLINE void prefetch_row(const Rows& rows, int64_t row, int64_t width) {
  const auto* first = reinterpret_cast<const char*>(rows.at<T>(row));
  const int64_t last = std::min(width * int64_t{sizeof(T)}, kPrefetchBytes) - 1;
  for (int64_t byte = 0; byte < last; byte += kLineBytes) __builtin_prefetch(first + byte);
  __builtin_prefetch(first + last);
}

// Calls `function(begin, end)` on ranges of the items. Threads take them as they become free,
// since a range of duplicates is far less work than one of distinct rows.
template <class Function>
void share_out(const Context& context, int64_t items, int64_t width, const Function& function) {
  constexpr int64_t kLeastWidth = 32;  // A narrower row costs as much, in cache misses.
  const int64_t length = ceil_div(cpu::kShare, std::max(width, kLeastWidth));
  std::atomic<int64_t> next = 0;
  cpu::for_each_share(context, ceil_div(items, length), [&](int64_t /*share*/) {
    for (int64_t begin = next.fetch_add(length); begin < items; begin = next.fetch_add(length)) {
      function(begin, std::min(begin + length, items));
    }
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

template <class Rule>
void take_step(const Context& context, const typename Rule::Options& options,
               const TableStep& step) {
  using T = Rule::Stored;
  using Real = RealOf<T>;
  const Table& table = step.table;
  const Gradient& gradient = step.gradient;
  const Entries& entries = gradient.entries;
  const RowUpdate<Rule> update(options, table);

  share_out(context, entries.size(), table.width, [&](int64_t first, int64_t last) {
    alignas(kLineBytes) Real sums[cpu::kChunk];
    for (auto begin = static_cast<int>(first); begin < last; ++begin) {
      if (!entries.begins_run(begin)) continue;
      const int64_t row = entries.row(begin);
      const int end = entries.end_of_run(begin);
      update(row, 1, table.log.touch<Real>(row), [&](int64_t column, int count) {
        for (int entry = begin; entry < end; ++entry) {
          if (column == 0) update.prefetch(gradient, entry + kPrefetchEntries);
          // To zero the sums first would stall the loads that follow.
          read_lookup<T>(gradient, entry, column, count, [&](int i, Real value) {
            sums[i] = entry == begin ? value : sums[i] + value;
          });
        }
        return sums;
      });
    }
  });
  table.log.advance();
  Increment({}, {})(*step.counter);
}

template <class Rule>
void update_touched_rows(const Context& context, const typename Rule::Options& options,
                         std::span<const TableStep> steps, const Allocate& /*allocate*/) {
  for (const TableStep& step : steps) take_step<Rule>(context, options, step);
}

template <class Rule>
void sweep_rows(const Context& context, const typename Rule::Options& options, const Table& table,
                const Sorted& /*after*/) {
  using Real = RealOf<typename Rule::Stored>;
  const DecayLog& log = table.log;
  if (!log.sweep_follows && log.is_settled()) return;
  const RowUpdate<Rule> update(options, table);
  const Real zeros[cpu::kChunk] = {};
  share_out(context, table.rows, table.width, [&](int64_t begin, int64_t end) {
    // Neighbours that have missed the same decay go together, so narrow rows still fill vectors.
    for (int64_t row = begin, next = begin; row < end; row = next) {
      for (++next; next < end && log.entries[next] == log.entries[row];) ++next;
      if (!log.awaits_sweep(row)) continue;
      update(row, next - row, log.missed<Real>(row), [&](int64_t, int) { return zeros; });
    }
    std::fill(log.entries + begin, log.entries + end, 0);
  });
  log.now() = 0;
}

}  // namespace toc::sparse
