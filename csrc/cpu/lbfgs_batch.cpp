// A batch of problems, each through the same stages as one alone while it is in the cache.
#include <algorithm>

#include "cpu/threads.h"
#include "launch/lbfgs.h"

namespace toc::lbfgs {
namespace {

// What a problem's scalar work costs, in elements of its vectors.
constexpr int64_t kOverhead = 128;

// Calls `function(context, begin, end)` on ranges of problems. Threads share short problems among
// them, and the elements of each long one.
template <class Function>
void for_each_range(const Context& context, int64_t count, int64_t length,
                    const Function& function) {
  if (length > 2 * cpu::kShare) return function(context, 0, count);
  struct Job {
    const Function& function;
    int64_t count;
    int64_t shares;
  } job{function, count, std::min(count, ceil_div(count * (length + kOverhead), cpu::kShare / 8))};
  context.parallel_for(
      job.shares,
      [](int64_t begin, int64_t end, void* argument) {
        const auto& [function, count, shares] = *static_cast<Job*>(argument);
        const Context one_thread{.parallel_for = [](int64_t all, Context::Work work, void* data) {
          work(0, all, data);
        }};
        function(one_thread, begin * count / shares, end * count / shares);
      },
      &job);
}

// The scratch memory of one problem at a time.
class Scratch {
 public:
  double* take(int64_t count) {
    if (used_ == parts_.size()) parts_.emplace_back();
    Vector<double>& part = parts_[used_++];
    part.resize(count);
    return part.data();
  }

  void release() { used_ = 0; }

 private:
  Vector<Vector<double>> parts_;
  size_t used_ = 0;
};

template <class Rule, class T>
void move_one(const Context& context, const Vectors<RealOf<T>>& vectors, BatchRows<T> params,
              int64_t row, Batch<Rule>& batch) {
  const auto one = vectors.at(row);
  batch.tasks.assign(1, task_of<Rule>(one.to_move(params.at(row), 0), params.width));
  for_each_element(context, one.move_options(), batch);
}

}  // namespace

template <class T, bool kLimited>
void advance_batch(const Context& context, const Problem<RealOf<T>>& problems,
                   const History& history, const Allocate& /*allocate*/, BatchRows<T> params,
                   BatchRows<T> grads, bool move) {
  using Real = RealOf<T>;
  using Measure = Rules<T, Real, kLimited>::Measure;
  const Vectors<Real>& vectors = problems.vectors;
  for_each_range(
      context, vectors.count, vectors.length, [&](const Context& own, int64_t begin, int64_t end) {
        Batch<Measure> to_measure;
        Batch<typename Rules<T, Real, kLimited>::Mover> to_move;
        Scratch scratch;
        const Allocate allocate = [&](int64_t bytes) {
          return scratch.take(bytes / static_cast<int64_t>(sizeof(double)));
        };
        for (int64_t row = begin; row < end; ++row) {
          Problem<Real> problem = problems.at(row);
          if (problem.vectors.machine->ignores(problem.settings)) continue;
          scratch.release();
          problem.measures = {.data = scratch.take(kMeasureCount)};
          to_measure.tasks.assign(
              1, task_of<Measure>(problem.vectors.to_measure(params.at(row), grads.at(row), 0),
                                  params.width));
          reduce_elements(own, problem.measure_options(), to_measure, problem.measures);
          advance<Real, Real>(own, problem, history, allocate, [] {}, nullptr);
          if (move) move_one(own, vectors, params, row, to_move);
        }
      });
}

template <class T, bool kLimited>
void move_batch(const Context& context, const Vectors<RealOf<T>>& vectors, BatchRows<T> params) {
  for_each_range(context, vectors.count, vectors.length,
                 [&](const Context& own, int64_t begin, int64_t end) {
                   Batch<typename Rules<T, RealOf<T>, kLimited>::Mover> batch;
                   for (int64_t row = begin; row < end; ++row)
                     move_one(own, vectors, params, row, batch);
                 });
}

TOC_INSTANTIATE_BATCH(false)
TOC_INSTANTIATE_BATCH(true)

}  // namespace toc::lbfgs
