// The passes over L-BFGS's history, which each back end defines.
#pragma once

#include <cstdint>
#include <functional>

#include "launch/allocate.h"
#include "launch/launchers.h"
#include "rules/lbfgs/direction.h"
#include "rules/lbfgs/shards.h"
#include "rules/lbfgs/vectors.h"

namespace toc::lbfgs {

// Vectors are padded with zeros to a multiple of this, so the passes have no tails.
inline constexpr int64_t kPadding = 32;
inline constexpr int64_t kPaddingInBatch = 4;

// The history is a few allocations, so that it can grow without being copied.
struct History {
  static constexpr int kMostParts = 32;

  void* parts[kMostParts];
  int ends[kMostParts];  // One past each part's last slot.

  // A pair's s, which its y follows.
  template <class Stored>
  [[nodiscard]] TOC_INLINE Stored* pair(int slot, int64_t length) const {
    int part = 0;
    while (slot >= ends[part]) ++part;
    return static_cast<Stored*>(parts[part]) +
           2 * length * (slot - (part > 0 ? ends[part - 1] : 0));
  }

  template <class Stored>
  static History of_one_slot(const Allocate& allocate, int64_t length) {
    return {{array_of<Stored>(allocate, 2 * length)}, {1}};
  }
};

// As many operands as any rule takes. A rule without limits ignores the last ones.
struct OperandsOf {
  Strided all[11];
};

// The flat vectors and the machine of a problem, or of the first of a batch. Every array of a batch
// holds its problems one after another.
template <class Real>
struct Vectors {
  int64_t count;
  int64_t length;
  Machine* machine;
  Real* data;
  Real* limits;           // Or null.
  int64_t limits_stride;  // Zero if all problems share them.

  [[nodiscard]] TOC_INLINE Vectors at(int64_t row) const {
    return {1,
            length,
            reinterpret_cast<Machine*>(reinterpret_cast<double*>(machine) +
                                       row * Machine::kStoredDoubles),
            data + row * kVectorCount * length,
            limits + row * limits_stride,
            0};
  }

  [[nodiscard]] TOC_INLINE Real* get(int set, VectorIndex index) const {
    return data + (set * kVectorsPerSet + index) * length;
  }

  // The rules' operands for a parameter that begins at `offset` in the vectors.
  [[nodiscard]] TOC_INLINE OperandsOf to_measure(Strided param, Strided grad,
                                                 int64_t offset) const {
    const Strided point{get(0, kPoint) + offset};
    const Strided gradient{get(0, kGradient) + offset};
    return {{param,
             grad,
             point,
             {get(0, kDirection) + offset},
             point,
             gradient,
             point,
             gradient,
             limit(kLower, offset),
             limit(kUpper, offset),
             limit(kL1, offset)}};
  }

  [[nodiscard]] TOC_INLINE OperandsOf to_move(Strided param, int64_t offset) const {
    return {{param,
             {get(0, kPoint) + offset},
             {get(0, kDirection) + offset},
             {get(0, kGradient) + offset},
             limit(kLower, offset),
             limit(kUpper, offset),
             limit(kL1, offset)}};
  }

  [[nodiscard]] TOC_INLINE VectorOptions move_options() const {
    return {machine, length, 0, false};
  }

 private:
  [[nodiscard]] TOC_INLINE Strided limit(LimitIndex index, int64_t offset) const {
    return {limits == nullptr ? nullptr : limits + index * length + offset};
  }
};

template <class Real>
struct Problem {
  Settings settings;
  Scalar<double> loss;
  double sign;  // Of the loss and its gradient.
  Vectors<Real> vectors;
  Gram gram;  // Without its scratch.
  Partials measures;
  int64_t history_offset = 0;
  const double* agreed = nullptr;  // For a shard: the totals of all ranks.

  [[nodiscard]] TOC_INLINE Problem at(int64_t row) const {
    Problem one = *this;
    const int64_t pairs = row * gram.capacity;
    one.vectors = vectors.at(row);
    if (loss.as_float != nullptr) one.loss.as_float += row;
    if (loss.as_double != nullptr) one.loss.as_double += row;
    one.gram.r_inverse += 2 * pairs * gram.capacity;
    one.gram.yy += 2 * pairs * gram.capacity;
    one.gram.scales += pairs;
    one.measures.data += row * measures.used * kMeasureCount;
    one.history_offset = 2 * pairs * vectors.length;
    return one;
  }

