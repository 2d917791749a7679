// The CPU's row launcher. The pieces do not depend on the number of threads, so no result does.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/row_passes.h"
#include "cpu/threads.h"

namespace toc::cpu {

template <class Solver>
class RowLauncher {
 public:
  using Real = Solver::Real;
  using Options = Solver::Options;
  using Load = void (*)(const Options&, const Piece&, bool first, Tile<Real>&);
  using Store = void (*)(const Options&, const Piece&, Tile<Real>&);

  RowLauncher(const Context& context, const Options& options, Load load, Store store)
      : context_(context), options_(options), load_(load), store_(store) {}

  void run(const Batch<Rows>& batch) const {
    Vector<Piece> short_rows;
    for (const Task<Rows>& task : batch.tasks) {
      const Piece plan = Piece::plan(task, batch.dims.data() + task.first_dim);
      if (plan.parts() > 1) {
        solve_long(plan);
      } else {
        short_rows.push_back(plan);
      }
    }
    solve_short(short_rows);
  }

 private:
  enum class Visit : uint8_t { kSolve, kFirstPass, kLaterPass, kStore };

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
      Searches<Solver> searches;
      RowTotals<Real> totals;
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

  [[nodiscard]] Solver solver_for(const Piece& piece) const {
    return Solver(options_, static_cast<Real>(piece.task->per_tensor.size));
  }

  // One function does all that a thread does to a piece, so that the loops are compiled only once.
  [[gnu::noinline]] void visit(const Piece& piece, Visit kind, Searches<Solver>& searches,
                               RowTotals<Real>& totals) const {
    const bool only_measures = kind == Visit::kFirstPass || kind == Visit::kLaterPass;
    Tile<Real>& tile = Tile<Real>::of_this_thread();
    load_(options_, piece, kind == Visit::kSolve || kind == Visit::kFirstPass, tile);
    vectorised([&] {
      const Solver solver = solver_for(piece);
      Passes<Solver> passes(solver, piece, tile);
      if (kind == Visit::kSolve) searches.start(piece);
      for (int pass = 0; kind != Visit::kStore; ++pass) {
        passes.measure(searches, totals);
        if (only_measures) return;
        if (searches.advance(solver, totals, pass)) break;
      }
      passes.finish(searches, kind == Visit::kSolve);
    });
    if (!only_measures) store_(options_, piece, tile);
  }

  void solve_strips(const Piece& plan, int64_t first, int64_t strips) const {
    const Solver solver = solver_for(plan);
    const int64_t parts = plan.parts();
    Vector<Searches<Solver>> searches(strips);
    for (int64_t i = 0; i < strips; ++i) searches[i].start(plan.at(first + i, 0));
    Vector<typename Solver::Totals> of_part(strips * plan.rows * parts);
    const auto of_row = [&](int64_t strip, int row) {
      return std::span(of_part).subspan((strip * plan.rows + row) * parts, parts);
    };
    const auto visit_all = [&](Visit kind) {
      for_each_share(context_, strips * parts, [&](int64_t i) {
        const Piece piece = plan.at(first + i / parts, i % parts);
        RowTotals<Real> totals{};
        visit(piece, kind, searches[i / parts], totals);
        for (int row = 0; row < piece.rows; ++row) {
          of_row(i / parts, row)[i % parts] = {totals.peaks[row],
                                               {totals.weights[row], totals.slopes[row]}};
        }
      });
    };
    for (int pass = 0, unsolved = 1; unsolved > 0; ++pass) {
      visit_all(pass == 0 ? Visit::kFirstPass : Visit::kLaterPass);
      unsolved = 0;
      for (int64_t strip = 0; strip < strips; ++strip) {
        RowTotals<Real> totals;
        for (int row = 0; row < plan.rows; ++row) {
          const auto [peak, sums] = merge_all(solver, of_row(strip, row));
          totals.peaks[row] = peak;
          totals.weights[row] = sums.weight;
          totals.slopes[row] = sums.slope;
        }
        unsolved += searches[strip].advance(solver, totals, pass) ? 0 : 1;
      }
    }
    visit_all(Visit::kStore);
  }

  // By pairs, which keeps the rounding small.
  static Solver::Totals merge_all(const Solver& solver, std::span<typename Solver::Totals> parts) {
    for (size_t gap = 1; gap < parts.size(); gap *= 2) {
      for (size_t i = 0; i + gap < parts.size(); i += 2 * gap) {
        parts[i] = merged(solver, parts[i], parts[i + gap]);
      }
    }
    return parts[0];
  }

  const Context& context_;
  const Options& options_;
  Load load_;
  Store store_;
};

}  // namespace toc::cpu

namespace toc {

template <class Rule>
void for_each_row(const Context& context, const typename Rule::Options& options,
                  const Batch<Rows>& batch, const Allocate& /*allocate*/) {
  using Storage = Rule::Storage;
  cpu::RowLauncher<typename Rule::Solver>(context, options, cpu::load_tile<Storage>,
                                          cpu::store_tile<Storage>)
      .run(batch);
}

}  // namespace toc
