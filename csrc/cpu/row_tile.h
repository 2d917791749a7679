// A piece of one or more rows, held as items in a buffer that stays in the cache.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "cpu/row_piece.h"
#include "cpu/seldom.h"

namespace toc::cpu {

// The loops run over groups of kRowLanes items, whose lanes are rows or else one row's elements.
template <class Rule>
class RowTile {
 public:
  using T = Rule::Stored;
  using Real = Rule::Real;
  using Row = Rule::Row;
  using Totals = Rule::Totals;

  RowTile(const Rule& rule, const Piece& piece)
      : rule_(rule), piece_(piece), memory_(scratch<Memory>()) {}

  // A piece's first load also advances the momentum.
  void load(bool first) {
    const Rule rule = rule_;
    const int count = piece_.size();
    Real* weights = memory_.weights;
    Real* moves = memory_.moves;
    const T* params = piece_.read(Rows::kParam, memory_.params);
    const Real* compensations = kIs16Bit<T> ? piece_.read(Rows::kCompensation, moves) : moves;
#pragma omp simd
    for (int i = 0; i < count; ++i) weights[i] = rule.weight(params[i], compensations[i]);

    const bool has_buffer = piece_.task->data[Rows::kBuffer] != nullptr;
    Real* directions = has_buffer ? piece_.read(Rows::kBuffer, moves) : moves;
    if (first || !has_buffer) {
      const T* grads = piece_.read(Rows::kGrad, memory_.params);
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        directions[i] = rule.descent.direction(weights[i], widen(grads[i]), directions[i]);
      }
      if (has_buffer) piece_.write(Rows::kBuffer, directions);
    }

