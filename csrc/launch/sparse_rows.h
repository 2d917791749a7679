// The launchers of sparse rules, which each back end defines.
#pragma once

#include "launch/sparse_lookups.h"
#include "rules/decay_log.h"

namespace toc::sparse {

// A tensor as a matrix of reals.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  template <class T>
  [[nodiscard]] TOC_INLINE T* at(int64_t row, int64_t column = 0) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
};

struct Table {
  static constexpr size_t kMostOperands = 4;

  Matrix operands[kMostOperands];  // The rule's, in order.
  int64_t rows;
  int64_t width;
  DecayLog log;
};

struct Gradient {
  Matrix rows;  // One for each lookup.
  Entries entries;
};

struct TableStep {
  Table table;
  Gradient gradient;
  float* counter;
};

// Applies the rule to each row that was looked up, with the sum of its gradients, each divided by
// its count. Then it advances each table's log and counter.
template <class Rule>
void update_touched_rows(const Context& context, const typename Rule::Options& options,
                         std::span<const TableStep> steps, const Allocate& allocate);

// Applies the rule, with a zero gradient, to each row that awaits it, and zeroes the log. `after`
// is the sort of the step that this completes, if any.
template <class Rule>
void sweep_rows(const Context& context, const typename Rule::Options& options, const Table& table,
                const Sorted& after = {});

}  // namespace toc::sparse
