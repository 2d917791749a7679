// The mirror maps. Each takes x to the dual space, adds `move` = −lr·g there, and comes back with a
// number that the storage type T can hold.
#pragma once

#include "rules/mirror/descent.h"

namespace toc::mirror {

// The result of a map's shortcut.
template <class Real>
struct Attempt {
  Real x;
  bool holds;
};

// x − lr·g
template <class T>
struct Euclidean {
  using Real = RealOf<T>;
  static constexpr bool kIsCostly = false;

  TOC_INLINE explicit Euclidean(const Options<Real>& /*options*/) {}

  static TOC_INLINE Attempt<Real> shortcut(Real x, Real move) {
    return {x + move, std::abs(x + move) < kLargest<T>};
  }

  TOC_INLINE Real operator()(Real x, Real move) const { return storable<T>(x + move); }
};

// x·exp(−lr·g·sign x). The size of x is clipped to the normal numbers, and the remainder is the
// logarithm of what that cut off. So a weight never reaches zero, and a zero is the user's.
template <class T>
struct Entropy {
  using Real = RealOf<T>;
  static constexpr bool kIsCostly = true;
  static constexpr Real kLeast = kLeastNormal<Real>;
  static constexpr Real kMost = kLargest<T>;

  TOC_INLINE explicit Entropy(const Options<Real>& /*options*/) {}

  static TOC_INLINE bool is_clipped(Real x) {
    return std::abs(x) == kLeast || std::abs(x) == kMost;
  }

  // For an x that is not clipped before the step or after it.
  static TOC_INLINE Attempt<Real> shortcut(Real x, Real move) {
    constexpr Real kMargin = 4096;  // Above exp(8).
    const Real size = std::abs(x);
    const bool free = all(size > kLeast * kMargin, size < kMost / kMargin);
    return {x * exponential(outward(x, move)), all(std::abs(move) < 8, !all(!free, x != 0))};
  }

  TOC_INLINE Point<Real> operator()(Point<Real> from, Real move) const {
    const Real exponent = outward(from.x, move) + from.remainder;
    const Real size = std::abs(from.x) * exponential(limited(exponent, kExpRange<Real>));
    const bool in_range = std::abs(exponent) < kExpRange<Real> && size > kLeast && size < kMost;
    if (kBranchesPay && in_range) return {std::copysign(size, from.x), 0};
    const Point<Real> to = by_logarithms(std::abs(from.x), exponent);
    return {std::copysign(choose(in_range, size, to.x), from.x),
            choose(!in_range, to.remainder, 0)};
  }

  // size·exp(exponent), for any exponent. The logarithm costs it a digit or two.
  static TOC_INLINE Point<Real> by_logarithms(Real size, Real exponent) {
    const Real log_size = logarithm(size);
    const Real free = times_exp(Real(1), log_size + exponent);
    const Real x = choose(size != 0, between(free, kLeast, kMost), 0);
    const Real log_limit = choose(x == kLeast, logarithm(kLeast), logarithm(kMost));
    return {x, choose(is_clipped(x), saturated(log_size - log_limit + exponent), 0)};
  }

 private:
  static TOC_INLINE Real outward(Real x, Real move) { return move * std::copysign(Real(1), x); }
};

// x / (1 + lr·g·x) for the log barrier, and x / (1 + lr·g) for the reverse KL divergence.
template <class T>
struct Barrier {
  using Real = RealOf<T>;
  static constexpr bool kIsCostly = false;

  bool is_log;

  TOC_INLINE explicit Barrier(const Options<Real>& o) : is_log(o.map == Map::kLogBarrier) {}

  [[nodiscard]] TOC_INLINE Attempt<Real> shortcut(Real x, Real move) const {
    const Real moved = x / full_denominator(x, move);
    return {moved, all(kLeastPositive<T> < moved, moved < kLargest<T>)};
  }

  [[nodiscard]] TOC_INLINE Real full_denominator(Real x, Real move) const {
    return 1 - move * choose(is_log, x, 1);
  }

  TOC_INLINE Real operator()(Real x, Real move) const {
    const Real full = full_denominator(x, move);
    // A step that would reach the pole goes half way to it.
    const Real denominator = choose(full <= 0, Real(0.5), full);
    const bool fits = !(denominator > kLargest<Real>);  // If not, the 1 is negligible.
    return between(choose(fits, x, 1) / choose(fits, denominator, -move), kLeastPositive<T>,
                   kLargest<T>);
  }
};

// Through θ = sign(x)·|x|^(p−1). That power can overflow or vanish, and going there and back would
// move x without a gradient. So the larger of θ and the move is scaled, by way of logarithms.
// Where x underflows, it is zero and the remainder is θ.
template <class T>
struct PNorm {
  using Real = RealOf<T>;
  static constexpr bool kIsCostly = true;

