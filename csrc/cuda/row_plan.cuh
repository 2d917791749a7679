// How the threads of the row kernel share a tensor's rows.
//
// A block takes a strip of rows. Each row has `lanes` threads, which hold its items in shared
// memory from the first pass to the last. Where rows interleave in memory, neighbouring threads
// take neighbouring rows, `columns` of them, so that accesses coalesce along any dimension.
//
// Rows that outgrow a block are shared by a team of blocks. Rows that outgrow the team are read
// again on each pass, a batch at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <map>

#include "cuda/reduce.cuh"
#include "launch/rows.h"

namespace toc::cuda {

inline constexpr int kRowPack = 4;  // Elements in a wide access.
inline constexpr int kMostColumns = kWarp;

// Shared memory for a block's items. The larger size holds a row of 8,192, and is used where a
// multiprocessor has room for three such blocks.
inline constexpr int kSmallItemBytes = 32 << 10;
inline constexpr int kLargeItemBytes = 64 << 10;

// The figures below are times on an H100, as multiples of the memory floor.

// Rows that cannot be read in packs go to the short kernel up to here. At 30: 1.4 against 1.7.
inline constexpr int kMostShortLength = 32;
inline constexpr int kShortStrips = 8;  // For each block. At length 2: 1.65, against 1.79 with 2.
// A team that reads single elements needs some L1 cache. At 12,001: 1.56, against 1.66 with 64 KB.
// Interleaved rows do better with all of it. At 8,192: 1.84, against 1.97.
inline constexpr int kNarrowItemBytes = 56 << 10;
// A larger team waits too long for its slowest member. With 128: 2.2, against 2.0 read twice.
inline constexpr int kMostResidentTeam = 64;
inline constexpr int kTeams = 16;  // They take turns at the memory. With 4: a third slower.
// A smaller tensor cannot fill the device, and is quickest with as many threads as it can use.
inline constexpr int64_t kLargeTensor = 1 << 19;

// Tensors with equal shapes of launch can share one.
struct RowLaunch {
  int item_bytes;  // Zero for the kernel of short rows.
  int team;

  auto operator<=>(const RowLaunch&) const = default;
};

// What the device can do for the row kernel.
struct RowCapacity {
  int item_bytes;
  int resident_blocks;  // With that much memory each.
};

struct PlannedRows {
  using Operands = Rows::Operands;

  struct PerTensor {
    Rows::PerTensor row;
    uint8_t log_lanes;
    uint8_t log_columns;
    uint8_t packs;   // That each thread holds.
    uint8_t strips;  // That each block takes in turn.
    bool wide;       // Whether a pack is a run in memory.
    int32_t batches;
  };

  static int64_t tiles(const Task<PlannedRows>& task, const Dim<Rows::kCount>* /*dims*/) {
    return ceil_div(task.numel, (kThreads >> task.per_tensor.log_lanes) * task.per_tensor.strips);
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

// Many packs for each thread repay its set-up, but a row's lanes should fill a sector together.
inline int64_t wanted_lanes(int64_t row_packs, int packs_each, int columns) {
  const int for_sectors = row_packs < 4 ? 1 : row_packs <= 8 ? 2 : 4;
  return std::max<int64_t>(ceil_div(row_packs, packs_each), for_sectors / columns);
}

// `capacity()` is slow, and is asked only about long rows.
template <class T, class Capacity>
RowPlan plan_rows(const Task<Rows>& task, const Dim<Rows::kCount>* dims, const Capacity& capacity) {
  constexpr int kBytesPerPack = kThreads * kRowPack * 2 * sizeof(RealOf<T>);
  const int64_t length = task.per_tensor.size;
  const int64_t row_packs = ceil_div(length, kRowPack);
  const bool is_large = length * task.numel >= kLargeTensor;
  const bool wide = has_wide_rows<T>(task, dims);
  const int columns = power_of_two(interleaved_rows(task, dims), kMostColumns);
  const bool is_short = length <= (wide ? kRowPack : kMostShortLength) &&
                        power_of_two(row_packs, kWarp) * columns <= kWarp;
  const auto lanes_with = [&](int item_bytes) {
    const int packs_each = is_large && !is_short ? item_bytes / kBytesPerPack : 1;
    return power_of_two(wanted_lanes(row_packs, packs_each, columns), kThreads / columns);
  };
  // A row outgrows the device's memory for items only once it spans the block, as teams require.
  int lanes = lanes_with(kLargeItemBytes);
  if (ceil_div(row_packs, lanes) * kBytesPerPack > kSmallItemBytes) {
    lanes = lanes_with(capacity().item_bytes);
  }
  const int64_t lane_packs = ceil_div(row_packs, lanes);

  RowLaunch launch{.item_bytes = is_short ? 0 : kSmallItemBytes, .team = 1};
  int64_t chunks = 1;
  if (lane_packs * kBytesPerPack > kSmallItemBytes) {
    auto [item_bytes, resident_blocks] = capacity();
    if (!wide && columns == 1 && lane_packs * kBytesPerPack > item_bytes) {
      item_bytes = std::min(item_bytes, kNarrowItemBytes);
    }
    chunks = ceil_div(lane_packs, item_bytes / kBytesPerPack);
    if (chunks == 1) item_bytes = static_cast<int>(lane_packs * kBytesPerPack);
    const int64_t teams = std::min<int64_t>(ceil_div(task.numel, columns), kTeams);
    const int64_t most = std::max<int64_t>(resident_blocks / teams, 1);
    const bool stays = chunks <= std::min(kMostResidentTeam, resident_blocks);
    launch = {item_bytes, static_cast<int>(stays ? chunks : std::min(chunks, most))};
  }
  const int64_t batches = ceil_div(chunks, launch.team);
  return {launch,
          {.row = task.per_tensor,
           .log_lanes = log2_of(lanes),
           .log_columns = log2_of(columns),
           .packs = static_cast<uint8_t>(ceil_div(lane_packs, batches * launch.team)),
           .strips = static_cast<uint8_t>(is_short && is_large ? kShortStrips : 1),
           .wide = wide,
           .batches = static_cast<int32_t>(batches)}};
}

template <class T, class Capacity>
std::map<RowLaunch, Batch<PlannedRows>> plan_launches(const Batch<Rows>& batch,
                                                      const Capacity& capacity) {
  std::map<RowLaunch, Batch<PlannedRows>> launches;
  for (const Task<Rows>& task : batch.tasks) {
    const auto* dims = batch.dims.data() + task.first_dim;
    const RowPlan plan = plan_rows<T>(task, dims, capacity);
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
