// The stages for long vectors, with one problem for each blockIdx.y. Every kernel is launched for
// every evaluation and reads from the machine whether it has work, so the host never waits.
#include "launch/lbfgs.h"

#include <cstring>
#include <memory>

#include "cuda/lbfgs_passes.cuh"
#include "cuda/mapped_memory.cuh"
#include "cuda/reduce.cuh"

namespace toc::lbfgs {
namespace {

using cuda::kThreads;
using cuda::kWarp;

// Pairs whose products one block takes. Each such group reads the gradient again, from the L2
// cache.
constexpr int kGroup = 5;
constexpr int kGroupProducts = kGroup * kProductCount;
// On a short vector the second pass is bound by latency, so it loads many pairs before it uses one.
constexpr int kPairsInFlight = 10;
constexpr int kMostProductBlocks = 1600;
constexpr int kTeamThreads = 1024;
constexpr int kMeasureThreads = kMeasureCount * kWarp;

struct Block {
  static constexpr bool kThreadPerRow = false;

  template <class Function>
  __device__ void once(const Function& function) const {
    each(1, [&](int /*i*/) { function(); });
  }

  template <class Function>
  __device__ void each(int count, const Function& function) const {
    for (int i = threadIdx.x; i < count; i += blockDim.x) function(i);
    __syncthreads();
  }

  // A few lanes for each row, so that a hundred rows take one round of loads.
  template <class RangeOf, class TermOf, class Done>
  __device__ void sum_rows(int count, const RangeOf& range_of, const TermOf& term,
                           const Done& done) const {
    constexpr int kLanes = 8;
    constexpr int kLoads = 8;
    const int lane = threadIdx.x % kLanes;
    for (int i = threadIdx.x / kLanes; i < count; i += blockDim.x / kLanes) {
      const Range range = range_of(i);
      double sum = 0;
      for (int first = range.begin + lane; first < range.end; first += kLoads * kLanes) {
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          // Repeating a term keeps the loads free of branches, so that they overlap.
          const int j = first + load * kLanes;
          const double value = term(i, j < range.end ? j : first);
          sum += j < range.end ? value : 0;
        }
      }
      sum = cuda::warp_reduce<kLanes>(sum, [](double a, double b) { return a + b; });
      if (lane == 0) done(i, sum);
    }
    __syncthreads();
  }
};

// Runs `function` on a copy of the machine in shared memory, where its many small steps are quick.
template <class Function>
__device__ void with_machine(Machine* stored, double* mailbox, const Function& function) {
  constexpr int kDoubles = sizeof(Machine) / sizeof(double);
  __shared__ Machine machine;
  auto* copy = reinterpret_cast<double*>(&machine);
  Block{}.each(kDoubles, [&](int i) { copy[i] = reinterpret_cast<double*>(stored)[i]; });
  function(machine);
  __syncthreads();
  if (threadIdx.x >= kDoubles) return;
  reinterpret_cast<double*>(stored)[threadIdx.x] = copy[threadIdx.x];
  if (mailbox != nullptr) mailbox[threadIdx.x] = copy[threadIdx.x];
}

template <class Real>
__global__ void __launch_bounds__(kMeasureThreads, 1)
    decide(const __grid_constant__ Problem<Real> problems) {
  const Problem<Real> problem = problems.at(blockIdx.y);
  __shared__ double measures[kMeasureCount];
  const double value = problem.sign * problem.loss.get();
  // In a batch, a problem that has ended was not measured.
  const bool ended = problem.vectors.machine->ignores(problem.settings);
  cuda::merge_partials<Measures>(ended ? Partials{} : problem.measures, measures);
  with_machine(problem.vectors.machine, nullptr, [&](Machine& machine) {
    if (threadIdx.x == 0) machine.evaluate(problem.settings, value, measures);
  });
}

// A shard's measures, and its plans for the history and for the trial's own pair.
__global__ void __launch_bounds__(kMeasureThreads, 1)
    suppose(Partials partials, const Machine* machine, double* totals, Machine* plans) {
  cuda::merge_partials<Measures>(partials, totals);
  __syncthreads();
  if (threadIdx.x < 2) plans[threadIdx.x] = supposing_accepted(*machine, totals, threadIdx.x == 1);
}

// How the blocks of `multiply` share the pairs that the history holds at present.
struct Sharing {
  int groups;
  int stripes;  // Of columns. Block stripe·groups + group takes that group's products there.

