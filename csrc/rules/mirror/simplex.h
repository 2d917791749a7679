// Mirror descent on the simplex. Each row needs one multiplier, which brings its sum to 1.
//
// A solver finds it in passes over the row. Its `Row` is the state of the search, and starts as {}.
//
//   key(row, item)              A pass takes the largest key, the peak,
//   terms(row, item, peak)      and two sums.
//   rebased(sums, from, to)     Sums that were taken below one peak, as if below a higher one.
//   advance(row, totals, pass)  Ends a pass, and is true when the search is over.
//   share(row, item)            Then the item's term in the weight of the solved row,
//   result(row, share)          and its new weight.
//
// With kOnePass, the first pass is the last. With kClips, weights have remainders, and `settle`
// gives a weight and its remainder wherever `result` is zero or the old weight was clipped.
//
// A NaN in a row reaches its sums, and from there every weight.
#pragma once

#include "rules/mirror/maps.h"

namespace toc::mirror {

template <class Real>
struct Item {
  Real x;
  Real move;

  // It pads a row, and adds nothing to the totals.
  static TOC_INLINE Item absent() { return {0, -Real(INFINITY)}; }
};

template <class Real>
struct Sums {
  Real weight;  // Of the row, at the present multiplier.
  Real slope;   // How fast that falls as the multiplier grows.
};

template <class Real>
struct Totals {
  Real peak = -kLargest<Real>;
  Sums<Real> sums{};
};

// What all solvers share.
template <class Number>
struct Solver {
  using Real = Number;
  using Options = mirror::Options<Real>;
  using Item = mirror::Item<Real>;
  using Totals = mirror::Totals<Real>;

  // Whether this weight and all above it go into their items as they are.
  static TOC_INLINE bool is_ordinary(Real x) { return x > kLeastNormal<Real>; }
};

// What the solvers that iterate share.
template <class Real>
struct Search : Solver<Real> {
  static constexpr bool kOnePass = false;
  static constexpr bool kClips = false;

  static TOC_INLINE bool is_clipped(Real /*x*/) { return false; }

  static TOC_INLINE Item<Real> item(Point<Real> from, Real move) { return {from.x, move}; }

  static TOC_INLINE Sums<Real> rebased(Sums<Real> sums, Real /*from*/, Real /*to*/) { return sums; }

  // The tolerance grows, so that rounding in the sum cannot keep a search going. What is left of
  // the error is divided out.
  static TOC_INLINE bool is_over(Real weight, int pass) {
    constexpr int kMostPasses = 200;
    const Real tolerance = std::numeric_limits<Real>::epsilon() * static_cast<Real>(2 + pass);
    return !(std::abs(weight - 1) > tolerance) || pass == kMostPasses;
  }
};

// x·exp(move) / Σ x·exp(move), in one pass and a second to write.
template <class Real>
struct Normalisation : Solver<Real> {
  static constexpr bool kOnePass = true;
  static constexpr bool kClips = true;

  struct Row {
    Real peak;
    Real inverse_sum;
    Real log_sum;
    Real least_share;  // A smaller one may have underflowed, or may give a weight that does.
  };

  TOC_INLINE Normalisation(const Options<Real>& /*options*/, Real /*length*/) {}

  static TOC_INLINE bool is_clipped(Real x) { return x == Entropy<Real>::kLeast; }

  // A zero stays zero, whatever its gradient.
  static TOC_INLINE Item<Real> item(Point<Real> from, Real move) {
    return {from.x, choose(from.x == 0, -kLargest<Real>, move + from.remainder)};
  }

  static TOC_INLINE Real key(const Row& /*row*/, Item<Real> item) { return item.move; }

  static TOC_INLINE Sums<Real> terms(const Row& /*row*/, Item<Real> item, Real peak) {
    return {item.x * scaled_exp(item.move - peak), 0};
  }

  static TOC_INLINE Sums<Real> rebased(Sums<Real> sums, Real from, Real to) {
    return {times_exp(sums.weight, from - to), 0};
  }

  static TOC_INLINE bool advance(Row& row, const Totals<Real>& totals, int /*pass*/) {
    row.peak = totals.peak;
    row.inverse_sum = 1 / totals.sums.weight;
    row.log_sum = logarithm(totals.sums.weight * (1 / exponential<kScale>(Real(0))));
    row.least_share = kLeastNormal<Real> * (2 * totals.sums.weight + kLargestTerm);
    return true;
  }

