// A matrix product with a few samples, and its bias and activation, in one pass over the weight.
#include "cuda/strip.cuh"
#include "launch/delta.h"

namespace toc::delta {
namespace {

using cuda::kThreads;
using cuda::kWarp;
using cuda::kWarps;

constexpr int kOutputsPerWarp = 4;
// More samples leave no registers to overlap their loads, so they go through shared memory.
constexpr int kMostUnstaged = 8;

// A warp takes a few outputs for kSamples samples, and `split` warps share those outputs' columns.
// Past the last output or sample, it repeats that one.
template <class T, bool kAligned, int kSamples, int kStripsInFlight>
__global__ void __launch_bounds__(kThreads, 2)
    forward_tiles(const __grid_constant__ Forward<T> job, int64_t first_sample, int split) {
  using Real = RealOf<T>;
  using Columns = cuda::Strip<T, kAligned>;
  constexpr int kSums = kOutputsPerWarp * kSamples;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const auto first_output = [&](int of_warp) {
    return (int64_t{blockIdx.x} * kWarps + of_warp) / split * kOutputsPerWarp;
  };
  const T* weight = job.weight + at_most(first_output(warp), job.outputs - 1) * job.inputs;
  const T* input = job.input + first_sample * job.inputs;
  const int last_output = static_cast<int>(at_least<int64_t>(
      at_most<int64_t>(job.outputs - 1 - first_output(warp), kOutputsPerWarp), 0));
  const int samples = static_cast<int>(at_most<int64_t>(job.rows - first_sample, kSamples));

  constexpr bool kIsStaged = kSamples > kMostUnstaged;
  __shared__ typename Columns::template Pack<T>
      staged[2][kIsStaged ? kStripsInFlight * kSamples : 1][kWarp];
  Real sums[kOutputsPerWarp][kSamples] = {};
  constexpr int kStep = kStripsInFlight * Columns::kColumns;
  for (int64_t first = warp % split * kStep; first < job.inputs; first += split * kStep) {
    const int left = static_cast<int>(at_most<int64_t>(job.inputs - first, kStep));
    typename Columns::template Pack<T> weights[kStripsInFlight][kOutputsPerWarp];
#pragma unroll
    for (int k = 0; k < kStripsInFlight; ++k) {
#pragma unroll
      for (int r = 0; r < kOutputsPerWarp; ++r) {
        weights[k][r] =
            Columns::load(weight + min(r, last_output) * job.inputs + first + k * Columns::kColumns,
                          left - k * Columns::kColumns);
      }
    }
    const auto load_inputs = [&](int k, int s) {
      return Columns::load(input + min(s, samples - 1) * job.inputs + first + k * Columns::kColumns,
                           left - k * Columns::kColumns);
    };
    const auto own_staged = staged[first / kStep % 2];
    if constexpr (kIsStaged) {
#pragma unroll
      for (int i = 0; i < kStripsInFlight * kSamples; i += kWarps) {
        own_staged[i + warp][lane] = load_inputs(i / kSamples, i % kSamples + warp);
      }
      __syncthreads();
    }
#pragma unroll
    for (int k = 0; k < kStripsInFlight; ++k) {
#pragma unroll
      for (int s = 0; s < kSamples; ++s) {
        const auto inputs = kIsStaged ? own_staged[k * kSamples + s][lane] : load_inputs(k, s);
#pragma unroll
        for (int r = 0; r < kOutputsPerWarp; ++r) {
#pragma unroll
          for (int i = 0; i < Columns::kWidth; ++i)
            sums[r][s] += widen(weights[k][r].values[i]) * widen(inputs.values[i]);
        }
      }
    }
  }

  __shared__ Real of_warp[kWarps][kSums];
  using WarpSum = cub::WarpReduce<Real>;
  typename WarpSum::TempStorage unused;  // Empty, since it shuffles.
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const Real total = WarpSum(unused).Sum(sums[i % kOutputsPerWarp][i / kOutputsPerWarp]);
    if (lane == 0) of_warp[warp][i] = total;
  }
  __syncthreads();
  for (int i = lane; warp % split == 0 && i < kOutputsPerWarp * samples; i += kWarp) {
    Real total = 0;
    for (int part = 0; part < split; ++part) total += of_warp[warp + part][i];
    const int64_t output = first_output(warp) + i % kOutputsPerWarp;
    if (output < job.outputs) job.finish(first_sample + i / kOutputsPerWarp, output, total);
  }
}

template <class T, bool kAligned, int kSamples, int kStripsInFlight>
void launch(cudaStream_t stream, const Forward<T>& job) {
  const int64_t groups = ceil_div(job.outputs, kOutputsPerWarp);
  const int64_t steps = ceil_div(job.inputs, kStripsInFlight * cuda::Strip<T, kAligned>::kColumns);
  const int enough_warps = kSamples > kMostUnstaged ? 0 : 12 * cuda::multiprocessor_count();
  int split = 1;
  while (split < kWarps && 2 * split <= steps && groups * split < enough_warps) split *= 2;
  for (int64_t sample = 0; sample < job.rows; sample += kSamples) {
    forward_tiles<T, kAligned, kSamples, kStripsInFlight>
        <<<ceil_div(groups * split, kWarps), kThreads, 0, stream>>>(job, sample, split);
  }
}

// For more samples of another type, tensor cores are quicker, so the layer does not come here.
template <class T, bool kAligned>
void launch_for_samples(cudaStream_t stream, const Forward<T>& job) {
  if constexpr (std::is_same_v<T, float>) {
    const bool fills_gpu =
        job.outputs >= kWarps * kOutputsPerWarp * cuda::multiprocessor_count() * 3 / 4;
    // The staged kernel is quicker with narrow loads: 111 µs against 151 for 8,192² on an H100.
    if (job.rows > (kAligned ? kMostUnstaged : 1) && fills_gpu && job.inputs >= 1024) {
      return launch<T, false, 16, 2>(stream, job);
    }
    if (job.rows > 1) return launch<T, kAligned, kMostUnstaged, 2>(stream, job);
  } else if constexpr (kIs16Bit<T>) {
    if (job.rows > 1) return launch<T, kAligned, 4, 4>(stream, job);
  }
  launch<T, kAligned, 1, 4>(stream, job);
}

}  // namespace

template <class T>
void forward(const Context& context, const Forward<T>& job) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  cuda::is_packed<T>(job.inputs, {job.weight, job.input})
      ? launch_for_samples<T, true>(stream, job)
      : launch_for_samples<T, false>(stream, job);
  cuda::check(cudaGetLastError());
}

TOC_INSTANTIATE_DELTA(forward, Forward)

}  // namespace toc::delta
