// A tensor as the layers below the ops see it: memory, shape and strides.
#pragma once

#include <cstdint>

#include "rules/numeric.h"

namespace toc {

enum class DType : uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

constexpr int64_t byte_size(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

constexpr DType real_of(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// Calls `function.template operator()<T>()` for the storage type T that `dtype` names.
template <class Function>
void with_type(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::kFloat32:
      return function.template operator()<float>();
    case DType::kFloat64:
      return function.template operator()<double>();
    case DType::kBFloat16:
      return function.template operator()<BFloat16>();
    case DType::kFloat16:
      return function.template operator()<Half>();
  }
}

// `bytes` is a power of two.
TOC_INLINE bool is_aligned(const void* address, size_t bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

// Where one operand's elements lie. Null strides mean row-major order.
struct Strided {
  void* data = nullptr;
  const int64_t* strides = nullptr;
};

struct View {
  char* data;
  const int64_t* sizes;
  const int64_t* strides;
  int64_t numel;
  int rank;
  DType dtype;  // Of each part, for a complex tensor: the launchers see pairs of reals.
  bool complex;
  bool contiguous;

  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data);
  }
  [[nodiscard]] int64_t parts() const { return complex ? 2 : 1; }
  [[nodiscard]] int64_t reals() const { return numel * parts(); }
  [[nodiscard]] int64_t element_bytes() const { return byte_size(dtype) * parts(); }
  [[nodiscard]] Strided strided() const { return {data, contiguous ? nullptr : strides}; }
  // An operand that is left out. It follows this tensor's strides so as not to constrain the walk.
  [[nodiscard]] Strided absent() const { return {nullptr, strided().strides}; }

  // Elements from the first to one past the last.
  [[nodiscard]] int64_t extent() const {
    if (contiguous) return numel;
    int64_t last = 0;
    for (int dim = 0; dim < rank; ++dim) last += (sizes[dim] - 1) * strides[dim];
    return last + 1;
  }
};

}  // namespace toc
