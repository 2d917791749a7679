// The random ±1 vector of Hutchinson's estimator. It is computed where it is needed, never stored.
#pragma once

#include "rules/rule.h"

namespace toc {

struct Bits128 {
  uint64_t low;
  uint64_t high;
};

// Philox4x32-10 (Salmon et al., 2011). The CPU build has no CUDA Toolkit to take it from, and both
// back ends must draw the same signs.
TOC_INLINE Bits128 philox(uint64_t key, uint32_t c0, uint32_t c1, uint32_t c2, uint32_t c3) {
  auto k0 = static_cast<uint32_t>(key);
  auto k1 = static_cast<uint32_t>(key >> 32);
  TOC_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t product0 = uint64_t{0xD2511F53} * c0;
    const uint64_t product1 = uint64_t{0xCD9E8D57} * c2;
    c0 = static_cast<uint32_t>(product1 >> 32) ^ c1 ^ k0;
    c1 = static_cast<uint32_t>(product1);
    c2 = static_cast<uint32_t>(product0 >> 32) ^ c3 ^ k1;
    c3 = static_cast<uint32_t>(product0);
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return {.low = c0 | uint64_t{c1} << 32, .high = c2 | uint64_t{c3} << 32};
}

struct ProbeKey {
  uint64_t seed;
  const int64_t* draw;  // In device memory, so that each replay of a graph draws afresh.
  uint32_t sample;
};

// The sign of an element depends on `options.probe`, on `per_tensor.stream` and on the element's
// row-major position, but not on the device or on the memory layout.
template <class Real>
struct ProbeSign : Read<Real> {
  template <class PerTensor>
  static TOC_INLINE bool is_plain(const PerTensor& /*per_tensor*/) {
    return false;
  }

  template <int kMost, class Options, class PerTensor>
  static TOC_INLINE void gather(const Options& options, const PerTensor& per_tensor,
                                const Real* /*data*/, int64_t position, int64_t stride, int count,
                                Real* out) {
    const ProbeKey& key = options.probe;
    const auto draw = static_cast<uint32_t>(*key.draw);
    int64_t drawn_block = -1;
    Bits128 bits{};
    TOC_UNROLL
    for (int i = 0; i < kMost && i < count; ++i, position += stride) {
      if (position >> 7 != drawn_block) {
        drawn_block = position >> 7;
        bits = philox(key.seed, static_cast<uint32_t>(drawn_block), per_tensor.stream, key.sample,
                      draw);
      }
      const uint64_t word = (position & 64) != 0 ? bits.high : bits.low;
      out[i] = static_cast<Real>(1 - 2 * static_cast<int>(word >> (position & 63) & 1));
    }
  }
};

// Writes the probe out, for a Hessian-vector product by autograd.
template <class T>
struct FillProbe {
  using Real = RealOf<T>;
  using Operands = OperandList<Write<T>, ProbeSign<Real>>;

  struct Options {
    ProbeKey probe;
    Real size;
  };
  struct PerTensor {
    uint32_t stream;
  };

  Real size;

  TOC_INLINE FillProbe(const Options& options, const PerTensor& /*per_tensor*/)
      : size(options.size) {}

  TOC_INLINE void operator()(T& out, Real sign) const { out = narrow<T>(size * sign); }
};

}  // namespace toc
