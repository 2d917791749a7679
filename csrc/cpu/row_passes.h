// A solver's passes over a tile. Each sum has a fixed order, whatever the width of the vectors.
#pragma once

#include <algorithm>
#include <functional>
#include <tuple>

#include "cpu/row_tile.h"

namespace toc::cpu {

template <class Predicate>
TOC_INLINE bool holds_for_any(int count, const Predicate& predicate) {
  int found = 0;
  for (int i = 0; i < count; ++i) found |= static_cast<int>(predicate(i));
  return found != 0;
}

// A struct of three or four numbers for each row, with each member in an array of its own.
template <class Row, class Real>
class Columns {
 public:
  Row operator[](int i) const {
    if constexpr (kMembers == 3) {
      return {members_[0][i], members_[1][i], members_[2][i]};
    } else {
      return {members_[0][i], members_[1][i], members_[2][i], members_[3][i]};
    }
  }

  void set(int i, const Row& row) {
    if constexpr (kMembers == 3) {
      const auto& [a, b, c] = row;
      std::tie(members_[0][i], members_[1][i], members_[2][i]) = std::tie(a, b, c);
    } else {
      const auto& [a, b, c, d] = row;
      std::tie(members_[0][i], members_[1][i], members_[2][i], members_[3][i]) =
          std::tie(a, b, c, d);
    }
  }

 private:
  static constexpr size_t kMembers = sizeof(Row) / sizeof(Real);

  alignas(64) Real members_[kMembers][kMostWidth];
};

// The totals of a pass, for each row.
template <class Real>
struct alignas(64) RowTotals {
  Real peaks[kMostWidth];
  Real weights[kMostWidth];
  Real slopes[kMostWidth];
};

// The searches of the rows in one strip.
template <class Solver>
class Searches {
 public:
  using Real = Solver::Real;

  Columns<typename Solver::Row, Real> rows;

  void start(const Piece& piece) {
    count_ = piece.rows;
    for (int i = 0; i < piece.width; ++i) rows.set(i, {});
    if constexpr (!Solver::kOnePass) std::fill_n(solved_, count_, false);
  }

  [[nodiscard]] bool is_solved(int i) const { return !Solver::kOnePass && solved_[i]; }

  // True when every row is solved.
  bool advance(const Solver& solver, const RowTotals<Real>& totals, int pass) {
    bool all = true;
    const int count = count_;
    for (int i = 0; i < count; ++i) {
      if (is_solved(i)) continue;
      auto row = rows[i];
      const bool solved =
          solver.advance(row, {totals.peaks[i], {totals.weights[i], totals.slopes[i]}}, pass);
      rows.set(i, row);
      if constexpr (!Solver::kOnePass) solved_[i] = solved;
      all = all && solved;
    }
    return all;
  }

 private:
  int count_ = 0;
  bool solved_[kMostWidth];
};

template <class Solver>
class Passes {
 public:
  using Real = Solver::Real;
  using Item = Solver::Item;
  using Row = Solver::Row;

  // Turns a loaded tile's weights and moves into the solver's items.
  Passes(const Solver& solver, const Piece& piece, Tile<Real>& tile)
      : solver_(solver), piece_(piece), tile_(tile) {
    const int count = piece.size();
    was_clipped_ = Solver::kClips &&
                   holds_for_any(count, [&](int i) { return solver.is_clipped(tile.weights[i]); });
    const Real* saved = was_clipped_ ? piece.read(Rows::kRemainder, tile.spare) : tile.weights;
    const auto prepare = [&](int i) {
      const Real x = tile.weights[i];
      const Item item = solver.item({x, choose(solver.is_clipped(x), saved[i], 0)}, tile.moves[i]);
      tile.weights[i] = item.x;
      tile.moves[i] = item.move;
    };
#pragma omp simd
    for (int i = 0; i < count; ++i) prepare(i);
  }

  void measure(const Searches<Solver>& searches, RowTotals<Real>& totals) const {
    if (!piece_.along) return measure_across(searches, totals);
    for (int i = 0; i < piece_.rows; ++i) {
      if (!searches.is_solved(i)) measure_along(searches.rows[i], i, totals);
    }
  }

  // Sets the tile's results, and writes any remainders. A single pass that `measured` these whole
  // rows has left their shares in the spare array, which saves an exponential.
  void finish(const Searches<Solver>& searches, bool measured) {
    const Solver solver = solver_;
    Tile<Real>& tile = tile_;
    if (Solver::kOnePass && measured) {
      for_each_item(searches, [&](const Row& row, int i, Item /*item*/) {
        tile.results[i] = solver.result(row, tile.spare[i]);
      });
    } else {
      for_each_item(searches, [&](const Row& row, int i, Item item) {
        tile.results[i] = solver.result(row, solver.share(row, item));
      });
    }
    if constexpr (Solver::kClips) {
      const auto is_lost = [&](int i) { return tile.results[i] == 0 && tile.weights[i] != 0; };
      if (!was_clipped_ && !holds_for_any(piece_.size(), is_lost)) return;
      for_each_item(searches, [&](const Row& row, int i, Item item) {
        const auto point = solver.settle(row, item, tile.results[i]);
        tile.settled[i] = point.x;
        tile.spare[i] = point.remainder;
      });
      std::copy_n(tile.settled, piece_.size(), tile.results);
      piece_.write(Rows::kRemainder, tile.spare);
    }
  }

