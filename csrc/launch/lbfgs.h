// The passes over L-BFGS's history, which each back end defines.
#pragma once

#include <cstdint>
#include <functional>

#include "launch/launchers.h"
#include "rules/lbfgs/direction.h"
#include "rules/lbfgs/vectors.h"

namespace toc::lbfgs {

// Vectors are padded with zeros to a multiple of this, so the passes have no tails.
inline constexpr int64_t kPadding = 32;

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
};

template <class Real>
struct Problem {
  Settings settings;
  Scalar<double> loss;
  double loss_sign;
  Machine* machine;
  Real* vectors;
  int64_t length;
  History history;
  Gram gram;
  Partials measures;
  double* scratch;  // Of scratch_doubles() numbers.

  [[nodiscard]] TOC_INLINE Real* vector(int set, VectorIndex index) const {
    return vectors + (set * kVectorsPerSet + index) * length;
  }
};

int64_t scratch_doubles(int capacity);

// Advances the machine by the measured evaluation, carries out its plan up to the direction, and
// calls `then`. If `report` is given, the machine is copied to that host memory before the return,
// which waits for the decision but not for the direction.
template <class Real, class Stored>
void advance(const Context& context, const Problem<Real>& problem,
             const std::function<void()>& then, void* report);

}  // namespace toc::lbfgs

#define TOC_INSTANTIATE_LBFGS_FOR(Real, Stored)                             \
  template void advance<Real, Stored>(const Context&, const Problem<Real>&, \
                                      const std::function<void()>&, void*);

#define TOC_INSTANTIATE_LBFGS()               \
  TOC_INSTANTIATE_LBFGS_FOR(float, float)     \
  TOC_INSTANTIATE_LBFGS_FOR(float, BFloat16)  \
  TOC_INSTANTIATE_LBFGS_FOR(float, Half)      \
  TOC_INSTANTIATE_LBFGS_FOR(double, double)   \
  TOC_INSTANTIATE_LBFGS_FOR(double, float)    \
  TOC_INSTANTIATE_LBFGS_FOR(double, BFloat16) \
  TOC_INSTANTIATE_LBFGS_FOR(double, Half)
