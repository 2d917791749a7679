#include "launch/lbfgs.h"

#include <algorithm>
#include <functional>

#include "cpu/halves.h"
#include "cpu/lanes.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"

namespace toc::lbfgs {
namespace {

using cpu::kLanes;

// Columns at a time, so that their gradient stays in the L1 cache.
constexpr int kColumns = 1024;
// The columns are cut into at most so many shares, whatever the number of threads.
constexpr int64_t kMostShares = 256;

struct OneThread {
  static constexpr bool kThreadPerRow = false;

  template <class Function>
  void once(const Function& function) const {
    function();
  }

  template <class Function>
  void each(int count, const Function& function) const {
    for (int i = 0; i < count; ++i) function(i);
  }

  template <class RangeOf, class TermOf, class Done>
  void sum_rows(int count, const RangeOf& range_of, const TermOf& term, const Done& done) const {
    for (int i = 0; i < count; ++i) {
      const Range range = range_of(i);
      double sum = 0;
      for (int j = range.begin; j < range.end; ++j) sum += term(i, j);
      done(i, sum);
    }
  }
};

template <class Real, class Stored>
class Passes {
 public:
  Passes(const Context& context, const Problem<Real>& problem, const History& history)
      : context_(context),
        problem_(problem),
        history_(history),
        vectors_(problem.vectors),
        machine_(*vectors_.machine),
        latest_(index_of(machine_.latest, 1)),
        share_(ceil_div(ceil_div(vectors_.length, kMostShares), kColumns) * kColumns),
        shares_(ceil_div(vectors_.length, share_)) {}

  void multiply(const Allocate& allocate) const {
    const int64_t size = int64_t{pair_count()} * kProductCount;
    double* totals = *problem_.gram.products;
    double* partials = shares_ > 1 ? array_of<double>(allocate, shares_ * size) : totals;
    std::fill_n(partials, shares_ * size, 0.0);
    for_each_block([&](int64_t share, int64_t first, int width) {
      multiply_block(first, width, partials + share * size);
    });
    if (shares_ == 1) return;
    std::fill_n(totals, size, 0.0);
    for (int64_t share = 0; share < shares_; ++share) {
      for (int64_t i = 0; i < size; ++i) totals[i] += partials[share * size + i];
    }
  }

  // What `multiply` would have, where the ranks have agreed on the products already.
  void take_agreed() const {
    if (machine_.new_pair != 0) {
      for_each_block(
          [&](int64_t /*share*/, int64_t first, int width) { store_pair(first, width); });
    }
    for (int i = 0; i < pair_count() * kProductCount; ++i) {
      problem_.gram.product(pair_count(), i) = agreed_product(machine_, i, problem_.agreed);
    }
  }

  void combine() const {
    for_each_block(
        [&](int64_t /*share*/, int64_t first, int width) { combine_block(first, width); });
  }

 private:
  [[nodiscard]] int pair_count() const { return machine_.pair_count(problem_.gram.capacity); }

  [[nodiscard]] Stored* pair(int age) const {
    return problem_.template pair<Stored>(history_,
                                          machine_.ring(problem_.gram.capacity).slot(age));
  }

  template <class Function>
  void for_each_block(const Function& function) const {
    const auto run_share = [&](int64_t share) {
      const int64_t end = std::min((share + 1) * share_, vectors_.length);
      for (int64_t first = share * share_; first < end; first += kColumns) {
        function(share, first, static_cast<int>(std::min<int64_t>(kColumns, end - first)));
      }
    };
    cpu::for_each_share(context_, shares_, run_share);
  }

  // Calls `function(lane, i, s, y)` on a block of a pair. Meanwhile it fetches the next pair's,
  // which the processor cannot foresee.
  template <class Function>
  void walk_pair(int age, int64_t first, int width, const Function& function) const {
    const int64_t length = vectors_.length;
    const Stored* run = pair(age) + first;
    const Stored* next = width >= kLanes && age + 1 < pair_count() ? pair(age + 1) + first : run;
    const auto walk = [&](int at, int size, auto* s, auto* y) {
      const auto visit = [&](int i, int lanes) {
#pragma omp simd
        for (int lane = 0; lane < lanes; ++lane) {
          function(lane, at + i + lane, widen(s[i + lane]), widen(y[i + lane]));
        }
      };
      int i = 0;
      for (; i + kLanes <= size; i += kLanes) {
        cpu::prefetch_values(next + at + i, kLanes);
        cpu::prefetch_values(next + length + at + i, kLanes);
        visit(i, kLanes);
      }
      // Only a batch's vectors have a tail, and their padding makes it whole steps.
      for (; i < size; i += kPaddingInBatch) visit(i, kPaddingInBatch);
    };
    cpu::for_each_run(width, walk, run, run + length);
  }