  Real power;
  Real inverse_power;

  TOC_INLINE explicit PNorm(const Options<Real>& o)
      : power(o.p_minus_one), inverse_power(1 / o.p_minus_one) {}

  static TOC_INLINE bool is_clipped(Real x) { return x == 0; }

  // Far from the ends of the range nothing needs scaling: θ grows by the factor 1 + move / θ.
  [[nodiscard]] TOC_INLINE Attempt<Real> shortcut(Real x, Real move) const {
    if (power == 2 || power == Real(0.5)) return by_roots(x, move);
    constexpr Real kMostLog = 40;
    const Real log_dual = power * log_of_normal(std::abs(x));
    const Real ratio = std::copysign(exponential(-log_dual), x) * move;
    const Real factor = 1 + ratio;
    const Real rounded_away = ratio - (factor - 1);
    const Real exponent = (log_of_normal(std::abs(factor)) + rounded_away / factor) * inverse_power;
    const Real moved = x * std::copysign(exponential(exponent), factor);
    // A factor of zero or infinity has made the exponent NaN.
    const bool moderate = all(std::abs(log_dual) < kMostLog, std::abs(exponent) < kMostLog);
    return {moved, all(moderate, is_ordinary(x), is_ordinary(moved))};
  }

  // The same for p = 3 and p = 1.5.
  [[nodiscard]] TOC_INLINE Attempt<Real> by_roots(Real x, Real move) const {
    const Real dual = power == 2 ? x * x : std::sqrt(std::abs(x));
    const Real factor = 1 + move / std::copysign(dual, x);
    const Real growth = power == 2 ? std::sqrt(std::abs(factor)) : factor * factor;
    const Real moved = x * std::copysign(growth, factor);
    return {moved, all(is_ordinary(x), is_ordinary(dual), is_ordinary(moved))};
  }

  static TOC_INLINE bool is_ordinary(Real value) {
    return all(kLeastNormal<Real> < std::abs(value), std::abs(value) < kLargest<T>);
  }

  TOC_INLINE Point<Real> operator()(Point<Real> from, Real move) const {
    move = saturated(move + from.remainder);
    const Real log_dual = power * logarithm(std::abs(from.x));
    const Real log_move = logarithm(std::abs(move));
    const bool dual_leads = log_dual >= log_move;
    const Real ratio =
        exponential<0, /*kRough=*/true>(limited(-std::abs(log_dual - log_move), kExpRange<Real>));
    const Real dual_sign = std::copysign(Real(1), from.x);
    const Real move_sign = std::copysign(Real(1), move);
    const Real log_growth = log_one_plus(dual_sign * move_sign * ratio);
    const Real exponent = (log_growth + choose(!dual_leads, log_move, 0)) * inverse_power;
    const Real moved = times_exp(choose(dual_leads, from.x, move_sign), exponent);
    const Real x = choose(move == 0, from.x, storable<T>(moved));
    const bool underflows = std::abs(x) < kLeastNormal<Real>;
    if (kBranchesPay && !underflows) return {x, 0};
    return {choose(!underflows, x, 0),
            choose(underflows, times_exp(dual_sign, log_dual) + move, 0)};
  }
};

// Linearised Bregman: θ = x + l1·sign(x) accumulates the moves, and x is θ shrunk by l1. While x is
// zero, the remainder is θ.
template <class T>
struct ElasticNet {
  using Real = RealOf<T>;
  static constexpr bool kIsCostly = false;

  Real l1;

  TOC_INLINE explicit ElasticNet(const Options<Real>& o) : l1(o.l1) {}

  static TOC_INLINE bool is_clipped(Real x) { return x == 0; }

  // While x keeps its sign, the shrinking undoes the offset.
  static TOC_INLINE Attempt<Real> shortcut(Real x, Real move) {
    auto [moved, fits] = Euclidean<T>::shortcut(x, move);
    return {moved, all(fits, x * moved > 0)};
  }

  TOC_INLINE Point<Real> operator()(Point<Real> from, Real move) const {
    // θ = offset + moved. Kept apart, a large l1 cannot round a small x away.
    const Real offset = choose(from.x == 0, from.remainder, std::copysign(l1, from.x));
    const Real moved = from.x + move;
    const Real above = moved + (offset - l1);
    const Real below = moved + (offset + l1);
    const Real x = choose(below < 0, below, choose(above < 0, Real(0), above));
    return {storable<T>(x), choose(x == 0, offset + moved, 0)};
  }
};

}  // namespace toc::mirror
