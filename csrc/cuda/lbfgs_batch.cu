// A batch of problems: the elementwise rules over its rows, and the choice of the stages between.
#include <bit>

#include "cuda/lbfgs_team.cuh"

namespace toc::lbfgs {
namespace {

using cuda::kThreads;
using cuda::kWarp;

// Up to so many packs a team is quicker than the four long stages, and so many teams fill a GPU.
constexpr int64_t kEnoughProblems = 1024;
constexpr int64_t kShortPacks = 64;
constexpr int64_t kMostGridRows = 65535;

template <class Rule, class... Totals>
__device__ __forceinline__ void apply_to_pack(const VectorOptions& options, const Task<Rule>& task,
                                              int64_t pack, Totals&... totals) {
  using Kernel = cuda::Elementwise<Rule>;
  Kernel::apply_in_run(options, task, pack * Kernel::kWidth, totals...);
}

// `lanes` threads measure each stripe of each row. That is a power of two, and at most a warp.
template <class Rule, class T>
__global__ void __launch_bounds__(kThreads, cuda::kResidentBlocks<Rule>)
    measure_rows(const __grid_constant__ Problem<RealOf<T>> problems, BatchRows<T> params,
                 BatchRows<T> grads, int lanes) {
  const int stripes = problems.measures.used;
  const int64_t team = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes;
  const int64_t row = stripes == 1 ? team : team / stripes;
  const int lane = threadIdx.x % lanes;
  const bool active =
      row < problems.vectors.count && !problems.vectors.at(row).machine->ignores(problems.settings);
  cuda::ThreadTotals<Rule> totals;
  if (active) {
    const auto problem = problems.at(row);
    const auto task =
        task_of<Rule>(problem.vectors.to_measure(params.at(row), grads.at(row), 0), params.width);
    const int64_t packs = problem.vectors.length / kWidth<RealOf<T>>;
    for (int64_t pack = (team - row * stripes) * lanes + lane; pack < packs;
         pack += stripes * lanes) {
      apply_to_pack(problem.measure_options(), task, pack, totals);
    }
  }
  // CUB's reductions need the number of lanes when they are compiled.
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    totals.merge([&](auto own) { return __shfl_xor_sync(~0U, own, distance); });
  }
  if (!active || lane > 0) return;
#pragma unroll
  for (int i = 0; i < kMeasureCount; ++i)
    problems.measures.data[team * kMeasureCount + i] = totals[i];
}

template <class Rule, class T>
__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ Vectors<RealOf<T>> vectors, BatchRows<T> params) {
  const int64_t packs = vectors.length / kWidth<RealOf<T>>;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / packs;
  if (row >= vectors.count) return;
  const auto one = vectors.at(row);
  apply_to_pack(one.move_options(), task_of<Rule>(one.to_move(params.at(row), 0), params.width),
                index - row * packs);
}

}  // namespace

template <class T, bool kLimited>
void advance_batch(const Context& context, const Problem<RealOf<T>>& given, const History& history,
                   const Allocate& allocate, BatchRows<T> params, BatchRows<T> grads, bool move) {
  using Real = RealOf<T>;
  const int64_t count = given.vectors.count;
  const int64_t packs = given.vectors.length / kWidth<Real>;
  const bool in_teams = packs <= kShortPacks ||
                        (count >= kEnoughProblems && packs <= 4 * kShortPacks) ||
                        count > kMostGridRows;
  const auto lanes = static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(packs, kWarp)));
  const auto stripes = static_cast<int>(
      in_teams
          ? 1
          : std::min({ceil_div(packs, lanes), ceil_div(3 * kEnoughProblems, count), int64_t{512}}));
  Problem<Real> problems = given;
  problems.measures = {array_of<double>(allocate, count * stripes * kMeasureCount), stripes};
  measure_rows<typename Rules<T, Real, kLimited>::Measure>
      <<<ceil_div(count * stripes * lanes, kThreads), kThreads, 0,
         static_cast<cudaStream_t>(context.stream)>>>(problems, params, grads, lanes);

  const int capacity = problems.gram.capacity;
  if (!in_teams) {
    advance<Real, Real>(context, problems, history, allocate, [] {}, nullptr);
  } else if (packs > 32 || capacity > 32) {
    advance_in_teams<Real, 32>(context, problems, history, allocate);
  } else if (packs > 4 || capacity > 12) {
    advance_in_teams<Real, 8>(context, problems, history, allocate);
  } else {
    advance_in_teams<Real, 4>(context, problems, history, allocate);
  }
  cuda::check(cudaGetLastError());
  if (move) move_batch<T, kLimited>(context, problems.vectors, params);
}

template <class T, bool kLimited>
void move_batch(const Context& context, const Vectors<RealOf<T>>& vectors, BatchRows<T> params) {
  const int64_t packs = vectors.count * vectors.length / kWidth<RealOf<T>>;
  move_rows<typename Rules<T, RealOf<T>, kLimited>::Mover>
      <<<ceil_div(packs, kThreads), kThreads, 0, static_cast<cudaStream_t>(context.stream)>>>(
          vectors, params);
  cuda::check(cudaGetLastError());
}

TOC_INSTANTIATE_BATCH(false)
TOC_INSTANTIATE_BATCH(true)

}  // namespace toc::lbfgs
