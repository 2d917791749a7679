// A stable sort in a few launches, for sizes at which cub::DeviceRadixSort's ten cost more than its
// work: on an H100 that takes over 40 µs for 16,384 keys as for 65,536. CUB sorts tiles, and each
// further pass merges kWays sorted spans into one.
#pragma once

#include <cub/block/block_merge_sort.cuh>

#include "cuda/table.cuh"

namespace toc::sparse {

using cuda::kThreads;

inline constexpr int kKeysPerThread = 4;
inline constexpr int kTile = kThreads * kKeysPerThread;
inline constexpr int kWays = 8;
inline constexpr int kMostForShortSort = 1 << 18;

// In place. A key's position is where it lay before.
static __global__ void __launch_bounds__(kThreads)
    sort_tiles(uint32_t* keys, int* positions, int size) {
  using Sort = cub::BlockMergeSort<uint64_t, kThreads, kKeysPerThread>;
  __shared__ Sort::TempStorage shared;
  const int first = static_cast<int>(blockIdx.x * kTile + threadIdx.x * kKeysPerThread);
  uint64_t pairs[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    pairs[i] = first + i < size ? uint64_t{keys[first + i]} << 32 | (first + i) : UINT64_MAX;
  }
  Sort(shared).Sort(pairs, [](uint64_t a, uint64_t b) { return a < b; });
#pragma unroll
  for (int i = 0; i < kKeysPerThread && first + i < size; ++i) {
    keys[first + i] = static_cast<uint32_t>(pairs[i] >> 32);
    positions[first + i] = static_cast<int>(pairs[i] & UINT32_MAX);
  }
}

// Each key counts the keys that go before it, by a binary search of all kWays spans at once. `span`
// is a power of two, and no key is UINT32_MAX. Without the second launch bound, ptxas saves
// registers by waiting for each load in turn.
static __global__ void __launch_bounds__(kThreads, 4)
    merge_spans(const uint32_t* keys, const int* positions, int size, int span,
                uint32_t* merged_keys, int* merged_positions) {
  const int entry = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (entry >= size) return;
  const uint32_t key = keys[entry];
  const int position = positions[entry];
  const int own = entry / span % kWays;
  const int first = (entry / span - own) * span;

  int last[kWays];  // In each span, the last entry that is known to go before the key.
  uint32_t bounds[kWays];
#pragma unroll
  for (int way = 0; way < kWays; ++way) {
    last[way] = first + way * span - 1;
    bounds[way] = way < own ? key + 1 : key;  // Equal keys keep their order.
  }
  // The steps are span / 2, span / 4, ..., 1, and 1 again for a span that goes before it whole.
  for (int twice = span; twice > 0; twice /= 2) {
    int probes[kWays];
    uint32_t found[kWays];
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      probes[way] = min(last[way] + (twice + 1) / 2, size - 1);
      found[way] = keys[probes[way]];
    }
#pragma unroll
    for (int way = 0; way < kWays; ++way) {
      if (found[way] < bounds[way]) last[way] = probes[way];
    }
  }

  int place = first + entry % span;
#pragma unroll
  for (int way = 0; way < kWays; ++way) {
    if (way != own) place += max(last[way] + 1 - (first + way * span), 0);
  }
  merged_keys[place] = key;
  merged_positions[place] = position;
}

}  // namespace toc::sparse
