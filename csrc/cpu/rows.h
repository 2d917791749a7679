// The CPU's row launcher. The pieces do not depend on the number of threads, so no result does.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/row_tile.h"
#include "cpu/threads.h"

namespace toc::cpu {

// The searches of the rows in one strip.
template <class Rule>
class Searches {
 public:
  void start(const Piece& piece) {
    count_ = piece.rows;
    std::fill_n(rows, piece.along ? 1 : piece.width, typename Rule::Row{});
    std::fill_n(solved_, Rule::kOnePass ? 0 : count_, false);
  }

  // True when every row is solved.
  bool advance(const Rule& rule, const Rule::Totals* totals, int pass) {
    bool all = true;
    for (int i = 0; i < count_; ++i) {
      if constexpr (Rule::kOnePass) {
        rule.advance(rows[i], totals[i], pass);
      } else {
        solved_[i] = solved_[i] || rule.advance(rows[i], totals[i], pass);
        all = all && solved_[i];
      }
    }
    return all;
  }

  Rule::Row rows[kMostWidth];

 private:
  int count_ = 0;
  bool solved_[kMostWidth] = {};
};

template <class Rule>
class RowLauncher {
 public:
  RowLauncher(const Context& context, const Rule::Options& options)
      : context_(context), options_(options) {}

  // Rows that fit a tile are read once, by one thread.
  void solve_short(std::span<const Piece> plans) const {
    struct Job {
      const Piece* plan;
      int64_t first_strip;
      int64_t end_strip;
    };
    Vector<Job> jobs;
    Vector<size_t> shares{0};  // The first job of each.
    int64_t room = kShare;
    for (const Piece& plan : plans) {
      for (int64_t strip = 0; strip < plan.strips(); strip = jobs.back().end_strip) {
        if (room <= 0) {
          shares.push_back(jobs.size());
          room = kShare;
        }
        const int64_t count = std::min(ceil_div(room, plan.size()), plan.strips() - strip);
        jobs.push_back({&plan, strip, strip + count});
        room -= count * plan.size();
      }
    }
    shares.push_back(jobs.size());
    for_each_share(context_, std::ssize(shares) - 1, [&](int64_t share) {
      Searches<Rule> searches;
      Totals totals[kMostWidth];
      for (size_t i = shares[share]; i < shares[share + 1]; ++i) {
        for (int64_t strip = jobs[i].first_strip; strip < jobs[i].end_strip; ++strip) {
          visit(jobs[i].plan->at(strip, 0), Visit::kSolve, searches, totals);
        }
      }
    });
  }

  // Longer rows are shared among the threads, and read again on each pass. They are taken a few at
  // a time, so that the later passes may find them in the cache.
  void solve_long(const Piece& plan) const {
    constexpr int64_t kPiecesAtOnce = 64;
    const int64_t at_once = ceil_div(kPiecesAtOnce, plan.parts());
    for (int64_t first = 0; first < plan.strips(); first += at_once) {
      solve_strips(plan, first, std::min(at_once, plan.strips() - first));
    }
  }

 private:
  using Totals = Rule::Totals;

  enum class Visit : uint8_t { kSolve, kFirstPass, kLaterPass, kStore };

  // One function does all that a thread does to a piece, so that the loops are compiled only once.
  [[gnu::noinline]] void visit(const Piece& piece, Visit kind, Searches<Rule>& searches,
                               Totals* totals) const {
    vectorised([&] {
      const Rule rule(options_, piece.task->per_tensor.size);
      RowTile<Rule> tile(rule, piece);
      if (kind == Visit::kSolve) searches.start(piece);
      tile.load(kind == Visit::kSolve || kind == Visit::kFirstPass);
      for (int pass = 0; kind != Visit::kStore; ++pass) {
        tile.measure(searches.rows, totals);
        if (kind != Visit::kSolve) return;
        if (searches.advance(rule, totals, pass)) break;
      }
      tile.store(searches.rows);
    });
  }

  void solve_strips(const Piece& plan, int64_t first, int64_t strips) const {
    const Rule rule(options_, plan.task->per_tensor.size);
    const int64_t parts = plan.parts();
    Vector<Searches<Rule>> searches(strips);
    for (int64_t i = 0; i < strips; ++i) searches[i].start(plan.at(first + i, 0));
    Vector<Totals> totals(strips * parts * plan.width);
    const auto visit_all = [&](Visit kind) {
      for_each_share(context_, strips * parts, [&](int64_t i) {
        visit(plan.at(first + i / parts, i % parts), kind, searches[i / parts],
              &totals[i * plan.width]);
      });
    };
    for (int pass = 0, unsolved = 1; unsolved > 0; ++pass) {
      visit_all(pass == 0 ? Visit::kFirstPass : Visit::kLaterPass);
      unsolved = 0;
      for (int64_t i = 0; i < strips; ++i) {
        Totals* of_strip = &totals[i * parts * plan.width];
        merge_parts(rule, plan, of_strip);
        unsolved += searches[i].advance(rule, of_strip, pass) ? 0 : 1;
      }
    }
    visit_all(Visit::kStore);
  }

  // Into the first part, by pairs, which keeps the rounding small.
  static void merge_parts(const Rule& rule, const Piece& plan, Totals* totals) {
    const int64_t end = plan.parts() * plan.width;
    for (int64_t gap = plan.width; gap < end; gap *= 2) {
      for (int64_t part = 0; part + gap < end; part += 2 * gap) {
        for (int64_t i = part; i < part + plan.rows; ++i) {
          totals[i] = rule.merged(totals[i], totals[i + gap]);
        }
      }
    }
  }

  const Context& context_;
  const Rule::Options& options_;
};

}  // namespace toc::cpu

namespace toc {

template <class Rule>
void for_each_row(const Context& context, const typename Rule::Options& options,
                  const Batch<Rows>& batch, const Allocate& /*allocate*/) {
  const cpu::RowLauncher<Rule> launcher(context, options);
  Vector<cpu::Piece> short_rows;
  for (const Task<Rows>& task : batch.tasks) {
    const auto plan = cpu::Piece::plan(task, batch.dims.data() + task.first_dim);
    if (plan.parts() > 1) {
      launcher.solve_long(plan);
    } else {
      short_rows.push_back(plan);
    }
  }
  launcher.solve_short(short_rows);
}

}  // namespace toc
