// The elements of a row that one thread takes: as many as make 16 bytes of state.
#pragma once

#include "cuda/wide.cuh"
#include "launch/sparse_rows.h"

namespace toc::sparse {

// Where every row is aligned for it, a piece is one vector. Otherwise the threads of a row take
// turns along it, so that their scalar accesses still coalesce.
template <class Real, bool kVector>
class Piece {
 public:
  static constexpr int kWidth = 16 / sizeof(Real);

  template <class T>
  using Values = cuda::Wide<T, kWidth>;

  static TOC_INLINE int64_t per_row(int64_t width) { return ceil_div(width, kWidth); }

  template <class T>
  static bool fits(const Matrix& rows, int64_t width) {
    return width % kWidth == 0 && rows.column_stride == 1 && rows.row_stride % kWidth == 0 &&
           is_aligned(rows.data, sizeof(Values<T>));
  }

  __device__ Piece(int64_t index, int64_t width) : index_(index), width_(width) {}

  template <class T>
  __device__ Values<T> load(const Matrix& rows, int64_t row) const {
    if constexpr (kVector) {
      return reinterpret_cast<const Values<T>*>(rows.at<T>(row))[index_];
    } else {
      Values<T> values{};
      for_each_column([&](int lane, int64_t column) { values[lane] = *rows.at<T>(row, column); });
      return values;
    }
  }

  template <class T>
  __device__ void store(const Matrix& rows, int64_t row, const Values<T>& values) const {
    if constexpr (kVector) {
      reinterpret_cast<Values<T>*>(rows.at<T>(row))[index_] = values;
    } else {
      for_each_column([&](int lane, int64_t column) { *rows.at<T>(row, column) = values[lane]; });
    }
  }

 private:
  template <class Function>
  __device__ void for_each_column(const Function& function) const {
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t column = index_ + lane * per_row(width_);
      if (column < width_) function(lane, column);
    }
  }

  int64_t index_;
  int64_t width_;
};

}  // namespace toc::sparse
