// Where one thread's elements of one row lie.
#pragma once

#include "cuda/row_plan.cuh"

namespace toc::cuda {

template <class Function>
__device__ __forceinline__ void for_each_slot(const Function& function) {
#pragma unroll
  for (int i = 0; i < kRowPack; ++i) function(i);
}

template <class Predicate>
__device__ __forceinline__ bool any_slot(const Predicate& predicate) {
  bool found = false;
  for_each_slot([&](int i) { found |= predicate(i); });
  return found;
}

// Points at one pack of an operand.
template <class Value>
struct Cursor {
  Value* data;
  int64_t step;  // Between the pack's elements, unless the row is wide.
  int left;      // Of the thread's elements, from here.

  __device__ Cursor(const Task<PlannedRows>& task, const int64_t (&row_starts)[Rows::kCount],
                    Rows::Role role, int64_t position, int count)
      : data(static_cast<Value*>(task.data[role]) + row_starts[role] +
             position * task.per_tensor.row.strides[role]),
        step(task.per_tensor.row.strides[role] << task.per_tensor.log_lanes),
        left(count) {}

  __device__ Value& operator[](int i) const { return data[i * step]; }

  __device__ void advance() {
    data += kRowPack * step;
    left -= kRowPack;
  }

  template <class Function>
  __device__ __forceinline__ void for_each_element(const Function& function) const {
    // The kernel is bound by its instructions, and a whole pack needs no tests and no products.
    if (left >= kRowPack) {
      Value* element = data;
      for_each_slot([&](int i) {
        function(i, *element);
        element += step;
      });
    } else {
      for_each_slot([&](int i) {
        if (i < left) function(i, (*this)[i]);
      });
    }
  }
};

}  // namespace toc::cuda
