// How the threads of the row kernel share a tensor's rows.
//
// A block takes a strip of rows. Each row has `lanes` threads, which hold its items in registers
// from the first pass to the last. Where rows interleave in memory, neighbouring threads take
// neighbouring rows, `columns` of them, so that accesses coalesce along any dimension.
//
// Rows that outgrow a block are shared by a team of blocks. Rows that outgrow the team are read
// again on each pass, a batch at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdlib>
#include <map>

#include "cuda/table.cuh"
#include "launch/rows.h"

namespace toc::cuda {

inline int tune(const char* name, int fallback) {
  const char* value = getenv(name);
  return value ? atoi(value) : fallback;
}

inline constexpr int kRowPack = 4;  // Elements in a wide access.
inline constexpr int kMostColumns = 32;
inline constexpr int kMostRowThreads = 512;

// Items that a thread holds. Few suit short rows, and leave registers for more threads. Many keep
// enough loads in flight to reach the memory's rate.
inline constexpr int kFewSlots = 4;
template <class T>
inline constexpr int kManySlots = std::is_same_v<T, float> ? 16 : 8;

// Tensors with equal shapes of launch can share one.
struct RowLaunch {
  int slots;
  int threads;
  int team;

  auto operator<=>(const RowLaunch&) const = default;
};

struct PlannedRows {
  using Operands = Rows::Operands;

  struct PerTensor {
    Rows::PerTensor row;
    uint8_t log_lanes;
    uint8_t log_columns;
    uint8_t log_strip;  // Rows in a strip.
    bool wide;
    int32_t batches;
  };

  static int64_t tiles(const Task<PlannedRows>& task, const Dim<Rows::kCount>* /*dims*/) {
    return ceil_div(task.numel, int64_t{1} << task.per_tensor.log_strip);
  }
};

struct RowPlan {
  RowLaunch launch;
  PlannedRows::PerTensor per_tensor;
};

// Whether every row of every operand is a run of whole, aligned packs.
template <class T>
bool has_wide_rows(const Task<Rows>& task, const Dim<Rows::kCount>* dims) {
  const auto whole = [](int64_t elements) { return elements % kRowPack == 0; };
  bool wide = whole(task.per_tensor.size) && (task.rank > 0 || task.numel == 1);
  for (int role = 0; wide && role < Rows::kCount; ++role) {
    const size_t bytes = role <= Rows::kGrad ? sizeof(T) : sizeof(RealOf<T>);
    wide = task.per_tensor.strides[role] == 1 && is_aligned(task.data[role], kRowPack * bytes) &&
           std::all_of(dims, dims + task.rank, [&](auto& dim) { return whole(dim.strides[role]); });
  }
  return wide;
}

inline int power_of_two(int64_t wanted, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(wanted, most))));
}

inline uint8_t log2_of(int power) {
  return static_cast<uint8_t>(std::countr_zero(static_cast<unsigned>(power)));
}

// How many blocks with many slots the device can run at once.
using ResidentBlocks = int (*)(int threads);

template <class T>
RowPlan plan_rows(const Task<Rows>& task, const Dim<Rows::kCount>* dims,
                  ResidentBlocks resident_blocks) {
  const int64_t length = task.per_tensor.size;
  const bool wide = has_wide_rows<T>(task, dims);
  const int columns = power_of_two(interleaved_rows(task, dims), length > 256 ? tune("T_COLUMNS", 32) : 32);
  // So that each access of a row's lanes fills a 32-byte sector.
  const int least_lanes = wide ? tune("T_WIDE_LANES", 2) : std::max(tune("T_LANES", 8) / columns, 1);
  const auto lanes_for = [&](int slots, int threads) {
    const int64_t lanes = std::max(ceil_div(length, slots),
                                   std::min<int64_t>(least_lanes, ceil_div(length, kFewSlots)));
    return power_of_two(lanes, threads / columns);
  };

  // A small tensor's time is latency, and the kernel with few slots takes the most in one launch.
  constexpr int64_t kSmallTensor = 8 * kThreads * kFewSlots;
  const bool few = length * task.numel <= kSmallTensor || length <= least_lanes * kFewSlots;
  RowLaunch launch{.slots = few ? kFewSlots : kManySlots<T>, .threads = kThreads, .team = 1};
  if (!few && length * columns > kThreads * launch.slots) launch.threads = kMostRowThreads;
  if (!few && length * columns > kMostRowThreads * launch.slots) launch.threads = tune("T_TEAM_THREADS", 512);
  const int lanes = lanes_for(launch.slots, launch.threads);
  const int64_t chunks = ceil_div(length, lanes * launch.slots);
  if (!few && chunks > 1) {
    // Several teams take turns at the memory, where one would leave it idle while it waits.
    const int64_t teams = std::min<int64_t>(ceil_div(task.numel, columns), tune("T_TEAMS", 4));
    launch.team =
        static_cast<int>(std::clamp<int64_t>(resident_blocks(launch.threads) / teams, 1, chunks));
  }
  return {launch,
          {.row = task.per_tensor,
           .log_lanes = log2_of(lanes),
           .log_columns = log2_of(columns),
           .log_strip = log2_of(launch.threads / lanes),
           .wide = wide,
           .batches = static_cast<int32_t>(ceil_div(chunks, launch.team))}};
}

template <class T>
std::map<RowLaunch, Batch<PlannedRows>> plan_launches(const Batch<Rows>& batch,
                                                      ResidentBlocks resident_blocks) {
  std::map<RowLaunch, Batch<PlannedRows>> launches;
  for (const Task<Rows>& task : batch.tasks) {
    const auto* dims = batch.dims.data() + task.first_dim;
    const RowPlan plan = plan_rows<T>(task, dims, resident_blocks);
    Batch<PlannedRows>& planned = launches[plan.launch];
    planned.tasks.push_back({.data = {},
                             .per_tensor = plan.per_tensor,
                             .numel = task.numel,
                             .first_dim = static_cast<int32_t>(planned.dims.size()),
                             .rank = task.rank});
    std::ranges::copy(task.data, planned.tasks.back().data);
    planned.dims.insert(planned.dims.end(), dims, dims + task.rank);
  }
  return launches;
}

}  // namespace toc::cuda
