// Carries a bad lookup from a kernel to the host without a synchronisation.
#pragma once

#include "launch/sparse_lookups.h"

namespace toc::sparse {

// It lies in pinned host memory, which the device touches only after a bad lookup.
struct Report {
  BadLookup lookup;
  int filled;
};

// One thread calls this for each table. The sort has left a bad lookup last.
inline __device__ void report_bad_lookup(const Entries& entries) {
  const Sorted& sorted = entries.sorted;
  const int position = sorted.positions[sorted.size - 1] - entries.lookups.first_position;
  volatile int& filled = sorted.report->filled;
  if (position < 0 || position >= entries.size() || filled != 0) return;
  sorted.report->lookup = entries.lookups.as_bad(position);
  __threadfence_system();
  filled = 1;
}

}  // namespace toc::sparse
