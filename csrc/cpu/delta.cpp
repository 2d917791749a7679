// Both passes keep a small tile of sums in vector registers, and stream the weights past it once.
#include "launch/delta.h"

#include <algorithm>

#include "cpu/prefetch.h"
#include "cpu/threads.h"

namespace toc::delta {
namespace {

constexpr int kTileRows = 4;
// Columns whose inputs stay in the cache for all rows of a share.
constexpr int64_t kPanel = 2048;

template <class Real>
constexpr int kLanes = 64 / sizeof(Real);

// Calls `function(begin, end)` on ranges of the weight's rows that begin with a whole tile.
template <class Function>
void for_each_band(const Context& context, int64_t outputs, int64_t work_per_row,
                   const Function& function) {
  const int64_t band =
      kTileRows * ceil_div(2 * cpu::kShare, kTileRows * std::max<int64_t>(work_per_row, 1));
  cpu::for_each_share(context, ceil_div(outputs, band), [&](int64_t share) {
    function(share * band, std::min((share + 1) * band, outputs));
  });
}

// The terms' factors in the arithmetic's type, padded with zeros to whole tiles.
template <class T>
struct Terms {
  using Real = RealOf<T>;
  static constexpr int kTileColumns = 2 * kLanes<Real>;

  int64_t count;
  Vector<Real> left;   // [tile of rows][term][row]
  Vector<Real> right;  // [tile of columns][term][column]

  explicit Terms(const Update<T>& job)
      : count(job.terms()),
        left(count * ceil_div(job.outputs, kTileRows) * kTileRows),
        right(count * ceil_div(job.inputs, kTileColumns) * kTileColumns) {
    for (int index = 0; index < count; ++index) {
      const auto term = job.term(index);
      lay_out<kTileRows>(term.output_grads, job.outputs, term.weight,
                         left.data() + int64_t{index} * kTileRows);
      lay_out<kTileColumns>(term.inputs, job.inputs, 1,
                            right.data() + int64_t{index} * kTileColumns);
    }
  }

 private:
  template <int kTile>
  void lay_out(const T* values, int64_t size, Real weight, Real* out) const {
    for (int64_t first = 0; first < size; first += kTile) {
      const int64_t width = std::min<int64_t>(kTile, size - first);
      for (int64_t i = 0; i < width; ++i)
        out[first * count + i] = weight * widen(values[first + i]);
    }
  }
};

template <class T>
TOC_INLINE void update_tile(const Update<T>& job, const DeltaRule<T>& rule, const Terms<T>& terms,
                            int64_t row, int64_t column) {
  using Real = RealOf<T>;
  constexpr int kColumns = Terms<T>::kTileColumns;
  const Real* left = terms.left.data() + row * terms.count;
  const Real* right = terms.right.data() + column * terms.count;
  // The tile's rows are too many and often too short for the processor's own prefetcher.
  if (job.outputs - row >= int64_t{2} * kTileRows && column + kColumns <= job.inputs) {
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t below = (row + kTileRows + r) * job.inputs + column;
      cpu::prefetch_values(job.weight + below, kColumns);
      if constexpr (kIs16Bit<T>) cpu::prefetch_values(job.compensation + below, kColumns);
    }
  }
  Real blend[kTileRows][kColumns] = {};
  for (int64_t term = 0; term < terms.count; ++term, left += kTileRows, right += kColumns) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
#pragma omp simd
      for (int c = 0; c < kColumns; ++c) blend[r][c] += left[r] * right[c];
    }
  }
  const auto apply = [&](int rows, int columns) {
    for (int r = 0; r < rows; ++r) {
      const int64_t at = (row + r) * job.inputs + column;
#pragma omp simd
      for (int c = 0; c < columns; ++c) {
        if constexpr (kIs16Bit<T>) {
          rule.move(blend[r][c], job.weight[at + c], job.compensation[at + c]);
        } else {
          rule.move(blend[r][c], job.weight[at + c]);
        }
      }
    }
  };
  if (row + kTileRows <= job.outputs && column + kColumns <= job.inputs)
    return apply(kTileRows, kColumns);
  apply(at_most<int64_t>(job.outputs - row, kTileRows),
        at_most<int64_t>(job.inputs - column, kColumns));
}

// Past the last output or sample, a tile repeats that one.
template <int kSamples, class T>
TOC_INLINE void forward_tile(const Forward<T>& job, int64_t output, int64_t sample) {
  using Real = RealOf<T>;
  constexpr int kWidth = kLanes<Real>;
  const T* weights[kTileRows];
  const T* inputs[kSamples];
  for (int r = 0; r < kTileRows; ++r)
    weights[r] = job.weight + at_most(output + r, job.outputs - 1) * job.inputs;
  for (int s = 0; s < kSamples; ++s)
    inputs[s] = job.input + at_most(sample + s, job.rows - 1) * job.inputs;
  Real sums[kTileRows][kSamples][kWidth] = {};
  const int64_t whole = job.inputs - job.inputs % kWidth;
  for (int64_t i = 0; i < whole; i += kWidth) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
      for (int s = 0; s < kSamples; ++s) {
#pragma omp simd
        for (int lane = 0; lane < kWidth; ++lane)
          sums[r][s][lane] += widen(weights[r][i + lane]) * widen(inputs[s][i + lane]);
      }
    }
  }
  for (int r = 0; r < kTileRows && output + r < job.outputs; ++r) {
    for (int s = 0; s < kSamples && sample + s < job.rows; ++s) {
      Real total = 0;
#pragma omp simd reduction(+ : total)
      for (int lane = 0; lane < kWidth; ++lane) total += sums[r][s][lane];
      for (int64_t i = whole; i < job.inputs; ++i)
        total += widen(weights[r][i]) * widen(inputs[s][i]);
      job.finish(sample + s, output + r, total);
    }
  }
}

}  // namespace

template <class T>
void update(const Context& context, const Update<T>& job) {
  const Terms<T> terms(job);
  for_each_band(context, job.outputs, std::min(job.inputs, kPanel),
                [&](int64_t begin, int64_t end) {
                  const Update<T> own = job;  // No store can alias a local.
                  const DeltaRule<T> rule(job.options, {});
                  const int64_t panel = terms.count > 8 ? kPanel : own.inputs;
                  for (int64_t first = 0; first < own.inputs; first += panel) {
                    for (int64_t row = begin; row < end; row += kTileRows) {
                      for (int64_t column = first; column < std::min(first + panel, own.inputs);
                           column += Terms<T>::kTileColumns) {
                        update_tile(own, rule, terms, row, column);
                      }
                    }
                  }
                });
  std::copy_n(job.current.output_grads, job.current.rows * job.outputs, job.previous.output_grads);
  std::copy_n(job.current.inputs, job.current.rows * job.inputs, job.previous.inputs);
  *job.previous_rows = static_cast<float>(job.current.rows);
}

template <class T>
void forward(const Context& context, const Forward<T>& job) {
  for_each_band(context, job.outputs, job.inputs * job.rows, [&](int64_t begin, int64_t end) {
    for (int64_t output = begin; output < end; output += kTileRows) {
      int64_t sample = 0;
      for (; sample + 2 < job.rows; sample += 4) forward_tile<4>(job, output, sample);
      for (; sample < job.rows; ++sample) forward_tile<1>(job, output, sample);
    }
  });
}

TOC_INSTANTIATE_DELTA(update, Update)
TOC_INSTANTIATE_DELTA(forward, Forward)

}  // namespace toc::delta
