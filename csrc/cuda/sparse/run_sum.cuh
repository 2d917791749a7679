// Sums the gradients of a run in a fixed order, however long it is.
//
// A thread that added a popular row's lookups one by one would outlast the rest of the step. So the
// sorted entries are cut into groups of kFan, and those into blocks of kFan groups. Every group and
// block that lies within one run is summed beforehand, and a run adds its ragged ends to these.
#pragma once

#include "cuda/sparse/piece.cuh"
#include "cuda/table.cuh"

namespace toc::sparse {

inline constexpr int kFan = 16;
static_assert(kFan * kFan == cuda::kThreads);

struct Subtotals {
  Matrix of_groups;
  Matrix of_blocks;
};

// One piece of a sum of gradient rows.
template <class T, bool kVector>
class RunSum {
 public:
  using Real = RealOf<T>;
  using OwnPiece = Piece<Real, kVector>;
  template <class Value>
  using Values = OwnPiece::template Values<Value>;

  Values<Real> total{};

  __device__ RunSum(const Gradient& gradient, const OwnPiece& piece)
      : gradient_(gradient), piece_(piece) {}

  __device__ void add_lookup(int position) {
    add_rows<T, 1>(gradient_.rows, 1, [&](int) { return position; }, true);
  }

  __device__ void add_group(int group) {
    add_lookups(kFan, [&](int i) { return group * kFan + i; });
  }

  __device__ void add_block(const Subtotals& subtotals, int block) {
    add_subtotals(subtotals.of_groups, kFan, [&](int i) { return block * kFan + i; });
  }

  __device__ void add_run(const Subtotals& subtotals, int begin, int end) {
    const Ragged entries(begin, end);
    add_lookups(entries.count, entries);
    const Ragged groups(entries.first_whole, entries.end_whole);
    add_subtotals(subtotals.of_groups, groups.count, groups);
    add_subtotals(subtotals.of_blocks, groups.end_whole - groups.first_whole,
                  [&](int i) { return groups.first_whole + i; });
  }

 private:
  static constexpr int kWidth = OwnPiece::kWidth;
  // One more costs a block of occupancy: 47 µs against 43 for 65,536 rows of 64 on an H100.
  static constexpr int kInFlight = kVector ? 3 : 2;

  // The items of a range that lie before and after its whole sets of kFan.
  struct Ragged {
    int begin;
    int first_whole;
    int end_whole;
    int count;

    __device__ Ragged(int first, int end)
        : begin(first),
          first_whole((first + kFan - 1) / kFan),
          end_whole(max(first_whole, end / kFan)),
          count(end - first - (end_whole - first_whole) * kFan) {}

    __device__ int operator()(int i) const {
      return begin + i + (begin + i < first_whole * kFan ? 0 : (end_whole - first_whole) * kFan);
    }
  };

  template <class EntryOf>
  __device__ void add_lookups(int count, const EntryOf& entry_of) {
    add_rows<T, kInFlight>(
        gradient_.rows, count, [&](int i) { return gradient_.entries.position(entry_of(i)); },
        true);
  }

  template <class RowOf>
  __device__ void add_subtotals(const Matrix& rows, int count, const RowOf& row_of) {
    add_rows<Real, kInFlight>(rows, count, row_of, false);
  }

  // Loads kAtOnce rows before it adds any. Past the end it loads the last again, to save a branch.
  template <class Value, int kAtOnce, class RowOf>
  __device__ void add_rows(const Matrix& rows, int count, const RowOf& row_of, bool are_lookups) {
    const Lookups& lookups = gradient_.entries.lookups;
#pragma unroll 1
    for (int done = 0; done < count; done += kAtOnce) {
      int numbers[kAtOnce];
      Values<Value> pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        numbers[i] = row_of(min(done + i, count - 1));
        pieces[i] = piece_.template load<Value>(rows, numbers[i]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Values<Real> terms;
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) terms[lane] = widen(pieces[i][lane]);
        if (are_lookups && lookups.has_counts()) {
          const auto divisor = static_cast<Real>(lookups.counts[numbers[i]]);
#pragma unroll
          for (Real& term : terms.values) term /= divisor;
        }
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) total[lane] += done + i < count ? terms[lane] : 0;
      }
    }
  }

  const Gradient& gradient_;
  OwnPiece piece_;
};

// Fills in the subtotals of one block of entries. All threads of a thread block must call it: each
// takes one group, and one of the kFan pieces from `first_piece` on.
template <class T, bool kVector>
__device__ void write_subtotals(const Gradient& gradient, const Subtotals& subtotals, int block,
                                int64_t first_piece, int64_t width) {
  using Real = RealOf<T>;
  const Entries& entries = gradient.entries;
  const auto within_run = [&](int begin, int length) {
    return begin + length <= entries.size() && !entries.is_padding(begin) &&
           entries.row(begin) == entries.row(begin + length - 1);
  };
  const int group = block * kFan + static_cast<int>(threadIdx.x / kFan);
  const int64_t index = first_piece + threadIdx.x % kFan;
  const Piece<Real, kVector> piece(index, width);
  const bool in_row = index < piece.per_row(width);

  if (in_row && within_run(group * kFan, kFan)) {
    RunSum<T, kVector> sum(gradient, piece);
    sum.add_group(group);
    piece.store(subtotals.of_groups, group, sum.total);
  }
  if (!within_run(block * kFan * kFan, kFan * kFan)) return;
  __syncthreads();
  if (in_row && threadIdx.x < kFan) {
    RunSum<T, kVector> sum(gradient, piece);
    sum.add_block(subtotals, block);
    piece.store(subtotals.of_blocks, block, sum.total);
  }
}

}  // namespace toc::sparse
