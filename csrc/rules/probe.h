// The random ±1 vector of Hutchinson's estimator. It is computed where it is needed, never stored.
#pragma once

#include "rules/rule.h"

namespace toc {

struct Bits128 {
  uint64_t low;
  uint64_t high;

  [[nodiscard]] TOC_INLINE uint32_t word(int index) const {
    return static_cast<uint32_t>((index < 2 ? low : high) >> (index % 2 * 32));
  }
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

// Which signs a tensor gets.
struct ProbeStream {
  int64_t first;  // The position of a shard's first element in its whole parameter.
  uint32_t number;
};

// The sign of an element depends on `options.probe`, on `per_tensor.stream` and on the element's
// row-major position in the whole parameter, but not on the device, the memory layout or sharding.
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
    const auto draw_block = [&](int64_t block) {
      return philox(key.seed, static_cast<uint32_t>(block), per_tensor.stream.number, key.sample,
                    draw);
    };
    position += per_tensor.stream.first;
    int i = 0;
    int64_t drawn_block = -1;
    Bits128 bits{};
    const auto one_by_one = [&](int end) {
      TOC_UNROLL
      for (; i < kMost && i < end; ++i, position += stride) {
        if (position >> 7 != drawn_block) bits = draw_block(drawn_block = position >> 7);
        out[i] =
            sign(bits.word(static_cast<int>(position >> 5 & 3)), static_cast<int>(position & 31));
      }
    };
    // The CPU's long runs take whole blocks, in loops that vectorise.
    if (kMost >= 128 && stride == 1) {
      one_by_one(at_most(static_cast<int>(-position & 127), count));
      for (; i + 128 <= count; position += 128) {
        const Bits128 whole = draw_block(position / 128);
        for (int word = 0; word < 4; ++word, i += 32) {
          const uint32_t signs = whole.word(word);
          for (int bit = 0; bit < 32; ++bit) out[i + bit] = sign(signs, bit);
        }
      }
    }
    one_by_one(count);
  }

 private:
  static TOC_INLINE Real sign(uint32_t word, int bit) {
    return static_cast<Real>(1 - 2 * static_cast<int>(word >> bit & 1));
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
    ProbeStream stream;
  };

  Real size;

  TOC_INLINE FillProbe(const Options& options, const PerTensor& /*per_tensor*/)
      : size(options.size) {}

  TOC_INLINE void operator()(T& out, Real sign) const { out = narrow<T>(size * sign); }
};

}  // namespace toc