  static TOC_INLINE Real share(const Row& row, Item<Real> item) {
    return terms(row, item, row.peak).weight;
  }

  // Zero where `settle` has to find the weight.
  static TOC_INLINE Real result(const Row& row, Real share) {
    return choose(share < row.least_share, Real(0), unchecked_result(row, share));
  }

  static TOC_INLINE Real unchecked_result(const Row& row, Real share) {
    return share * row.inverse_sum;
  }

  static TOC_INLINE Point<Real> settle(const Row& row, Item<Real> item, Real result) {
    const auto point = Entropy<Real>::by_logarithms(item.x, item.move - row.peak - row.log_sum);
    return {choose(result == 0, point.x, result), choose(result == 0, point.remainder, 0)};
  }

 private:
  // The peak may belong to the least weight. Scaled up, the terms that matter are normal even then.
  static constexpr int kScale = (Format<Real>::kBias + 1) / 2;
  static constexpr Real kDepth = kExpRange<Real> + kScale * std::numbers::ln2_v<Real>;
  // Of an item at that depth or below, in least normal numbers, for a start of up to 2^30.
  static constexpr Real kLargestTerm = 0x1p32;

  static TOC_INLINE Real scaled_exp(Real exponent) {
    // The exponent is at most 0. A bias is divided out with the sum.
    return exponential<kScale, /*kRough=*/true>(limited(exponent, kDepth));
  }
};

// max(x + move − τ, 0). The row's weight is convex and piecewise linear in τ, so Newton's method
// ends at the root (Michelot, 1986).
template <class Real>
struct Projection : Search<Real> {
  // τ = high + low, so that it can cancel a large move and still resolve a small x.
  struct Row {
    Real high;
    Real low;
    Real weight;
  };

  Real length;

  TOC_INLINE Projection(const Options<Real>& /*options*/, Real row_length) : length(row_length) {}

  static TOC_INLINE bool is_ordinary(Real /*x*/) { return true; }

  static TOC_INLINE Real key(const Row& row, Item<Real> item) {
    return item.move - row.high + item.x - row.low;
  }

  static TOC_INLINE Sums<Real> terms(const Row& row, Item<Real> item, Real /*peak*/) {
    const Real height = key(row, item);
    return {choose(height < 0, Real(0), height), choose(height < 0, Real(0), 1)};
  }

  TOC_INLINE bool advance(Row& row, const Totals<Real>& totals, int pass) const {
    const Real peak = totals.peak;
    const auto [weight, count] = totals.sums;
    row.weight = weight;
    if (this->is_over(weight, pass)) return true;
    if (peak < 0 || peak > 2) {  // At the root, the peak is at most 1.
      raise(row, peak);
      raise(row, -1);
      return false;
    }
    Real step = (weight - 1) / count;
    // In the tail of a long row Newton's steps are short. Fit weight = c·peakᵏ instead.
    const bool far = weight > 4 || (weight > 0 && weight < Real(0.25));
    if (far && count < length && pass < kMostLeaps) {
      step = peak - times_exp(peak, -logarithm(weight) * weight / (count * peak));
    }
    raise(row, at_least(step, peak - 1));
    return false;
  }

  static TOC_INLINE Real share(const Row& row, Item<Real> item) {
    return terms(row, item, 0).weight;
  }

  static TOC_INLINE Real result(const Row& row, Real share) { return share / row.weight; }

 private:
  static constexpr int kMostLeaps = 8;  // Unlike Newton's steps, they are not sure to converge.

  // Knuth's sum with its rounding error.
  static TOC_INLINE void raise(Row& row, Real step) {
    const Real low = row.low + step;
    const Real high = row.high + low;
    const Real taken = high - row.high;
    row.low = (row.high - (high - taken)) + (low - taken);
    row.high = high;
  }
};

// a / (b − move + λ), where (a, b) is (1, 1/x) for the log barrier and (x, 1) for the reverse KL
// divergence. Right of the last pole there is one root, so no step needs shortening.
template <class Real>
struct BarrierMultiplier : Search<Real> {
  // λ = distance − (high + low). The root may lie within rounding of the pole, so two passes move
  // high and then low onto the pole, and the search runs on the distance from it.
  struct Row {
    Real high = 0;
    Real low = 1;
    Real distance = 1;
    Real inverse_weight = 1;
  };

  Real length;
  Real least;
  bool is_log;

  TOC_INLINE BarrierMultiplier(const Options<Real>& o, Real row_length)
      : length(row_length), least(o.least_positive), is_log(o.map == Map::kLogBarrier) {}

