// Every kernel is launched for every evaluation and reads from the machine whether it has work, so
// the host never waits for a decision.
#include "launch/lbfgs.h"

#include <cstring>
#include <memory>

#include "cuda/reduce.cuh"

namespace toc::lbfgs {
namespace {

using cuda::kThreads;
using cuda::kWarp;

// Pairs whose products one block takes. Each such group reads the gradient again, from the L2
// cache.
constexpr int kGroup = 5;
constexpr int kGroupProducts = kGroup * kProductCount;
constexpr int kMostProductBlocks = 1600;
// On a short vector the second pass is bound by latency, so it loads many pairs before it uses one.
constexpr int kPairsInFlight = 10;
constexpr int kTeamThreads = 1024;

template <class Real>
constexpr int kWidth = 16 / sizeof(Real);

template <class T, class Real>
struct alignas(sizeof(T) * kWidth<Real>) Packed {
  T values[kWidth<Real>];
};

template <class Real, class T>
__device__ Packed<T, Real>& pack_at(T* vector, int64_t pack) {
  return reinterpret_cast<Packed<T, Real>*>(vector)[pack];
}

// Most GPUs convert to double as slowly as they multiply in it: at 1/64 of the float rate. Shifting
// a float's bits into place gives its value times 2^-896 exactly, and the other factor makes up for
// it.
template <class Real>
constexpr double kExpansion = std::is_same_v<Real, float> ? 0x1p896 : 1;

template <class Real, class Stored>
__device__ double shrunk(Stored value) {
  if constexpr (std::is_same_v<Real, float>) {
    const int bits = __float_as_int(widen(value));
    return __hiloint2double((bits >> 3) & 0x8fffffff, bits << 29);
  } else {
    return widen(value);
  }
}

struct Block {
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

// A warp for each measure.
__global__ void decide(Machine* stored, const __grid_constant__ Settings settings,
                       Scalar<double> loss, double loss_sign, Partials partials) {
  __shared__ double measures[kMeasureCount];
  const int index = threadIdx.x / kWarp;
  const auto merge = [&](double a, double b) { return merge_total<Measures>(index, a, b); };
  const double value = loss_sign * loss.get();
  double total = 0;
  for (int i = threadIdx.x % kWarp; i < partials.used; i += kWarp) {
    total = merge(total, partials.data[i * kMeasureCount + index]);
  }
  total = cuda::warp_reduce(total, merge);
  if (threadIdx.x % kWarp == 0) measures[index] = total;
  with_machine(stored, nullptr, [&](Machine& machine) {
    if (threadIdx.x == 0) machine.evaluate(settings, value, measures);
  });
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
    multiply(const __grid_constant__ Problem<Real> problem) {
  const Machine& machine = *problem.machine;
  const int count = machine.pair_count(problem.gram.capacity);
  const Sharing sharing(count, gridDim.x);
  const bool new_pair = machine.new_pair != 0;
  if ((!new_pair && machine.new_direction == 0) || blockIdx.x >= sharing.groups * sharing.stripes) {
    return;
  }
  // Counted from the newest pair, which is thus the first of group 0.
  const int first = blockIdx.x % sharing.groups * kGroup;
  const bool stores = new_pair && first == 0;
  __shared__ Stored* rows[kGroup];
  Block{}.each(kGroup, [&](int row) {
    const int age = max(count - 1 - first - row, 0);
    rows[row] = problem.history.template pair<Stored>(machine.slot(age, problem.gram.capacity),
                                                      problem.length);
  });

  const int latest = index_of(machine.latest, 1);
  const double s_factor = 1 / machine.s_scale;
  const double y_factor = 1 / machine.y_scale;
  const int64_t packs = problem.length / kWidth<Real>;
  const auto difference = [&](VectorIndex index, int64_t pack, double factor) {
    const auto now = pack_at<Real>(problem.vector(latest, index), pack);
    const auto before = pack_at<Real>(problem.vector(1 - latest, index), pack);
    Packed<Stored, Real> result;
#pragma unroll
    for (int i = 0; i < kWidth<Real>; ++i) {
      result.values[i] = to_history<Stored>(now.values[i], before.values[i], factor);
    }
    return result;
  };

  double sums[kGroupProducts] = {};
  for (int64_t pack = int64_t{blockIdx.x / sharing.groups} * kThreads + threadIdx.x; pack < packs;
       pack += int64_t{sharing.stripes} * kThreads) {
    Packed<Stored, Real> s[kGroup] = {};
    Packed<Stored, Real> y[kGroup] = {};
#pragma unroll
    for (int row = 0; row < kGroup; ++row) {
      if (first + row < count && !(stores && row == 0)) {
        s[row] = pack_at<Real>(rows[row], pack);
        y[row] = pack_at<Real>(rows[row], packs + pack);
      }
    }
    const auto g = pack_at<Real>(problem.vector(latest, kGradient), pack);
    const auto y_new = difference(kGradient, pack, y_factor);
    if (stores) {
      pack_at<Real>(rows[0], pack) = s[0] = difference(kPoint, pack, s_factor);
      pack_at<Real>(rows[0], packs + pack) = y[0] = y_new;
    }
#pragma unroll
    for (int i = 0; i < kWidth<Real>; ++i) {
      const double g_value = kExpansion<Real> * g.values[i];
      const double y_new_value = kExpansion<Real> * widen(y_new.values[i]);
#pragma unroll
      for (int row = 0; row < kGroup; ++row) {
        const double s_value = shrunk<Real>(s[row].values[i]);
        const double y_value = shrunk<Real>(y[row].values[i]);
        double* products = sums + row * kProductCount;
        products[kSg] += s_value * g_value;
        products[kYg] += y_value * g_value;
        products[kSyNew] += s_value * y_new_value;
        products[kYyNew] += y_value * y_new_value;
      }
    }
  }
  cuda::block_reduce(
      sums, [](int /*index*/, double a, double b) { return a + b; },
      [&](int index, double total) {
        problem.scratch[blockIdx.x * kGroupProducts + index] = total;
      });
}

__global__ void __launch_bounds__(kTeamThreads, 1)
    recurse(Machine* stored, const __grid_constant__ Settings settings, Gram gram,
            const double* partials, int blocks, double* mailbox) {
  // Each stage waits for the last, so the short vectors between them stay close if they fit.
  constexpr int kNear = 256;
  __shared__ double near[kProductCount + 2][kNear];
  if (gram.capacity <= kNear) {
    gram.products = reinterpret_cast<double (*)[kProductCount]>(near);
    gram.a = near[kProductCount];
    gram.c = near[kProductCount + 1];
  }
  with_machine(stored, mailbox, [&](Machine& machine) {
    if (machine.new_pair == 0 && machine.new_direction == 0) return;
    const int count = machine.pair_count(gram.capacity);
    const Sharing sharing(count, blocks);
    const auto partial = [&](int i, int stripe) {
      return partials[stripe * sharing.groups * kGroupProducts + i];
    };
    const auto done = [&](int i, double total) {
      gram.products[count - 1 - i / kProductCount][i % kProductCount] = total;
    };
    if (sharing.stripes > 16) {
      Block{}.sum_rows(
          count * kProductCount, [&](int /*i*/) { return Range{0, sharing.stripes}; }, partial,
          done);
    } else {
      Block{}.each(count * kProductCount, [&](int i) {
        double total = 0;
#pragma unroll 8
        for (int stripe = 0; stripe < sharing.stripes; ++stripe) total += partial(i, stripe);
        done(i, total);
      });
    }
    Recursion(Block{}, settings, machine, gram).run();
  });
}

// The second pass: the direction, from the gradient and every pair.
template <class Real, class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    combine(const __grid_constant__ Problem<Real> problem) {
  const Machine& machine = *problem.machine;
  if (machine.new_direction == 0) return;
  const int count = machine.pair_count(problem.gram.capacity);
  const int64_t packs = problem.length / kWidth<Real>;
  // The threads past the end repeat the last pack, since all must reach the barriers.
  const int64_t wanted = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t pack = at_most(wanted, packs - 1);

  const auto g = pack_at<Real>(problem.vector(index_of(machine.latest, 1), kGradient), pack);
  double sums[kWidth<Real>] = {};
  __shared__ Stored* rows[kThreads];
  __shared__ Term terms[kThreads];
  for (int first = 0; first < count; first += kThreads) {
    const int staged = min(count - first, kThreads);
    if (first > 0) __syncthreads();
    Block{}.each(staged, [&](int i) {
      rows[i] = problem.history.template pair<Stored>(
          machine.slot(first + i, problem.gram.capacity), problem.length);
      const Term term = problem.gram.terms[first + i];
      terms[i] = {kExpansion<Real> * term.s, kExpansion<Real> * term.y};
    });
    for (int row = 0; row < staged; row += kPairsInFlight) {
      Packed<Stored, Real> s[kPairsInFlight];
      Packed<Stored, Real> y[kPairsInFlight];
#pragma unroll
      for (int k = 0; k < kPairsInFlight; ++k) {
        if (row + k >= staged) break;
        s[k] = pack_at<Real>(rows[row + k], pack);
        y[k] = pack_at<Real>(rows[row + k], packs + pack);
      }
#pragma unroll
      for (int k = 0; k < kPairsInFlight; ++k) {
        if (row + k >= staged) break;
#pragma unroll
        for (int i = 0; i < kWidth<Real>; ++i) {
          sums[i] += terms[row + k].s * shrunk<Real>(s[k].values[i]);
          sums[i] += terms[row + k].y * shrunk<Real>(y[k].values[i]);
        }
      }
    }
  }
  Packed<Real, Real> direction;
#pragma unroll
  for (int i = 0; i < kWidth<Real>; ++i) {
    direction.values[i] = static_cast<Real>(sums[i] - machine.gamma * g.values[i]);
  }
  if (wanted < packs) pack_at<Real>(problem.vector(0, kDirection), pack) = direction;
}

// One wave of blocks, or for a long pass many, which evens out the group that also stores.
int product_blocks(int64_t tiles, int capacity) {
  const int64_t groups = ceil_div(capacity, kGroup);
  const int64_t wave = 2 * cuda::multiprocessor_count();
  const int64_t waves =
      std::clamp<int64_t>(tiles * groups / (16 * wave), 1, kMostProductBlocks / wave);
  return static_cast<int>(std::max(std::min(tiles * groups, waves * wave), groups));
}

// Host memory that a kernel can write, which spares the host a copy and its wait.
double* mailbox() {
  thread_local const std::unique_ptr<double, cudaError_t (*)(void*)> memory = [] {
    double* data = nullptr;
    cuda::check(cudaHostAlloc(&data, sizeof(Machine), cudaHostAllocPortable | cudaHostAllocMapped));
    return std::unique_ptr<double, cudaError_t (*)(void*)>(data, cudaFreeHost);
  }();
  return memory.get();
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

int64_t scratch_doubles(int capacity) {
  return std::max<int64_t>(kMostProductBlocks, ceil_div(capacity, kGroup)) * kGroupProducts;
}

template <class Real, class Stored>
void advance(const Context& context, const Problem<Real>& problem,
             const std::function<void()>& then, void* report) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const int64_t tiles = ceil_div(problem.length, kWidth<Real> * kThreads);
  const int blocks = product_blocks(tiles, problem.gram.capacity);
  decide<<<1, kMeasureCount * kWarp, 0, stream>>>(problem.machine, problem.settings, problem.loss,
                                                  problem.loss_sign, problem.measures);
  multiply<Real, Stored><<<blocks, kThreads, 0, stream>>>(problem);
  recurse<<<1, kTeamThreads, 0, stream>>>(problem.machine, problem.settings, problem.gram,
                                          problem.scratch, blocks,
                                          report != nullptr ? mailbox() : nullptr);
  Event decided(nullptr, cudaEventDestroy);
  if (report != nullptr) decided = record_event(stream);
  // A short vector gets small blocks, to spread it over the multiprocessors.
  const int threads = tiles < 64 ? kWarp : kThreads;
  const auto grid = static_cast<unsigned>(ceil_div(problem.length, kWidth<Real> * threads));
  combine<Real, Stored><<<grid, threads, 0, stream>>>(problem);
  cuda::check(cudaGetLastError());
  then();
  if (report != nullptr) {
    cuda::check(cudaEventSynchronize(decided.get()));
    std::memcpy(report, mailbox(), sizeof(Machine));
  }
}

TOC_INSTANTIATE_LBFGS()

}  // namespace toc::lbfgs
