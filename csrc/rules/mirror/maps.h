// The mirror maps. Each takes x to the dual space, adds `move` = −lr·g there, and comes back with a
// number that the storage type T can hold.
#pragma once

#include "rules/mirror/descent.h"

namespace toc::mirror {

// x − lr·g
template <class T>
struct Euclidean {
  using Real = RealOf<T>;

  TOC_INLINE explicit Euclidean(const Options<Real>& /*options*/) {}

  TOC_INLINE Real operator()(Real x, Real move) const { return limited(x + move, kLargest<T>); }
};

// x·exp(−lr·g·sign x). The size of x is clipped to the normal numbers, and the remainder is the
// logarithm of what that cut off. So a weight never reaches zero, and a zero is the user's.
template <class T>
struct Entropy {
  using Real = RealOf<T>;
  static constexpr Real kLeast = kLeastNormal<Real>;
  static constexpr Real kMost = kLargest<T>;

  TOC_INLINE explicit Entropy(const Options<Real>& /*options*/) {}

  static TOC_INLINE bool is_clipped(Real x) {
    return std::abs(x) == kLeast || std::abs(x) == kMost;
  }

  // Cheap, and true only where x is not clipped before the step or after it.
  static TOC_INLINE bool is_ordinary(Real x, Real move) {
    constexpr Real kMargin = 4096;  // Above exp(8).
    const bool inside = std::abs(x) > kLeast * kMargin && std::abs(x) < kMost / kMargin;
    return std::abs(move) < 8 && (inside || x == 0);
  }

  static TOC_INLINE Real shortcut(Real x, Real move) {
    return x * exponential(x < 0 ? -move : move);
  }

  TOC_INLINE Point<Real> operator()(Point<Real> from, Real move) const {
    const Real exponent = (from.x < 0 ? -move : move) + from.remainder;
    const Real size = std::abs(from.x) * exponential(limited(exponent, kExpRange<Real>));
    if (std::abs(exponent) < kExpRange<Real> && size > kLeast && size < kMost) {
      return {std::copysign(size, from.x), 0};
    }
    const Point<Real> to = by_logarithms(std::abs(from.x), exponent);
    return {std::copysign(to.x, from.x), to.remainder};
  }

  // size·exp(exponent), for any exponent. The logarithm costs it a digit or two.
  static TOC_INLINE Point<Real> by_logarithms(Real size, Real exponent) {
    const Real log_size = logarithm(size);
    const Real x = at_most(at_least(times_exp(Real(1), log_size + exponent), kLeast), kMost);
    const Real log_limit = x == kLeast ? logarithm(kLeast) : logarithm(kMost);
    const Real remainder = saturated(log_size - log_limit + exponent);
    return {size == 0 ? 0 : x, size != 0 && is_clipped(x) ? remainder : 0};
  }
};

// x / (1 + lr·g·x) for the log barrier, and x / (1 + lr·g) for the reverse KL divergence.
template <class T>
struct Barrier {
  using Real = RealOf<T>;
  static constexpr Real kLeast = std::is_same_v<T, Half> ? 0x1p-24F : kLeastNormal<Real>;

  bool is_log;

  TOC_INLINE explicit Barrier(const Options<Real>& o) : is_log(o.map == Map::kLogBarrier) {}

  TOC_INLINE Real operator()(Real x, Real move) const {
    const Real full = 1 - move * (is_log ? x : 1);
    // A step that would reach the pole goes half way to it.
    const Real denominator = full <= 0 ? Real(0.5) : full;
    const bool overflowed = denominator > kLargest<Real>;  // Then the 1 is negligible.
    const Real result = (overflowed ? 1 : x) / (overflowed ? -move : denominator);
    return at_most(at_least(result, kLeast), kLargest<T>);
  }
};

// Through θ = sign(x)·|x|^(p−1). That power can overflow or vanish, and going there and back would
// move x without a gradient. So the larger of θ and the move is scaled, by way of logarithms.
// Where x underflows, it is zero and the remainder is θ.
template <class T>
struct PNorm {
  using Real = RealOf<T>;

  Real power;
  Real inverse_power;

  TOC_INLINE explicit PNorm(const Options<Real>& o)
      : power(o.p_minus_one), inverse_power(1 / o.p_minus_one) {}

  static TOC_INLINE bool is_clipped(Real x) { return x == 0; }

  TOC_INLINE Point<Real> operator()(Point<Real> from, Real move) const {
    move = saturated(move + from.remainder);
    const Real log_dual = power * logarithm(std::abs(from.x));
    const Real log_move = logarithm(std::abs(move));
    const bool dual_leads = log_dual >= log_move;
    const Real ratio = exponential(at_least(-std::abs(log_dual - log_move), -kExpRange<Real>));
    const Real log_growth = log_one_plus((from.x < 0) == (move < 0) ? ratio : -ratio);
    const Real base = dual_leads ? from.x : std::copysign(Real(1), move);
    const Real x = times_exp(base, (log_growth + (dual_leads ? 0 : log_move)) * inverse_power);
    if (std::abs(x) < kLeastNormal<Real>) {
      const Real dual = times_exp(std::copysign(Real(1), from.x), log_dual);
      return {0, dual + move};
    }
    return {move == 0 ? from.x : limited(x, kLargest<T>), 0};
  }
};

// Linearised Bregman: θ = x + l1·sign(x) accumulates the moves, and x is θ shrunk by l1. While x is
// zero, the remainder is θ.
template <class T>
struct ElasticNet {
  using Real = RealOf<T>;

  Real l1;

  TOC_INLINE explicit ElasticNet(const Options<Real>& o) : l1(o.l1) {}

  static TOC_INLINE bool is_clipped(Real x) { return x == 0; }

  TOC_INLINE Point<Real> operator()(Point<Real> from, Real move) const {
    // θ = offset + moved. Kept apart, a large l1 cannot round a small x away.
    const Real offset = from.x == 0 ? from.remainder : std::copysign(l1, from.x);
    const Real moved = from.x + move;
    const Real above = moved + (offset - l1);
    const Real below = moved + (offset + l1);
    const Real x = at_least(above, Real(0)) + at_most(below, Real(0));
    return {limited(x, kLargest<T>), x == 0 ? offset + moved : 0};
  }
};

}  // namespace toc::mirror
