// Adds a sum of outer products to a matrix, in one pass over it.
#include "cuda/prefetch.cuh"
#include "cuda/strip.cuh"
#include "launch/delta.h"

namespace toc::delta {
namespace {

using cuda::kThreads;
using cuda::kWarp;
using cuda::kWarps;

constexpr int kRowsPerWarp = 8;
constexpr int kTileRows = kWarps * kRowsPerWarp;

// The factors of a few terms for one strip and a band of tiles, which fill the shared memory.
template <class T, bool kAligned>
struct Staged {
  using Real = RealOf<T>;
  using Columns = cuda::Strip<T, kAligned>;
  static constexpr int kTerms = 32;
  static constexpr int kTiles = 16 / sizeof(Real);

  typename Columns::template Pack<Real> right[kTerms][kWarp];
  alignas(16) Real left[kTerms][kTiles * kTileRows];

  // Past the last term or row the loads repeat it, so that they have no branches and overlap.
  __device__ void fill(const Update<T>& job, int first, int count, int64_t row, int rows,
                       int64_t column) {
    const int columns = Columns::left_of(job.inputs - column);
#pragma unroll 2
    for (int index = threadIdx.x / kWarp; index < count; index += kWarps) {
      const auto inputs = Columns::load(job.term(first + index).inputs + column, columns);
#pragma unroll
      for (int i = 0; i < Columns::kWidth; ++i)
        right[index][threadIdx.x % kWarp].values[i] = widen(inputs.values[i]);
    }
    constexpr int kLoads = 8;
    const int own = threadIdx.x % rows;
    const int stride = kThreads / rows;
    const int64_t source = at_most(row + own, job.outputs - 1);
    for (int begin = threadIdx.x / rows; begin < count; begin += kLoads * stride) {
      Real values[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const auto term = job.term(first + min(begin + k * stride, count - 1));
        values[k] = term.weight * widen(term.output_grads[source]);
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (begin + k * stride < count) left[begin + k * stride][own] = values[k];
      }
    }
  }

  __device__ void add_to(Real (&blend)[kRowsPerWarp][Columns::kWidth], int count, int row) const {
#pragma unroll 4
    for (int index = 0; index < count; ++index) {
      const auto inputs = right[index][threadIdx.x % kWarp];
#pragma unroll
      for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
        for (int i = 0; i < Columns::kWidth; ++i)
          blend[r][i] += left[index][row + r] * inputs.values[i];
      }
    }
  }
};

// A block takes `tiles` tiles of one strip. Once the factors are staged its warps meet no barrier,
// so that some compute while others wait for their weights.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2)
    update_tiles(const __grid_constant__ Update<T> job, uint32_t strips, int tiles) {
  using Columns = cuda::Strip<T, kAligned>;
  constexpr int kTerms = Staged<T, kAligned>::kTerms;
  __shared__ Staged<T, kAligned> staged;
  const int64_t first_row = int64_t{blockIdx.x / strips} * tiles * kTileRows;
  const int64_t first_column = int64_t{blockIdx.x % strips} * Columns::kColumns;
  const int columns = Columns::left_of(job.inputs - first_column);

  for (int tile = 0; tile < tiles; ++tile) {
    const int row = (tile * kWarps + threadIdx.x / kWarp) * kRowsPerWarp;
    const auto at = [&](int r) { return (first_row + row + r) * job.inputs + first_column; };
    const auto columns_of = [&](int r) { return first_row + row + r < job.outputs ? columns : 0; };
    typename Columns::template Pack<T> weights[kRowsPerWarp];
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r)
      weights[r] = Columns::load(job.weight + at(r), columns_of(r));
    // There are no registers for the compensations yet.
    const int column = threadIdx.x % kWarp * Columns::kWidth;
#pragma unroll
    for (int r = 0; kIs16Bit<T> && r < kRowsPerWarp; ++r) {
      if (column < columns_of(r)) cuda::prefetch_sector(job.compensation + at(r) + column);
    }

    // These read memory too, and must not hold up the loads above.
    const int terms = job.terms();
    const DeltaRule<T> rule(job.options, {});
    RealOf<T> blend[kRowsPerWarp][Columns::kWidth] = {};
    for (int first = 0; first < terms; first += kTerms) {
      const int count = min(terms - first, kTerms);
      if (tile == 0 || terms > kTerms) {
        if (tile + first > 0) __syncthreads();
        staged.fill(job, first, count, first_row, tiles * kTileRows, first_column);
        __syncthreads();
      }
      staged.add_to(blend, count, row);
    }

    typename Columns::template Pack<float> compensations[kRowsPerWarp];
#pragma unroll
    for (int r = 0; kIs16Bit<T> && r < kRowsPerWarp; ++r)
      compensations[r] = Columns::load(job.compensation + at(r), columns_of(r));
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
#pragma unroll
      for (int i = 0; i < Columns::kWidth; ++i) {
        if constexpr (kIs16Bit<T>) {
          rule.move(blend[r][i], weights[r].values[i], compensations[r].values[i]);
        } else {
          rule.move(blend[r][i], weights[r].values[i]);
        }
      }
      Columns::store(weights[r], job.weight + at(r), columns_of(r));
      if constexpr (kIs16Bit<T>)
        Columns::store(compensations[r], job.compensation + at(r), columns_of(r));
    }
  }
}

template <class T>
__global__ void keep_factors(const __grid_constant__ Update<T> job) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < job.current.rows * job.outputs)
    job.previous.output_grads[i] = job.current.output_grads[i];
  if (i < job.current.rows * job.inputs) job.previous.inputs[i] = job.current.inputs[i];
  if (i == 0) *job.previous_rows = job.current.rows;
}

template <class T, bool kAligned>
void launch(cudaStream_t stream, const Update<T>& job) {
  using Factors = Staged<T, kAligned>;
  const int64_t strips = ceil_div(job.inputs, Factors::Columns::kColumns);
  // A band needs one staging to serve all its tiles, and enough blocks to remain.
  const int64_t blocks = strips * job.outputs / (Factors::kTiles * kTileRows);
  const bool banded =
      2 * job.current.rows <= Factors::kTerms && blocks >= 8 * cuda::multiprocessor_count();
  const int tiles = banded ? Factors::kTiles : 1;
  update_tiles<T, kAligned>
      <<<strips * ceil_div(job.outputs, tiles * kTileRows), kThreads, 0, stream>>>(job, strips,
                                                                                   tiles);
}

}  // namespace

template <class T>
void update(const Context& context, const Update<T>& job) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const bool packed = cuda::is_packed<T>(
      job.inputs, {job.weight, job.compensation, job.current.inputs, job.previous.inputs});
  packed ? launch<T, true>(stream, job) : launch<T, false>(stream, job);
  const int64_t kept = std::max<int64_t>(job.current.rows * std::max(job.outputs, job.inputs), 1);
  keep_factors<<<ceil_div(kept, kThreads), kThreads, 0, stream>>>(job);
  cuda::check(cudaGetLastError());
}

TOC_INSTANTIATE_DELTA(update, Update)

}  // namespace toc::delta
