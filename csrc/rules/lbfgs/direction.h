// The L-BFGS direction in compact form (Byrd, Nocedal and Schnabel, 1994).
//
// With the pairs as the columns of S and Y, oldest first, R the upper triangle of SᵀY, and D its
// diagonal, the two-loop recursion's direction is
//
//   a = R⁻¹·Sᵀg      b = R⁻ᵀ·(D·a + γ·(YᵀY·a − Yᵀg))      d = −γ·g − S·b + γ·Y·a
//
// R⁻¹ is kept instead of R. A new pair adds a column to it and the oldest takes a row away, so
// every step is a matrix-vector product that a team of threads can share.
#pragma once

#include "rules/lbfgs/machine.h"

namespace toc::lbfgs {

// One pair's products with the gradient and with the newest pair's y.
enum Product : uint8_t { kSg, kYg, kSyNew, kYyNew, kProductCount };

// The direction's coefficients for one pair's stored vectors.
struct Term {
  double s;
  double y;
};

struct Gram {
  int capacity;
  // These last, and are indexed by slot. The matrices are symmetric: R⁻¹ is mirrored below its
  // diagonal.
  double* r_inverse;
  double* yy;
  Term* scales;  // What each stored vector must be multiplied with.
  // These are scratch, indexed by age.
  double (*products)[kProductCount];
  double* a;
  double* c;
  Term* terms;

  static constexpr int kScratchPerPair = kProductCount + 2 + sizeof(Term) / sizeof(double);

  // Entry `i` of the products of `count` pairs, newest pair first.
  [[nodiscard]] TOC_INLINE double& product(int count, int i) const {
    return products[count - 1 - i / kProductCount][i % kProductCount];
  }

  TOC_INLINE void use_scratch(double* scratch) {
    products = reinterpret_cast<double (*)[kProductCount]>(scratch);
    a = scratch + int64_t{capacity} * kProductCount;
    c = a + capacity;
    terms = reinterpret_cast<Term*>(c + capacity);
  }
};

// A Team is the threads of one problem. Each of its methods returns when all of them have finished:
//   once(f)                                f() on one thread
//   each(count, f)                         f(i) for every i
//   sum_rows(count, range, term, done)     done(i, Σ term(i, j) over j in range(i)) for every i
// With kThreadPerRow, neighbouring threads take neighbouring i, so the matrices are read
// transposed.
struct Range {
  int begin;
  int end;
};

template <class Team>
class Recursion {
 public:
  TOC_INLINE Recursion(const Team& team, const Settings& settings, Machine& machine,
                       const Gram& gram)
      : team_(team),
        settings_(settings),
        machine_(machine),
        gram_(gram),
        count_(machine.pair_count(gram.capacity)),
        ring_(machine.ring(gram.capacity)) {}

  // `gram.products` holds the products of the vectors as they are stored.
  TOC_INLINE void run() {
    const bool new_pair = machine_.new_pair != 0 && count_ > 0;
    const bool new_direction = machine_.new_direction != 0;
    if (!new_pair && !new_direction) return;
    unscale(new_pair);
    if (new_pair) append();
    if (new_direction) solve();
  }

 private:
  [[nodiscard]] TOC_INLINE double& at(double* matrix, int i, int j) const {
    return matrix[int64_t{ring_.slot(Team::kThreadPerRow ? j : i)} * gram_.capacity +
                  ring_.slot(Team::kThreadPerRow ? i : j)];
  }

  TOC_INLINE void unscale(bool new_pair) const {
    const double y_scale = machine_.y_scale * machine_.y_weight;
    team_.each(count_, [&](int i) {
      Term& scale = gram_.scales[ring_.slot(i)];
      if (new_pair && i == count_ - 1) scale = {machine_.s_scale, y_scale};
      double* products = gram_.products[i];
      products[kSg] *= scale.s;
      products[kYg] *= scale.y;
      products[kSyNew] *= scale.s * y_scale;
      products[kYyNew] *= scale.y * y_scale;
    });
  }

  TOC_INLINE void append() {
    const int k = count_ - 1;
    const double sy = gram_.products[k][kSyNew];
    if (!(sy > 0)) {  // Rounding to a narrow history has undone the pair's curvature.
      count_ = k;
      return team_.once([&] {
        machine_.pairs = k;
        if (k == 0) machine_.drop_history(settings_);
      });
    }
    team_.sum_rows(
        count_, [&](int i) { return Range{i, k}; },
        [&](int i, int j) { return at(gram_.r_inverse, i, j) * gram_.products[j][kSyNew]; },
        [&](int i, double sum) {
          at(gram_.r_inverse, i, k) = at(gram_.r_inverse, k, i) = (i == k ? 1 : -sum) / sy;
          at(gram_.yy, i, k) = at(gram_.yy, k, i) = gram_.products[i][kYyNew];
          if (i == k) machine_.gamma = sy / gram_.products[k][kYyNew];
        });
  }

  TOC_INLINE void solve() const {
    const double gamma = machine_.gamma;
    const auto* products = gram_.products;
    team_.sum_rows(
        count_, [&](int i) { return Range{i, count_}; },
        [&](int i, int j) { return at(gram_.r_inverse, i, j) * products[j][kSg]; },
        [&](int i, double sum) { gram_.a[i] = sum; });
    team_.sum_rows(
        count_, [&](int /*i*/) { return Range{0, count_}; },
        [&](int i, int j) { return at(gram_.yy, i, j) * gram_.a[j]; },
        [&](int i, double sum) {
          gram_.c[i] = gram_.a[i] / at(gram_.r_inverse, i, i) + gamma * (sum - products[i][kYg]);
        });
    team_.sum_rows(
        count_, [&](int i) { return Range{0, i + 1}; },
        [&](int i, int j) { return at(gram_.r_inverse, i, j) * gram_.c[j]; },
        [&](int i, double b) {
          const Term& scale = gram_.scales[ring_.slot(i)];
          gram_.terms[i] = {-b * scale.s, gamma * gram_.a[i] * scale.y};
        });
    // Since bᵀSᵀg = cᵀa, the slope g·d needs no pass over the vectors.
    team_.sum_rows(
        1, [&](int /*i*/) { return Range{0, count_}; },
        [&](int /*i*/, int j) { return gram_.a[j] * (gamma * products[j][kYg] - gram_.c[j]); },
        [&](int /*i*/, double sum) { aim(sum - gamma * machine_.grad_squares); });
  }

  TOC_INLINE void aim(double slope) const {
    if (!(slope < 0 && is_finite(slope))) {
      machine_.drop_history(settings_);
      slope = -machine_.gamma * machine_.grad_squares;
    }
    machine_.aim(settings_, slope);
  }

  const Team& team_;
  const Settings& settings_;
  Machine& machine_;
  const Gram& gram_;
  int count_;
  Ring ring_;
};

}  // namespace toc::lbfgs