  void store_pair(int64_t first, int width) const {
    for (const VectorIndex index : {kPoint, kGradient}) {
      const Real* latest = vectors_.get(latest_, index) + first;
      const Real* previous = vectors_.get(1 - latest_, index) + first;
      const double inverse_scale = 1 / (index == kPoint ? machine_.s_scale : machine_.y_scale);
      Stored* out = pair(pair_count() - 1) + index * vectors_.length + first;
#pragma omp simd
      for (int i = 0; i < width; ++i)
        out[i] = to_history<Stored>(latest[i], previous[i], inverse_scale);
    }
  }

  void multiply_block(int64_t first, int width, double* products) const {
    const int count = pair_count();
    if (count == 0) return;
    if (machine_.new_pair != 0) store_pair(first, width);
    alignas(64) double g[kColumns];
    alignas(64) double y_new[kColumns];
    const Real* gradient = vectors_.get(latest_, kGradient) + first;
    const Real* previous = vectors_.get(1 - latest_, kGradient) + first;
    const double inverse_scale = 1 / machine_.y_scale;
#pragma omp simd
    for (int i = 0; i < width; ++i) {
      g[i] = gradient[i];
      y_new[i] = widen(to_history<Stored>(gradient[i], previous[i], inverse_scale));
    }
    for (int age = 0; age < count; ++age, products += kProductCount) {
      double sg[kLanes] = {};
      double yg[kLanes] = {};
      double sy[kLanes] = {};
      double yy[kLanes] = {};
      walk_pair(age, first, width, [&](int lane, int i, double s, double y) {
        sg[lane] += s * g[i];
        yg[lane] += y * g[i];
        sy[lane] += s * y_new[i];
        yy[lane] += y * y_new[i];
      });
      products[kSg] += cpu::fold(sg, std::plus());
      products[kYg] += cpu::fold(yg, std::plus());
      products[kSyNew] += cpu::fold(sy, std::plus());
      products[kYyNew] += cpu::fold(yy, std::plus());
    }
  }

  void combine_block(int64_t first, int width) const {
    alignas(64) double sum[kColumns];
    const Real* gradient = vectors_.get(latest_, kGradient) + first;
    const double gamma = machine_.gamma;
#pragma omp simd
    for (int i = 0; i < width; ++i) sum[i] = -gamma * gradient[i];
    for (int age = 0; age < pair_count(); ++age) {
      const Term term = problem_.gram.terms[age];
      walk_pair(age, first, width, [&](int /*lane*/, int i, double s, double y) {
        sum[i] += term.s * s + term.y * y;
      });
    }
    Real* direction = vectors_.get(0, kDirection) + first;
#pragma omp simd
    for (int i = 0; i < width; ++i) direction[i] = static_cast<Real>(sum[i]);
  }

  const Context& context_;
  const Problem<Real>& problem_;
  const History& history_;
  const Vectors<Real>& vectors_;
  const Machine& machine_;
  int latest_;
  int64_t share_;
  int64_t shares_;
};

}  // namespace

template <class Real, class Stored>
void advance(const Context& context, const Problem<Real>& problem, const History& history,
             const Allocate& allocate, const std::function<void()>& then, void* report) {
  Machine& machine = *problem.vectors.machine;
  Problem<Real> working = problem;
  working.gram.use_scratch(
      array_of<double>(allocate, int64_t{Gram::kScratchPerPair} * problem.gram.capacity));
  machine.evaluate(problem.settings, problem.sign * problem.loss.get(), problem.measures.data);
  const Passes<Real, Stored> passes(context, working, history);
  if (machine.needs_products()) {
    problem.agreed != nullptr ? passes.take_agreed() : passes.multiply(allocate);
  }
  Recursion(OneThread{}, problem.settings, machine, working.gram).run();
  if (machine.new_direction != 0) passes.combine();
  then();
  if (report != nullptr) std::memcpy(report, &machine, sizeof(Machine));
}

template <class Real, class Stored>
void survey(const Context& context, const Problem<Real>& problem, const History& history,
            const Allocate& allocate, double* totals) {
  std::copy_n(problem.measures.data, kMeasureCount, totals);
  auto* scratch =
      array_of<double>(allocate, int64_t{Gram::kScratchPerPair} * problem.gram.capacity);
  const auto take = [&](bool own_pair, const History& pairs, int capacity) {
    Machine plan = supposing_accepted(*problem.vectors.machine, totals, own_pair);
    Problem<Real> planned = problem.with_plan(&plan, capacity);
    planned.gram.use_scratch(scratch);
    Passes<Real, Stored>(context, planned, pairs).multiply(allocate);
    const int count = plan.pair_count(capacity);
    for (int i = 0; i < count * kProductCount; ++i) {
      put_product(plan, i, planned.gram.product(count, i), totals);
    }
  };
  take(true, History::of_one_slot<Stored>(allocate, problem.vectors.length), 1);
  take(false, history, problem.gram.capacity);
}

TOC_INSTANTIATE_LBFGS()

}  // namespace toc::lbfgs