  static TOC_INLINE Item<Real> item(Point<Real> from, Real move) {
    return {at_least(from.x, kLeastNormal<Real>), move};
  }

  // The distance at which this item has its pole.
  [[nodiscard]] TOC_INLINE Real key(const Row& row, Item<Real> item) const {
    return item.move + row.high - reciprocal(choose(is_log, item.x, 1)) + row.low;
  }

  // The slope is multiplied by the distance, which keeps it finite.
  [[nodiscard]] TOC_INLINE Sums<Real> terms(const Row& row, Item<Real> item, Real /*peak*/) const {
    const Real inverse = reciprocal(row.distance - key(row, item));
    const Real x = choose(!is_log, item.x, 1) * inverse;
    return {x, x * (row.distance * inverse)};
  }

  TOC_INLINE bool advance(Row& row, const Totals<Real>& totals, int pass) const {
    const Real weight = totals.sums.weight;
    const Real slope = at_least(totals.sums.slope, kLeastNormal<Real>);
    row.inverse_weight = 1 / weight;
    // Before the pole is located, a distance close to it is mostly rounding.
    const bool locating = pass < 2;
    const Real from_pole = row.distance - totals.peak;
    const bool measured = !locating || from_pole > row.distance / 16;
    if (measured && this->is_over(weight, pass)) return true;

    // 1 / weight is concave and nearly linear, so Newton's method on it climbs to the root.
    Real distance = from_pole + row.distance / slope * weight * (weight - 1);
    if (!(distance > from_pole / 1024)) {
      // From the right it may cross the pole. Newton's method in 1 / distance does not.
      distance = from_pole * (slope / (slope + (1 - weight) * (row.distance / from_pole)));
    }
    if (locating) {
      distance = measured && distance > 0 ? at_most(distance, length) : 1;
      const Real pole = row.low - totals.peak;
      row.high = pass == 0 ? pole : row.high;
      row.low = pass == 0 ? 0 : pole;
    }
    row.distance = at_least(distance, is_log ? 1 : kLeastNormal<Real>);
    return false;
  }

  [[nodiscard]] TOC_INLINE Real share(const Row& row, Item<Real> item) const {
    return terms(row, item, 0).weight;
  }

  [[nodiscard]] TOC_INLINE Real result(const Row& row, Real share) const {
    return at_least(share * row.inverse_weight, least);
  }
};

template <class SolverType, class Real>
TOC_INLINE Totals<Real> merged(const SolverType& solver, Totals<Real> a, Totals<Real> b) {
  const Totals<Real> high = b.peak > a.peak ? b : a;
  const Totals<Real> low = b.peak > a.peak ? a : b;
  const Sums<Real> sums = solver.rebased(low.sums, low.peak, high.peak);
  return {high.peak, {high.sums.weight + sums.weight, high.sums.slope + sums.slope}};
}

// The way from stored weights to a solver's items, and from its results back.
template <class T>
struct Storage {
  using Stored = T;
  using Real = RealOf<T>;

  Descent<Real> descent;
  Real kept;
  Real uniform;

  TOC_INLINE Storage(const Options<Real>& o, Real length)
      : descent(o), kept(1 - o.floor), uniform(o.floor * reciprocal(length)) {}

  // Both ignore the compensation unless T has 16 bits.
  template <class Held>
  [[nodiscard]] TOC_INLINE Real weight(Held param, const Real& compensation) const {
    if constexpr (kIs16Bit<T>) {
      return descent.weight(param, compensation);
    } else {
      return descent.weight(param);
    }
  }

  template <class Held>
  TOC_INLINE void store(Real result, Held& param, Real& compensation) const {
    const Real x = kept * result + uniform;
    if constexpr (kIs16Bit<T>) {
      mirror::store(x, param, compensation);
    } else {
      mirror::store(x, param);
    }
  }
};

// The rule that `for_each_row` takes. Its halves are apart so that each can be compiled once for
// all of the other's kinds.
template <template <class> class SolverOf, class T>
struct SimplexStep {
  using Solver = SolverOf<RealOf<T>>;
  using Storage = mirror::Storage<T>;
  using Options = mirror::Options<RealOf<T>>;
};

template <class T>
using NormalisedStep = SimplexStep<Normalisation, T>;
template <class T>
using ProjectedStep = SimplexStep<Projection, T>;
template <class T>
using BarrierSimplexStep = SimplexStep<BarrierMultiplier, T>;

}  // namespace toc::mirror