  template <class Stored>
  [[nodiscard]] TOC_INLINE Stored* pair(const History& history, int slot) const {
    return history.pair<Stored>(slot, vectors.length) + history_offset;
  }

  [[nodiscard]] Problem with_plan(Machine* plan, int capacity) const {
    Problem planned = *this;
    planned.vectors.machine = plan;
    planned.gram.capacity = capacity;
    return planned;
  }

  [[nodiscard]] TOC_INLINE VectorOptions measure_options() const {
    return {vectors.machine, vectors.length, sign, !settings.line_search};
  }
};

// Advances the machine by the measured evaluation, carries out its plan up to the direction, and
// calls `then`. If `report` is given, the machine is copied to that host memory before the return,
// which waits for the decision but not for the direction.
template <class Real, class Stored>
void advance(const Context& context, const Problem<Real>& problem, const History& history,
             const Allocate& allocate, const std::function<void()>& then, void* report);

// Writes a shard's totals for the measured evaluation, and leaves the machine and history alone.
template <class Real, class Stored>
void survey(const Context& context, const Problem<Real>& problem, const History& history,
            const Allocate& allocate, double* totals);

// The parameters of a batch, or their gradients: one row of `width` numbers for each problem.
template <class T>
struct BatchRows {
  T* data;
  int64_t width;

  [[nodiscard]] TOC_INLINE Strided at(int64_t row) const { return {data + row * width}; }
};

template <class Rule>
TOC_INLINE Task<Rule> task_of(const OperandsOf& operands, int64_t width) {
  Task<Rule> task{};
  TOC_UNROLL
  for (size_t i = 0; i < Rule::Operands::kCount; ++i) task.data[i] = operands.all[i].data;
  task.numel = width;
  return task;
}

// Measures and advances every problem of a batch, and with `move` writes its next trial point.
template <class T, bool kLimited>
void advance_batch(const Context& context, const Problem<RealOf<T>>& problems,
                   const History& history, const Allocate& allocate, BatchRows<T> params,
                   BatchRows<T> grads, bool move);

template <class T, bool kLimited>
void move_batch(const Context& context, const Vectors<RealOf<T>>& vectors, BatchRows<T> params);

}  // namespace toc::lbfgs

#define TOC_INSTANTIATE_LBFGS_FOR(Real, Stored)                                              \
  template void advance<Real, Stored>(const Context&, const Problem<Real>&, const History&,  \
                                      const Allocate&, const std::function<void()>&, void*); \
  template void survey<Real, Stored>(const Context&, const Problem<Real>&, const History&,   \
                                     const Allocate&, double*);

#define TOC_INSTANTIATE_LBFGS()               \
  TOC_INSTANTIATE_LBFGS_FOR(float, float)     \
  TOC_INSTANTIATE_LBFGS_FOR(float, BFloat16)  \
  TOC_INSTANTIATE_LBFGS_FOR(float, Half)      \
  TOC_INSTANTIATE_LBFGS_FOR(double, double)   \
  TOC_INSTANTIATE_LBFGS_FOR(double, float)    \
  TOC_INSTANTIATE_LBFGS_FOR(double, BFloat16) \
  TOC_INSTANTIATE_LBFGS_FOR(double, Half)

#define TOC_INSTANTIATE_BATCH_FOR(T, kLimited)                                            \
  template void advance_batch<T, kLimited>(const Context&, const Problem<RealOf<T>>&,     \
                                           const History&, const Allocate&, BatchRows<T>, \
                                           BatchRows<T>, bool);                           \
  template void move_batch<T, kLimited>(const Context&, const Vectors<RealOf<T>>&, BatchRows<T>);

#define TOC_INSTANTIATE_BATCH(kLimited)         \
  TOC_INSTANTIATE_BATCH_FOR(float, kLimited)    \
  TOC_INSTANTIATE_BATCH_FOR(double, kLimited)   \
  TOC_INSTANTIATE_BATCH_FOR(BFloat16, kLimited) \
  TOC_INSTANTIATE_BATCH_FOR(Half, kLimited)
