// The stages from the decision to the direction in one kernel, with a few lanes for each problem.
#pragma once

#include <cooperative_groups.h>

#include "cuda/lbfgs_passes.cuh"
#include "cuda/reduce.cuh"

namespace toc::lbfgs {

constexpr int kTeamsBlock = 128;
// These fit in 96 registers. For 10,000 problems of 32 variables an H100 takes 47 µs with them, and
// 65 µs with the larger groups of the long stages, which leave room for four blocks.
constexpr int kTeamsBlocksPerSm = 5;
constexpr int kTeamGroup = 2;
constexpr int kTeamProducts = kTeamGroup * kProductCount;
constexpr int kTeamPairsInFlight = 5;
constexpr int kMachineDoubles = sizeof(Machine) / sizeof(double);

template <int kLanes>
struct Team {
  static constexpr bool kThreadPerRow = true;

  cooperative_groups::thread_block_tile<kLanes> tile =
      cooperative_groups::tiled_partition<kLanes>(cooperative_groups::this_thread_block());

  template <class Function>
  __device__ void once(const Function& function) const {
    each(1, [&](int /*i*/) { function(); });
  }

  template <class Function>
  __device__ void each(int count, const Function& function) const {
    for (int i = tile.thread_rank(); i < count; i += kLanes) function(i);
    tile.sync();
  }

  template <class RangeOf, class TermOf, class Done>
  __device__ void sum_rows(int count, const RangeOf& range_of, const TermOf& term,
                           const Done& done) const {
    each(count, [&](int i) {
      const Range range = range_of(i);
      double sum = 0;
      // All lanes start at 0, so that they read one line of a matrix together. A row without terms
      // has yet to be written.
      const int end = range.begin < range.end ? range.end : 0;
#pragma unroll 5
      for (int j = 0; j < end; ++j) {
        const double value = term(i, j);
        if (j >= range.begin) sum += value;
      }
      done(i, sum);
    });
  }
};

// Each team's shared memory is its machine, its measures and, unless `far` is given, its scratch.
template <class Real, int kLanes>
__global__ void __launch_bounds__(kTeamsBlock, kTeamsBlocksPerSm)
    advance_teams(const __grid_constant__ Problem<Real> problems, Real* pairs, int shared_stride,
                  double* far) {
  extern __shared__ double shared[];
  const int64_t row = int64_t{blockIdx.x} * (kTeamsBlock / kLanes) + threadIdx.x / kLanes;
  const Team<kLanes> team{};
  if (row >= problems.vectors.count) return;
  Problem<Real> problem = problems.at(row);
  const Vectors<Real>& vectors = problem.vectors;
  if (vectors.machine->ignores(problem.settings)) return;

  const int capacity = problem.gram.capacity;
  const int lane = team.tile.thread_rank();
  auto* stored = reinterpret_cast<double*>(vectors.machine);
  double* own = shared + threadIdx.x / kLanes * shared_stride;
  double* measures = own + kMachineDoubles;
  auto& machine = *reinterpret_cast<Machine*>(own);
  problem.gram.use_scratch(far != nullptr ? far + row * Gram::kScratchPerPair * capacity
                                          : measures + kMeasureCount);
  const double value = problem.sign * problem.loss.get();
#pragma unroll
  for (int i = 0; i < kMachineDoubles + kMeasureCount; i += kLanes) {
    const int at = min(i + lane, kMachineDoubles + kMeasureCount - 1);
    const double loaded =
        at < kMachineDoubles ? stored[at] : problem.measures.data[at - kMachineDoubles];
    if (at == i + lane) own[at] = loaded;
  }
  team.tile.sync();
  pairs += problem.history_offset;
  team.once([&] { machine.evaluate(problem.settings, value, measures); });

  const Ring ring = machine.ring(capacity);
  const auto pair = [&](int age) { return pairs + 2 * vectors.length * ring.slot(age); };
  if (machine.needs_products()) {
    const int count = machine.pair_count(capacity);
    for (int first = 0; first < count; first += kTeamGroup) {
      double sums[kTeamProducts] = {};
      multiply_group<Real, Real, kTeamGroup>(
          vectors, machine, count, first, [&](int i) { return pair(count - 1 - first - i); }, lane,
          kLanes, sums);
#pragma unroll
      for (int i = 0; i < kTeamProducts; ++i) {
        const int age = count - 1 - first - i / kProductCount;
        const double total =
            cuda::warp_reduce<kLanes>(sums[i], [](double a, double b) { return a + b; });
        if (lane == 0 && age >= 0) problem.gram.products[age][i % kProductCount] = total;
      }
    }
    team.tile.sync();
    Recursion(team, problem.settings, machine, problem.gram).run();
  }
  if (machine.new_direction != 0) {
    const int count = machine.pair_count(capacity);
    Term* terms = problem.gram.terms;
    team.each(count, [&](int i) { terms[i] = Combination<Real, Real>::expanded(terms[i]); });
    for (int64_t pack = lane; pack < vectors.length / kWidth<Real>; pack += kLanes) {
      Combination<Real, Real> direction(vectors, machine, pack);
      direction.template add<kTeamPairsInFlight>(count, pair, terms);
      direction.store(vectors, machine.gamma);
    }
  }
  team.each(kMachineDoubles, [&](int i) { stored[i] = own[i]; });
}

// The history is one part, and the measures are one row for each problem.
template <class Real, int kLanes>
void advance_in_teams(const Context& context, const Problem<Real>& problems, const History& history,
                      const Allocate& allocate) {
  constexpr int kTeams = kTeamsBlock / kLanes;
  constexpr int kMostShared = 48 * 1024 / sizeof(double) / kTeams - 1;
  const int64_t count = problems.vectors.count;
  const int64_t scratch = int64_t{Gram::kScratchPerPair} * problems.gram.capacity;
  const bool near = kMachineDoubles + kMeasureCount + scratch <= kMostShared;
  // An odd stride spreads the teams over the banks.
  const int stride = (kMachineDoubles + kMeasureCount + (near ? scratch : 0)) | 1;
  advance_teams<Real, kLanes>
      <<<ceil_div(count, kTeams), kTeamsBlock, kTeams * stride * sizeof(double),
         static_cast<cudaStream_t>(context.stream)>>>(
          problems, static_cast<Real*>(history.parts[0]), stride,
          near ? nullptr : array_of<double>(allocate, count * scratch));
}

}  // namespace toc::lbfgs
