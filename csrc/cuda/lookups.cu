#include "launch/lookups.h"

#include <atomic>
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/report.cuh"
#include "cuda/table.cuh"

namespace toc::sparse {
namespace {

using cuda::check;
using cuda::kThreads;

// One for the process, and never freed, since captured graphs keep its address.
Report& report() {
  static Report* const shared = [] {
    // The first call may come during a capture, which forbids allocations unless relaxed.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    void* memory = nullptr;
    const cudaError_t error =
        cudaHostAlloc(&memory, sizeof(Report), cudaHostAllocPortable | cudaHostAllocMapped);
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    check(error);
    return new (memory) Report{};
  }();
  return *shared;
}

__global__ void __launch_bounds__(kThreads)
    write_keys(const __grid_constant__ Lookups lookups, uint32_t bad_key, uint32_t* keys,
               int* positions) {
  const int i = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (i >= lookups.size) return;
  const int position = lookups.first_position + i;
  keys[position] = lookups.is_bad(i) ? bad_key : lookups.key(i);
  positions[position] = position;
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
  const auto stream = static_cast<cudaStream_t>(context.stream);
  cub::DoubleBuffer<uint32_t> keys;
  cub::DoubleBuffer<int> positions;
  size_t cub_bytes = 0;
  const auto sort = [&](void* cub_memory) {
    check(cub::DeviceRadixSort::SortPairs(cub_memory, cub_bytes, keys, positions, sorted.size, 0,
                                          static_cast<int>(std::bit_width(sorted.bad_key)),
                                          stream));
  };
  sort(nullptr);  // Only asks for the size.

  const int64_t length = ceil_div(sorted.size, kThreads) * kThreads;
  const int64_t pair_bytes = 2 * length * int64_t{sizeof(uint32_t) + sizeof(int)};
  auto* first_key = static_cast<uint32_t*>(allocate(pair_bytes + static_cast<int64_t>(cub_bytes)));
  auto* first_position = reinterpret_cast<int*>(first_key + 2 * length);
  keys = {first_key, first_key + length};
  positions = {first_position, first_position + length};
  for (const Lookups& lookups : tables) {
    if (lookups.size == 0) continue;
    write_keys<<<ceil_div(lookups.size, kThreads), kThreads, 0, stream>>>(
        lookups, sorted.bad_key, first_key, first_position);
  }
  check(cudaGetLastError());
  sort(first_position + 2 * length);

  sorted.keys = keys.Current();
  sorted.positions = positions.Current();
  sorted.report = &report();
  return sorted;
}

}  // namespace toc::sparse
