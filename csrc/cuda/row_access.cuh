// How one thread's share of a row moves between the tensors and shared memory.
//
// Each thread has places of its own there. That keeps the loops rolled and the registers few, and
// lets all of a thread's loads be in flight at once.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/prefetch.cuh"
#include "cuda/row_cursor.cuh"
#include "cuda/wide.cuh"

namespace toc::cuda {

extern __shared__ __align__(32) char item_memory[];

template <class Value>
using RowPack = Wide<Value, kRowPack>;

template <class T>
class RowAccess {
 public:
  using Real = RealOf<T>;

  // `row` may lie past the task's last, and the thread then holds nothing.
  __device__ RowAccess(const Task<PlannedRows>& task, const Dim<Rows::kCount>* dims, int64_t row,
                       int lane)
      : task_(task), plan_(task.per_tensor), lane_(lane), exists_(row < task.numel) {
    locate_row(task, dims, row, row_starts_);
  }

  static __device__ RowPack<Real>& weights(int pack) {
    return reinterpret_cast<RowPack<Real>*>(item_memory)[2 * pack * kThreads + threadIdx.x];
  }
  static __device__ RowPack<Real>& moves(int pack) { return (&weights(pack))[kThreads]; }

  // The operands arrive where their items will lie. Two 16-bit packs fit in the place of one.
  static __device__ RowPack<T>& staged_params(int pack) {
    return reinterpret_cast<RowPack<T>&>(weights(pack));
  }
  static __device__ RowPack<T>& staged_grads(int pack) {
    return (&staged_params(pack))[kIs16Bit<T> ? 1 : kThreads];
  }

  [[nodiscard]] __device__ bool has(Rows::Role role) const { return task_.data[role] != nullptr; }

  // Of the thread's elements in the present chunk. It may be negative.
  [[nodiscard]] __device__ int count() const { return count_; }

  // Brings the parameters and gradients to their places, and any compensations to the moves'.
  __device__ __forceinline__ void stage_chunk(int64_t chunk, bool with_grads) {
    seek(chunk);
    // Few narrow copies can be in flight, for want of L1 cache. Teams and halves lose by this.
    if (!kIs16Bit<T> && !wide_ && gridDim.y == 1) {
      prefetch(Rows::kParam);
      prefetch(Rows::kGrad);
    }
    stage(Rows::kParam, &staged_params(0));
    if (with_grads) stage(Rows::kGrad, &staged_grads(0));
    if constexpr (kIs16Bit<T>) stage(Rows::kCompensation, &moves(0));
    __pipeline_commit();
    if (has(Rows::kBuffer)) prefetch(Rows::kBuffer);
    __pipeline_wait_prior(0);
  }

  template <class Value>
  [[nodiscard]] __device__ Cursor<Value> cursor(Rows::Role role, int pack) const {
    const int64_t position = position_ + (pack * kRowPack << plan_.log_lanes);
    return {task_, row_starts_, role, position, count_ - pack * kRowPack};
  }

  // Eight neighbouring threads usually share a sector, or two in a wide row, so they take turns.
  __device__ __forceinline__ void prefetch(Rows::Role role) const {
    const auto from = cursor<Real>(role, 0);
#pragma unroll 1
    for (int slot = (wide_ ? threadIdx.x * kRowPack : threadIdx.x) % 8; slot < count_; slot += 8) {
      prefetch_sector(&from[slot]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ RowPack<Real> read(const Cursor<Real>& from) const {
    if (wide_) return *reinterpret_cast<RowPack<Real>*>(from.data);
    RowPack<Real> values{};
    from.for_each_element([&](int i, Real value) { values[i] = value; });
    return values;
  }

  template <class Value>
  __device__ __forceinline__ void write(const Cursor<Value>& to,
                                        const RowPack<Value>& values) const {
    if (wide_) {
      *reinterpret_cast<RowPack<Value>*>(to.data) = values;
    } else {
      to.for_each_element([&](int i, Value& value) { value = values[i]; });
    }
  }

 private:
  // The lanes take turns, by the pack in a wide row and else by the element.
  __device__ void seek(int64_t chunk) {
    static_assert(kRowPack == 1 << 2);
    const int log_width = wide_ ? 2 : 0;
    const int chunk_length = plan_.packs * kRowPack << plan_.log_lanes;
    position_ = chunk * chunk_length + (lane_ << log_width);
    const auto left = static_cast<int>(at_most<int64_t>(plan_.row.size - position_, chunk_length));
    const int turns = ((left - 1) >> (plan_.log_lanes + log_width)) + 1;
    count_ = exists_ ? turns << log_width : 0;
  }

  template <class Value>
  static __device__ void copy_async(Value* to, const Value* from) {
    if constexpr (sizeof(Value) < 4) {
      *to = *from;
    } else {
      constexpr size_t kPart = std::min<size_t>(sizeof(Value), 16);
#pragma unroll
      for (size_t at = 0; at < sizeof(Value); at += kPart) {
        __pipeline_memcpy_async(reinterpret_cast<char*>(to) + at,
                                reinterpret_cast<const char*>(from) + at, kPart);
      }
    }
  }

  template <class Value>
  __device__ __forceinline__ void stage(Rows::Role role, RowPack<Value>* to) const {
    const auto for_each_cursor = [&](const auto& copy) {
#pragma unroll 1
      for (auto from = cursor<Value>(role, 0); from.left > 0; from.advance()) {
        copy(from);
        to += 2 * kThreads * sizeof(Real) / sizeof(Value);
      }
    };
    if (wide_) {
      for_each_cursor(
          [&](auto from) { copy_async(to, reinterpret_cast<RowPack<Value>*>(from.data)); });
    } else {
      for_each_cursor([&](auto from) {
        from.for_each_element([&](int i, Value& value) { copy_async(&(*to)[i], &value); });
      });
    }
  }

  const Task<PlannedRows>& task_;
  const PlannedRows::PerTensor& plan_;
  int lane_;
  bool exists_;
  bool wide_ = plan_.wide;
  int64_t row_starts_[Rows::kCount];
  int64_t position_ = 0;  // Of the first element, in the row.
  int count_ = 0;
};

}  // namespace toc::cuda