  __device__ Sharing(int count, int blocks)
      : groups((count + kGroup - 1) / kGroup), stripes(blocks / max(groups, 1)) {}
};

// The first pass: stores the new pair, and takes every pair's products with it and the gradient.
template <class Real, class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    multiply(const __grid_constant__ Problem<Real> problems,
             const __grid_constant__ History history, double* partials) {
  const Problem<Real> problem = problems.at(blockIdx.y);
  const Machine& machine = *problem.vectors.machine;
  const int count = machine.pair_count(problem.gram.capacity);
  const Sharing sharing(count, gridDim.x);
  if (!machine.needs_products() || blockIdx.x >= sharing.groups * sharing.stripes) return;
  const int first = blockIdx.x % sharing.groups * kGroup;
  __shared__ Stored* rows[kGroup];
  Block{}.each(kGroup, [&](int row) {
    const int age = max(count - 1 - first - row, 0);
    rows[row] =
        problem.template pair<Stored>(history, machine.ring(problem.gram.capacity).slot(age));
  });
  double sums[kGroupProducts] = {};
  multiply_group<Real, Stored, kGroup>(
      problem.vectors, machine, count, first, [&](int row) { return rows[row]; },
      int64_t{blockIdx.x / sharing.groups} * kThreads + threadIdx.x,
      int64_t{sharing.stripes} * kThreads, sums);
  cuda::block_reduce(
      sums, [](int /*index*/, double a, double b) { return a + b; },
      [&](int index, double total) {
        partials[(int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * kGroupProducts + index] = total;
      });
}

// Calls `done(i, total)` for each product that `multiply` has left in parts, newest pair first.
template <class Done>
__device__ void sum_products(const double* partials, int blocks, int count, const Done& done) {
  const Sharing sharing(count, blocks);
  const auto partial = [&](int i, int stripe) {
    return partials[stripe * sharing.groups * kGroupProducts + i];
  };
  if (sharing.stripes > 16) {
    return Block{}.sum_rows(
        count * kProductCount, [&](int /*i*/) { return Range{0, sharing.stripes}; }, partial, done);
  }
  Block{}.each(count * kProductCount, [&](int i) {
    double total = 0;
#pragma unroll 8
    for (int stripe = 0; stripe < sharing.stripes; ++stripe) total += partial(i, stripe);
    done(i, total);
  });
}

__global__ void __launch_bounds__(kTeamThreads, 1)
    collect(const Machine* plan, int capacity, const double* partials, int blocks, double* totals) {
  sum_products(partials, blocks, plan->pair_count(capacity),
               [&](int i, double total) { put_product(*plan, i, total, totals); });
}

// All that is left of the first pass where the ranks have agreed on the products.
template <class Real, class Stored>
__global__ void store_pair(const __grid_constant__ Problem<Real> problem,
                           const __grid_constant__ History history) {
  const Machine& machine = *problem.vectors.machine;
  const int64_t packs = problem.vectors.length / kWidth<Real>;
  const int64_t pack = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (machine.new_pair == 0 || pack >= packs) return;
  const int capacity = problem.gram.capacity;
  auto* pair = problem.template pair<Stored>(
      history, machine.ring(capacity).slot(machine.pair_count(capacity) - 1));
  const NewPair<Real, Stored> made(problem.vectors, machine);
  pack_at<Real>(pair, pack) = made.s(pack);
  pack_at<Real>(pair, packs + pack) = made.y(pack);
}

__device__ Gram with_scratch(Gram gram, double* scratch) {
  gram.use_scratch(scratch + int64_t{blockIdx.y} * Gram::kScratchPerPair * gram.capacity);
  return gram;
}

template <class Real>
__global__ void __launch_bounds__(kTeamThreads, 1)
    recurse(const __grid_constant__ Problem<Real> problems, double* scratch, const double* partials,
            int blocks, double* mailbox) {
  const Problem<Real> problem = problems.at(blockIdx.y);
  Gram gram = with_scratch(problem.gram, scratch);
  partials += int64_t{blockIdx.y} * blocks * kGroupProducts;
  // Each stage waits for the last, so the short vectors between them stay close if they fit.
  constexpr int kNear = 256;
  __shared__ double near[kProductCount + 2][kNear];
  if (gram.capacity <= kNear) {
    gram.products = reinterpret_cast<double (*)[kProductCount]>(near);
    gram.a = near[kProductCount];
    gram.c = near[kProductCount + 1];
  }
  with_machine(problem.vectors.machine, mailbox, [&](Machine& machine) {
    if (!machine.needs_products()) return;
    const int count = machine.pair_count(gram.capacity);
    const auto done = [&](int i, double total) { gram.product(count, i) = total; };
    if (problem.agreed == nullptr) {
      sum_products(partials, blocks, count, done);
    } else {
      Block{}.each(count * kProductCount,
                   [&](int i) { done(i, agreed_product(machine, i, problem.agreed)); });
    }
    Recursion(Block{}, problems.settings, machine, gram).run();
  });
}

// The second pass: the direction, from the gradient and every pair.
template <class Real, class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    combine(const __grid_constant__ Problem<Real> problems, const __grid_constant__ History history,
            double* scratch) {
  const Problem<Real> problem = problems.at(blockIdx.y);
  const Machine& machine = *problem.vectors.machine;
  if (machine.new_direction == 0) return;
  const Gram gram = with_scratch(problem.gram, scratch);
  const int count = machine.pair_count(gram.capacity);
  const int64_t packs = problem.vectors.length / kWidth<Real>;
  // The threads past the end repeat the last pack, since all must reach the barriers.
  const int64_t pack = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  Combination<Real, Stored> direction(problem.vectors, machine, at_most(pack, packs - 1));
  __shared__ Stored* rows[kThreads];
  __shared__ Term terms[kThreads];
  for (int first = 0; first < count; first += kThreads) {
    const int staged = min(count - first, kThreads);
    if (first > 0) __syncthreads();
    Block{}.each(staged, [&](int i) {
      rows[i] = problem.template pair<Stored>(history, machine.ring(gram.capacity).slot(first + i));
      terms[i] = direction.expanded(gram.terms[first + i]);
    });
    direction.template add<kPairsInFlight>(staged, [&](int row) { return rows[row]; }, terms);
  }
  if (pack < packs) direction.store(problem.vectors, machine.gamma);
}

// For each problem. In all, one wave of blocks, or for a long pass many, which evens out the group
// that also stores.
int product_blocks(int64_t problems, int64_t tiles, int capacity) {
  const int64_t groups = ceil_div(capacity, kGroup);
  const int64_t wave = 2 * cuda::multiprocessor_count();
  const int64_t waves =
      std::clamp<int64_t>(problems * tiles * groups / (16 * wave), 1, kMostProductBlocks / wave);
  return static_cast<int>(std::max(std::min(tiles * groups, waves * wave / problems), groups));
}

// A kernel writes the report here, which spares the host a copy and its wait.
double* mailbox() {
  thread_local const cuda::MappedMemory memory = cuda::allocate_mapped(sizeof(Machine));
  return static_cast<double*>(memory.get());
}

using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

Event record_event(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  cuda::check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming));
  Event event(created, cudaEventDestroy);
  cuda::check(cudaEventRecord(created, stream));
  return event;
}

}  // namespace

