#include "launch/sparse_lookups.h"

#include <atomic>
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/mapped_memory.cuh"
#include "cuda/sparse/jobs.cuh"
#include "cuda/sparse/report.cuh"
#include "cuda/sparse/short_sort.cuh"

namespace toc::sparse {
namespace {

using cuda::check;

// One for the process, and never freed, since captured graphs keep its address.
Report& report() {
  static auto* const shared = new (cuda::allocate_mapped(sizeof(Report)).release()) Report{};
  return *shared;
}

struct WriteKeys {
  using Job = Lookups;
  struct Options {
    uint32_t* keys;
    int* positions;
    uint32_t bad_key;
  };

  static __device__ void run(const Options& options, const Lookups& lookups, int64_t block) {
    const auto i = static_cast<int>(block * kThreads + threadIdx.x);
    if (i >= lookups.size) return;
    const int position = lookups.first_position + i;
    options.keys[position] = lookups.is_bad(i) ? options.bad_key : lookups.key(i);
    options.positions[position] = position;
  }
};

// Each sort leaves its result in the current halves.
struct Pairs {
  cub::DoubleBuffer<uint32_t> keys;
  cub::DoubleBuffer<int> positions;
};

void short_sort(Pairs& pairs, int size, cudaStream_t stream) {
  auto& [keys, positions] = pairs;
  sort_tiles<<<ceil_div(size, kTile), kThreads, 0, stream>>>(keys.Current(), positions.Current(),
                                                             size);
  for (int span = kTile; span < size; span *= kWays) {
    merge_spans<<<ceil_div(size, kThreads), kThreads, 0, stream>>>(
        keys.Current(), positions.Current(), size, span, keys.Alternate(), positions.Alternate());
    keys.selector = positions.selector = 1 - keys.selector;
  }
  check(cudaGetLastError());
}

void radix_sort(Pairs& pairs, int size, int bits, cudaStream_t stream, const Allocate& allocate) {
  size_t bytes = 0;
  const auto sort = [&](void* memory) {
    check(cub::DeviceRadixSort::SortPairs(memory, bytes, pairs.keys, pairs.positions, size, 0, bits,
                                          stream));
  };
  sort(nullptr);  // Only asks for the size.
  sort(allocate(static_cast<int64_t>(bytes)));
}

}  // namespace

std::optional<BadLookup> find_bad_lookup(std::span<const Lookups> /*tables*/) {
  const std::atomic_ref filled(report().filled);
  if (filled.load(std::memory_order_acquire) == 0) return std::nullopt;
  const BadLookup lookup = report().lookup;
  filled.store(0, std::memory_order_release);
  return lookup;
}

Sorted sort_lookups(const Context& context, std::span<const Lookups> tables,
                    const Allocate& allocate) {
  Sorted sorted = extent_of(tables);
  if (sorted.size == 0) return sorted;
  const int64_t length = ceil_div(sorted.size, kTile) * kTile;  // Keeps every array aligned.
  auto* keys = static_cast<uint32_t*>(allocate(2 * length * (sizeof(uint32_t) + sizeof(int))));
  auto* positions = reinterpret_cast<int*>(keys + 2 * length);
  Pairs pairs{{keys, keys + length}, {positions, positions + length}};

  Jobs<WriteKeys> jobs;
  for (const Lookups& lookups : tables) jobs.add(lookups, ceil_div(lookups.size, kThreads));
  jobs.launch(context, {keys, positions, sorted.bad_key});

  const auto stream = static_cast<cudaStream_t>(context.stream);
  if (sorted.size <= kMostForShortSort) {
    short_sort(pairs, sorted.size, stream);
  } else {
    radix_sort(pairs, sorted.size, std::bit_width(sorted.bad_key), stream, allocate);
  }
  sorted.keys = pairs.keys.Current();
  sorted.positions = pairs.positions.Current();
  sorted.report = &report();
  return sorted;
}

}  // namespace toc::sparse