 private:
  // Each sum is taken over runs of this many vectors, and then over the runs.
  static constexpr int kRun = 32;

  // The compiler then knows that no loop needs a tail.
  static int whole_vectors(int count) { return (count + kLanes - 1) & -kLanes; }

  static Real higher(Real peak, Real key) { return key > peak ? key : peak; }

  // Calls `function(lane, i, x, move)` on the positions from `begin` to `end` of row `index`.
  template <bool kPrefetches = false, class Function>
  void walk_along(int index, int begin, int end, const Function& function) const {
    const int start = index * piece_.length;
    alignas(64) Real padded[2][kLanes];
    for (int first = start + begin; first < start + end; first += kLanes) {
      if constexpr (kPrefetches) tile_.next.template fetch<Real>(first);
      const Real* weights = tile_.weights + first;
      const Real* moves = tile_.moves + first;
      if (const int left = start + end - first; left < kLanes) {
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) {
          padded[0][lane] = choose(lane < left, weights[lane], Item::absent().x);
          padded[1][lane] = choose(lane < left, moves[lane], Item::absent().move);
        }
        weights = padded[0];
        moves = padded[1];
      }
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        function(lane, first + lane, weights[lane], moves[lane]);
      }
    }
  }

  void measure_along(const Row row, int index, RowTotals<Real>& totals) const {
    const Solver solver = solver_;
    Real peaks[kLanes];
    std::ranges::fill(peaks, typename Solver::Totals{}.peak);
    walk_along(index, 0, piece_.length, [&](int lane, int /*i*/, Real x, Real move) {
      peaks[lane] = higher(peaks[lane], solver.key(row, {x, move}));
    });
    const Real peak = fold(peaks, higher);
    Real* shares = tile_.spare;
    double weight = 0;
    double slope = 0;
    for (int begin = 0; begin < piece_.length; begin += kRun * kLanes) {
      Real weights[kLanes] = {};
      Real slopes[kLanes] = {};
      const int end = std::min(begin + kRun * kLanes, piece_.length);
      walk_along</*kPrefetches=*/true>(index, begin, end, [&](int lane, int i, Real x, Real move) {
        const auto terms = solver.terms(row, {x, move}, peak);
        if constexpr (Solver::kOnePass) shares[i] = terms.weight;
        weights[lane] += terms.weight;
        slopes[lane] += terms.slope;
      });
      weight += fold(weights, std::plus());
      if constexpr (!Solver::kOnePass) slope += fold(slopes, std::plus());
    }
    totals.peaks[index] = peak;
    totals.weights[index] = static_cast<Real>(weight);
    totals.slopes[index] = static_cast<Real>(slope);
  }

  // Calls `function(index, i)` for the positions from `begin` to `end` of every row.
  template <class Function>
  void walk_across(int begin, int end, const Function& function) const {
    const int width = whole_vectors(piece_.width);
    for (int first = begin * width; first < end * width; first += width) {
#pragma omp simd
      for (int index = 0; index < width; ++index) function(index, first + index);
    }
  }

  void measure_across(const Searches<Solver>& searches, RowTotals<Real>& totals) const {
    const Solver solver = solver_;
    Tile<Real>& tile = tile_;
    walk_across(0, 1, [&](int index, int /*i*/) {
      totals.peaks[index] = typename Solver::Totals{}.peak;
      totals.weights[index] = totals.slopes[index] = 0;
    });
    walk_across(0, piece_.length, [&](int index, int i) {
      const Real key = solver.key(searches.rows[index], {tile.weights[i], tile.moves[i]});
      totals.peaks[index] = choose(key > totals.peaks[index], key, totals.peaks[index]);
    });
    RowTotals<Real> run;
    for (int begin = 0; begin < piece_.length; begin += kRun) {
      walk_across(0, 1, [&](int index, int /*i*/) { run.weights[index] = run.slopes[index] = 0; });
      walk_across(begin, std::min(begin + kRun, piece_.length), [&](int index, int i) {
        const auto terms = solver.terms(searches.rows[index], {tile.weights[i], tile.moves[i]},
                                        totals.peaks[index]);
        if constexpr (Solver::kOnePass) tile.spare[i] = terms.weight;
        run.weights[index] += terms.weight;
        run.slopes[index] += terms.slope;
      });
      walk_across(0, 1, [&](int index, int /*i*/) {
        totals.weights[index] += run.weights[index];
        totals.slopes[index] += run.slopes[index];
      });
    }
  }

  // Along the rows it runs past the end of each, into what the next one then overwrites.
  template <class Function>
  void for_each_item(const Searches<Solver>& searches, const Function& function) const {
    const Tile<Real>& tile = tile_;
    const auto visit = [&](const Row& row, int i) {
      function(row, i, Item{tile.weights[i], tile.moves[i]});
    };
    if (!piece_.along) {
      return walk_across(0, piece_.length,
                         [&](int index, int i) { visit(searches.rows[index], i); });
    }
    const int length = piece_.length;
    for (int index = 0; index < piece_.rows; ++index) {
      const Row row = searches.rows[index];
#pragma omp simd
      for (int i = 0; i < whole_vectors(length); ++i) visit(row, index * length + i);
    }
  }

  const Solver& solver_;
  const Piece& piece_;
  Tile<Real>& tile_;
  bool was_clipped_;
};

}  // namespace toc::cpu
