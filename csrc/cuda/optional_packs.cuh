// The elementwise kernel's packs for the operands of rules/optional_operands.h.
#pragma once

#include <tuple>

#include "cuda/elementwise.cuh"
#include "rules/optional_operands.h"

namespace toc::cuda {

template <class T, int kWidth>
struct Pack<Optional<T>, kWidth> : Pack<Write<T>, kWidth> {
  using Written = Pack<Write<T>, kWidth>;

  template <class Options, class PerTensor>
  __device__ Pack(const Options& options, const PerTensor& per_tensor, const void* memory,
                  int64_t offset, int64_t stride, int count)
      : Written(options, per_tensor, memory, offset, stride, count) {
    fetch(memory, offset, stride, count);
  }

  __device__ void fetch(const void* memory, int64_t offset, int64_t stride, int count) {
    const Pack<Read<T>, kWidth> read(Nothing{}, Nothing{}, memory, offset, stride, count);
    this->vector = read.vector;
  }

  __device__ void store(void* memory, int64_t offset, int64_t stride, int count) const {
    if (memory != nullptr) Written::store(memory, offset, stride, count);
  }
};

// It is absent until `consult_seldom` finds an element that needs it.
template <class T, int kWidth>
struct Pack<Seldom<T>, kWidth> : Pack<Optional<T>, kWidth> {
  using Base = Pack<Optional<T>, kWidth>;

  const void* memory;
  int64_t offset;
  int64_t stride;
  bool needed = false;

  template <class Options, class PerTensor>
  __device__ Pack(const Options& options, const PerTensor& per_tensor, const void* memory,
                  int64_t offset, int64_t stride, int count)
      : Base(options, per_tensor, nullptr, offset, stride, count),
        memory(memory),
        offset(offset),
        stride(stride) {}

  __device__ void store(void* memory, int64_t offset, int64_t stride, int count) const {
    if (needed) Base::Written::store(memory, offset, stride, count);
  }
};

// Called before the rule is applied and after. Only the first call reads memory.
template <class Rule, int kWidth, class... Kinds>
__device__ void consult_seldom(const Rule& rule, bool before, int count,
                               Pack<Kinds, kWidth>&... packs) {
  auto& seldom = std::get<Rule::kSeldom>(std::tie(packs...));
#pragma unroll
  for (int i = 0; i < kWidth; ++i) seldom.needed |= rule.needs_seldom(packs.vector.values[i]...);
  if (before && seldom.needed) seldom.fetch(seldom.memory, seldom.offset, seldom.stride, count);
}

}  // namespace toc::cuda
