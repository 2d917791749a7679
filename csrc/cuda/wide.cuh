#pragma once

namespace toc::cuda {

// Consecutive values, aligned so that one access moves up to 16 bytes of them.
template <class Value, int kWidth>
struct alignas(sizeof(Value) * kWidth) Wide {
  Value values[kWidth];

  __device__ Value& operator[](int i) { return values[i]; }
  __device__ Value operator[](int i) const { return values[i]; }
};

}  // namespace toc::cuda