    const Real* remainders = weights;  // Any numbers will do, as long as none is clipped.
    if constexpr (Rule::kClips) {
      was_clipped_ = holds_for_any(count, [&](int i) { return rule.is_clipped(weights[i]); });
      if (was_clipped_) remainders = piece_.read(Rows::kRemainder, memory_.extras);
    }
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      const Real saved = remainders[i];
      const auto item = rule.item({weights[i], rule.is_clipped(weights[i]) ? saved : 0},
                                  rule.descent.move(directions[i]));
      weights[i] = item.x;
      moves[i] = item.move;
    }
  }

  // Takes one pass. Both arrays have an entry for each row, and are padded to the piece's width.
  void measure(const Row* rows, Totals* totals) const {
    const Rule rule = rule_;
    for (int group = 0; group < piece_.width; group += kRowLanes) {
      const auto lane_rows = spread(rows + group);
      std::array<Real, kRowLanes> peaks;
      peaks.fill(Totals{}.peak);
      for_each_item(group, 0, piece_.depth(), [&](int lane, int /*i*/, Rule::Item item, bool exists) {
        const Real key = rule.key(lane_rows[lane], item);
        peaks[lane] = exists && key > peaks[lane] ? key : peaks[lane];
      });
      if (piece_.along) peaks.fill(fold(peaks, [](Real a, Real b) { return a > b ? a : b; }));

      // Short runs are summed in Real, and the runs in double.
      constexpr int kRun = 16;
      std::array<double, kRowLanes> weights{};
      std::array<double, kRowLanes> slopes{};
      for (int start = 0; start < piece_.depth(); start += kRun) {
        Real run_weights[kRowLanes] = {};
        Real run_slopes[kRowLanes] = {};
        for_each_item(group, start, std::min(start + kRun, piece_.depth()),
                      [&](int lane, int /*i*/, Rule::Item item, bool exists) {
                        const auto terms = rule.terms(lane_rows[lane], item, peaks[lane]);
                        run_weights[lane] += exists ? terms.weight : 0;
                        run_slopes[lane] += exists ? terms.slope : 0;
                      });
        for_each_lane([&](int lane) {
          weights[lane] += run_weights[lane];
          slopes[lane] += run_slopes[lane];
        });
      }
      const auto report = [&](int lane, double weight, double slope) {
        totals[group + lane] = {peaks[lane], {static_cast<Real>(weight), static_cast<Real>(slope)}};
      };
      if (piece_.along) {
        report(0, fold(weights, std::plus()), fold(slopes, std::plus()));
      } else {
        for_each_lane([&](int lane) { report(lane, weights[lane], slopes[lane]); });
      }
    }
  }

  void store(const Row* rows) {
    const Rule rule = rule_;
    const int count = piece_.size();
    Real* results = memory_.extras;
    for_each_row_item(rows, [&](const Row& row, int i, Rule::Item item, bool exists) {
      const Real result = rule.result(row, item);
      results[i] = exists ? result : 1;
    });
    if constexpr (Rule::kClips) {
      if (was_clipped_ || holds_for_any(count, [&](int i) { return results[i] == 0; })) {
        Real* remainders = memory_.moves;
        for_each_row_item(rows, [&](const Row& row, int i, Rule::Item item, bool /*exists*/) {
          const auto point = rule.settle(row, item, results[i]);
          results[i] = point.x;
          remainders[i] = point.remainder;
        });
        piece_.write(Rows::kRemainder, remainders);
      }
    }
    T* params = piece_.place(Rows::kParam, memory_.params);
    Real* compensations = kIs16Bit<T> ? piece_.place(Rows::kCompensation, memory_.moves) : results;
#pragma omp simd
    for (int i = 0; i < count; ++i) rule.store(results[i], params[i], compensations[i]);
    piece_.write(Rows::kParam, params);
    if constexpr (kIs16Bit<T>) piece_.write(Rows::kCompensation, compensations);
  }

 private:
  // The padding keeps the arrays out of each other's cache sets.
  static constexpr int kLength = kTileItems + 13 * kRowLanes;

  struct Memory {
    Real weights[kLength];
    Real moves[kLength];
    Real extras[kLength];
    T params[kLength];
  };

  template <class Function>
  static void for_each_lane(const Function& function) {
#pragma GCC ivdep
#pragma GCC unroll 2
    for (int lane = 0; lane < kRowLanes; ++lane) function(lane);
  }

  template <class Value, class Merge>
  static Value fold(std::array<Value, kRowLanes> values, const Merge& merge) {
    for (int i = 0; i < 8; ++i) values[i] = merge(values[i], values[i + 8]);
    for (int i = 0; i < 4; ++i) values[i] = merge(values[i], values[i + 4]);
    return merge(merge(values[0], values[2]), merge(values[1], values[3]));
  }

  // The lanes' rows, with each member in an array of its own, as vector loops want them.
  struct LaneRows {
    using Members = std::array<Real, sizeof(Row) / sizeof(Real)>;

    Real members[std::tuple_size_v<Members>][kRowLanes];

    Row operator[](int lane) const {
      Members row;
      for (size_t i = 0; i < row.size(); ++i) row[i] = members[i][lane];
      return std::bit_cast<Row>(row);
    }
  };

  [[nodiscard]] LaneRows spread(const Row* rows) const {
    LaneRows result;
    const auto set = [&](int lane, const Row& row) {
      const auto members = std::bit_cast<typename LaneRows::Members>(row);
      for (size_t i = 0; i < members.size(); ++i) result.members[i][lane] = members[i];
    };
    if (piece_.along) {
      for_each_lane([&](int lane) { set(lane, *rows); });
    } else {
      for_each_lane([&](int lane) { set(lane, rows[lane]); });
    }
    return result;
  }

  template <class Function>
  void for_each_item(int group, int begin, int end, const Function& function) const {
    const Real* weights = memory_.weights;
    const Real* moves = memory_.moves;
    const int width = piece_.width;
    for (int level = begin; level < end; ++level) {
      const int lanes = piece_.along ? piece_.length - level * width : piece_.rows - group;
      for_each_lane([&](int lane) {
        const int i = level * width + group + lane;
        function(lane, i, typename Rule::Item{weights[i], moves[i]}, lane < lanes);
      });
    }
  }

  template <class Function>
  void for_each_row_item(const Row* rows, const Function& function) const {
    for (int group = 0; group < piece_.width; group += kRowLanes) {
      const auto lane_rows = spread(rows + group);
      for_each_item(group, 0, piece_.depth(), [&](int lane, int i, Rule::Item item, bool exists) {
        function(lane_rows[lane], i, item, exists);
      });
    }
  }

  Rule rule_;
  Piece piece_;
  Memory& memory_;
  bool was_clipped_ = false;
};

}  // namespace toc::cpu