template <class Real, class Stored>
void advance(const Context& context, const Problem<Real>& problem, const History& history,
             const Allocate& allocate, const std::function<void()>& then, void* report) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const int64_t count = problem.vectors.count;
  const int64_t length = problem.vectors.length;
  const int64_t tiles = ceil_div(length, kWidth<Real> * kThreads);
  const int blocks = product_blocks(count, tiles, problem.gram.capacity);
  const int64_t scratch_size = count * Gram::kScratchPerPair * problem.gram.capacity;
  double* scratch = array_of<double>(allocate, scratch_size + count * blocks * kGroupProducts);
  double* partials = scratch + scratch_size;
  const auto grid = [&](int64_t each) { return dim3(each, count); };
  decide<<<grid(1), kMeasureThreads, 0, stream>>>(problem);
  if (problem.agreed == nullptr) {
    multiply<Real, Stored><<<grid(blocks), kThreads, 0, stream>>>(problem, history, partials);
  } else {
    store_pair<Real, Stored><<<grid(tiles), kThreads, 0, stream>>>(problem, history);
  }
  const int team = count > 64 ? kThreads : kTeamThreads;
  recurse<<<grid(1), team, 0, stream>>>(problem, scratch, partials, blocks,
                                        report != nullptr ? mailbox() : nullptr);
  Event decided(nullptr, cudaEventDestroy);
  if (report != nullptr) decided = record_event(stream);
  // A short vector gets small blocks, to spread it over the multiprocessors.
  const int threads = count * tiles < 64 ? kWarp : kThreads;
  combine<Real, Stored><<<grid(ceil_div(length, kWidth<Real> * threads)), threads, 0, stream>>>(
      problem, history, scratch);
  cuda::check(cudaGetLastError());
  then();
  if (report != nullptr) {
    cuda::check(cudaEventSynchronize(decided.get()));
    std::memcpy(report, mailbox(), sizeof(Machine));
  }
}

template <class Real, class Stored>
void survey(const Context& context, const Problem<Real>& problem, const History& history,
            const Allocate& allocate, double* totals) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const int64_t length = problem.vectors.length;
  auto* plans = array_of<Machine>(allocate, 2);
  suppose<<<1, kMeasureThreads, 0, stream>>>(problem.measures, problem.vectors.machine, totals,
                                             plans);
  const auto take = [&](Machine* plan, const History& pairs, int capacity) {
    const int blocks = product_blocks(1, ceil_div(length, kWidth<Real> * kThreads), capacity);
    double* partials = array_of<double>(allocate, int64_t{blocks} * kGroupProducts);
    multiply<Real, Stored>
        <<<blocks, kThreads, 0, stream>>>(problem.with_plan(plan, capacity), pairs, partials);
    collect<<<1, kTeamThreads, 0, stream>>>(plan, capacity, partials, blocks, totals);
  };
  take(plans + 1, History::of_one_slot<Stored>(allocate, length), 1);
  take(plans, history, problem.gram.capacity);
  cuda::check(cudaGetLastError());
}

TOC_INSTANTIATE_LBFGS()

}  // namespace toc::lbfgs
