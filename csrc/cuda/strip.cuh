#pragma once

#include <algorithm>
#include <initializer_list>

#include "cuda/reduce.cuh"

namespace toc::cuda {

inline constexpr int kWarps = kThreads / kWarp;

// A warp takes a strip of consecutive columns, 16 bytes of the arithmetic's type for each lane. If
// the rows are not aligned for that, the lanes interleave, so that narrow accesses still coalesce.
template <class T, bool kAligned>
struct Strip {
  static constexpr int kWidth = 16 / sizeof(RealOf<T>);
  static constexpr int kColumns = kWidth * kWarp;

  template <class Value>
  using Pack = Wide<Value, kWidth>;

  static __device__ int column(int i) {
    const int lane = threadIdx.x % kWarp;
    return kAligned ? lane * kWidth + i : i * kWarp + lane;
  }

  // `left` counts the columns from the start of the strip to the end of the row.
  template <class Value>
  static __device__ Pack<Value> load(const Value* strip, int left) {
    Pack<Value> pack{};
    if constexpr (kAligned) {
      if (column(0) < left) pack = *reinterpret_cast<const Pack<Value>*>(strip + column(0));
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (column(i) < left) pack.values[i] = strip[column(i)];
      }
    }
    return pack;
  }

  template <class Value>
  static __device__ void store(const Pack<Value>& pack, Value* strip, int left) {
    if constexpr (kAligned) {
      if (column(0) < left) *reinterpret_cast<Pack<Value>*>(strip + column(0)) = pack;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (column(i) < left) strip[column(i)] = pack.values[i];
      }
    }
  }

  static __device__ int left_of(int64_t columns) {
    return static_cast<int>(at_most<int64_t>(columns, kColumns));
  }
};

template <class T>
bool is_packed(int64_t inputs, std::initializer_list<const void*> arrays) {
  return inputs % Strip<T, true>::kWidth == 0 &&
         std::ranges::all_of(arrays, [](const void* data) { return is_aligned(data, 16); });
}

}  // namespace toc::cuda
