// What a launcher needs to know about a rule. An elementwise rule is a type with
//
//   Operands      an OperandList: the arguments of operator(), in order
//   Options       what one call shares
//   PerTensor     what differs between its tensors
//   Rule(options, per_tensor)   computes the coefficients, outside the element loop
//   operator()    the formula, for one element
//
// Where operator() is a template on the type that holds a T, the CPU passes a Half as a WideHalf.
//
// The CPU also computes both sides of every branch. So a rule with many guards may offer
// `shortcut(operands...)`, which does the same for ordinary elements, and returns false for others.
//
// A rule that reduces also has kTotals results: kSums sums, then maxima of type Maximum, from 0.
// Its operator() takes a last argument, on which it calls add(index, value) and raise(index,
// value). With kIsRare, the CPU does without wide vectors, which saves most of the time to compile
// it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "rules/numeric.h"

namespace toc {

struct Nothing {};

// On the host, the address need not be aligned.
template <class T>
TOC_INLINE T read(const T* address) {
#ifdef __CUDA_ARCH__
  return *address;
#else
  T value;
  memcpy(&value, static_cast<const void*>(address), sizeof(T));
  return value;
#endif
}

// An operand in memory. A read-only one may be given as a null pointer, and then reads as zero.
template <class T, bool kIsRead, bool kIsWritten>
struct Operand {
  using Value = T;
  static constexpr bool kRead = kIsRead;
  static constexpr bool kWritten = kIsWritten;

  // Where the operand lies, given where the caller said it does.
  template <class Options>
  static TOC_INLINE void* locate(const Options& /*options*/, void* data) {
    return data;
  }

  // False where element i is not data[i].
  template <class PerTensor>
  static TOC_INLINE bool is_plain(const PerTensor& /*per_tensor*/) {
    return true;
  }

  // Fetches `count` elements, at most kMost, from `offset` in steps of `stride`.
  template <int kMost, class Options, class PerTensor>
  static TOC_INLINE void gather(const Options& /*options*/, const PerTensor& /*per_tensor*/,
                                const T* data, int64_t offset, int64_t stride, int count, T* out) {
    TOC_UNROLL
    for (int i = 0; i < kMost && i < count; ++i) out[i] = read(data + offset + i * stride);
  }
};

template <class T>
using Read = Operand<T, true, false>;
template <class T>
using Write = Operand<T, false, true>;
template <class T>
using Update = Operand<T, true, true>;

// One stored value for every `per_tensor.block` consecutive elements.
template <class T>
struct ReadPerBlock : Read<T> {
  template <class PerTensor>
  static TOC_INLINE bool is_plain(const PerTensor& per_tensor) {
    return per_tensor.block == 1;
  }

  template <int kMost, class Options, class PerTensor>
  static TOC_INLINE void gather(const Options& /*options*/, const PerTensor& per_tensor,
                                const T* data, int64_t offset, int64_t stride, int count, T* out) {
    const int64_t block = per_tensor.block;
    const int64_t whole_blocks = stride < block ? 0 : stride / block;
    const int64_t rest = stride - whole_blocks * block;
    int64_t index = offset / block;
    int64_t within = offset - index * block;
    if (kMost > kSplat && stride == 1) return repeat(data + index, block, within, count, out);
    TOC_UNROLL
    for (int i = 0; i < kMost && i < count; ++i) {
      out[i] = read(data + index);
      within += rest;
      const bool carry = within >= block;
      within -= carry ? block : 0;
      index += whole_blocks + (carry ? 1 : 0);
    }
  }

 private:
  static constexpr int kSplat = 16;

  // For the CPU's long runs: whole vectors are stored, and the next block overwrites the excess.
  static TOC_INLINE void repeat(const T* data, int64_t block, int64_t within, int count, T* out) {
    for (int i = 0; i < count; within = 0) {
      const T value = read(data++);
      const int stop = i + static_cast<int>(at_most<int64_t>(block - within, count - i));
      for (; i < stop && i + kSplat <= count; i += kSplat) {
        for (int lane = 0; lane < kSplat; ++lane) out[i + lane] = value;
      }
      for (; i < stop; ++i) out[i] = value;
      i = stop;
    }
  }
};

template <class... Kinds>
struct OperandList {
  static constexpr size_t kCount = sizeof...(Kinds);
  template <size_t kIndex>
  using At = std::tuple_element_t<kIndex, std::tuple<Kinds...>>;
};

// Its arithmetic takes about as long as its memory traffic, or longer.
template <class Rule>
concept IsCostly = Rule::kIsCostly;

template <class Rule>
TOC_INLINE double merge_total(int index, double a, double b) {
  return index < Rule::kSums ? a + b : at_least(a, b);
}

// The operands of a rule that moves a weight: a 16-bit one has its compensation come last.
template <class T, class... Kinds>
using WithCompensation =
    std::conditional_t<kIs16Bit<T>, OperandList<Kinds..., Update<float>>, OperandList<Kinds...>>;

}  // namespace toc
