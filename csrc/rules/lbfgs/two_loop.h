// The two-loop recursion (Nocedal, 1980), for pairs that come without their Gram matrices.
//
//   newest first:   αᵢ = sᵢᵀq / sᵢᵀyᵢ      q ← q − αᵢ·yᵢ
//   then:           q ← γ·q
//   oldest first:   q ← q + (αᵢ − yᵢᵀq / sᵢᵀyᵢ)·sᵢ
//
// Each pass over q makes one of these updates and takes the products for the next.
#pragma once

#include "rules/lbfgs/measures.h"
#include "rules/rule.h"

namespace toc::two_loop {

struct Products {
  enum : uint8_t { kAq, kAb, kAa, kBb, kSums };
  static constexpr int kTotals = kSums;
  using Maximum = double;
  static constexpr bool kIsRare = false;
};

// What the passes hand on. It starts as zeros.
struct Carry {
  double weight;
  double gamma;
};

// q ← q + weight·term, and the products of q with the next pair's vectors a and b.
template <class T>
struct Pass : Products {
  using Operands = OperandList<Update<double>, Read<T>, Read<T>, Read<T>>;
  using PerTensor = Nothing;

  struct Options {
    const Carry* carry;
    bool turns;  // From the first loop to the second.
  };

  double weight;
  double scale;

  TOC_INLINE Pass(const Options& options, const PerTensor& /*per_tensor*/)
      : weight(options.carry->weight),
        scale(options.turns && options.carry->gamma != 0 ? options.carry->gamma : 1) {}

  template <class Totals>
  TOC_INLINE void operator()(double& q, T term, T a, T b, Totals&& totals) const {
    q = scale * (q + (weight == 0 ? 0 : weight * term));  // A skipped pair may not be finite.
    totals.add(kAq, a * q);
    totals.add(kAb, double{a} * b);
    totals.add(kAa, double{a} * a);
    totals.add(kBb, double{b} * b);
  }
};

struct Pair {
  double alpha;
  double sy;  // Zero if the pair is skipped.
};

// Turns a pass's products into the next pass's weight.
struct Weigh : Products {
  Carry* carry;
  Pair* pair;
  bool first_loop;

  TOC_INLINE void operator()(const double* sums) const {
    if (first_loop) {
      const bool kept = lbfgs::has_curvature(sums[kAb], sums[kAa], sums[kBb]);
      *pair = kept ? Pair{sums[kAq] / sums[kAb], sums[kAb]} : Pair{};
      if (kept && carry->gamma == 0) carry->gamma = sums[kAb] / sums[kBb];
      carry->weight = -pair->alpha;
    } else {
      carry->weight = pair->sy == 0 ? 0 : pair->alpha - sums[kAq] / pair->sy;
    }
  }
};

}  // namespace toc::two_loop
