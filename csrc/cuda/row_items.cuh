// One thread's share of a row, as a solver's items: how they are made, measured and written back.
#pragma once

#include "cuda/row_access.cuh"

namespace toc::cuda {

template <class Rule>
class RowItems {
 public:
  using Solver = Rule::Solver;
  using T = Rule::Storage::Stored;
  using Real = Solver::Real;
  using Item = Solver::Item;
  using Access = RowAccess<T>;

  // `row` may lie past the task's last, and the thread then holds nothing.
  __device__ RowItems(const Rule::Options& options, const Solver& solver,
                      const Task<PlannedRows>& task, const Dim<Rows::kCount>* dims, int64_t row,
                      int lane)
      : solver_(solver),
        storage_(options, task.per_tensor.row.size),
        access_(task, dims, row, lane) {}

  // Takes the row's chunk `chunk`. Its first load also advances the momentum.
  __device__ __forceinline__ void load(int64_t chunk, bool first) {
    const bool has_buffer = access_.has(Rows::kBuffer);
    const bool needs_grad = first || !has_buffer;
    access_.stage_chunk(chunk, needs_grad);
    const int count = access_.count();

    // Most steps have neither momentum nor a clipped weight. Their loop is half as long.
    has_clipped_ = false;
    int pack = 0;
    if constexpr (!kIs16Bit<T>) {
#pragma unroll 1
      for (; !has_buffer && (pack + 1) * kRowPack <= count; ++pack) {
        const RowPack<Real> x = Access::weights(pack);
        if (!solver_.is_ordinary(least_of(x))) break;
        RowPack<Real> move = Access::moves(pack);
        for_each_slot([&](int i) {
          move[i] = storage_.descent.move(storage_.descent.direction(x[i], move[i], 0));
        });
        Access::moves(pack) = move;
      }
    }
    if (pack * kRowPack >= count) return;
#pragma unroll 1
    for (auto buffer = access_.template cursor<Real>(Rows::kBuffer, pack); buffer.left > 0;
         buffer.advance()) {
      make_items(pack++, buffer, has_buffer, needs_grad);
    }
#pragma unroll 1
    for (int slot = count; slot > 0 && slot % kRowPack != 0; ++slot) {
      Access::weights(slot / kRowPack)[slot % kRowPack] = Item::absent().x;
      Access::moves(slot / kRowPack)[slot % kRowPack] = Item::absent().move;
    }
  }

  [[nodiscard]] __device__ __forceinline__ Solver::Totals measure(const Solver::Row& row) const {
    typename Solver::Totals totals;
    const auto raise = [&](Item item) { totals.peak = fmax(totals.peak, solver_.key(row, item)); };
    if constexpr (Solver::kOnePass) for_each_item(raise);  // Only its terms depend on the peak.
    for_each_item([&](Item item) {
      if constexpr (!Solver::kOnePass) raise(item);
      const auto terms = solver_.terms(row, item, totals.peak);
      totals.sums.weight += terms.weight;
      totals.sums.slope += terms.slope;
    });
    return totals;
  }

  __device__ __forceinline__ void store(const Solver::Row& row) const {
    auto to = access_.template cursor<T>(Rows::kParam, 0);
    auto kept = access_.template cursor<Real>(kIs16Bit<T> ? Rows::kCompensation : Rows::kParam, 0);
    for_each_pack([&](int pack) {
      const RowPack<Real> x = Access::weights(pack);
      const RowPack<Real> move = Access::moves(pack);
      RowPack<Real> results;
      for_each_slot([&](int i) { results[i] = solver_.share(row, {x[i], move[i]}); });
      if constexpr (Solver::kClips) {
        if (!has_clipped_ && least_of(results) >= row.least_share) {
          for_each_slot([&](int i) { results[i] = solver_.unchecked_result(row, results[i]); });
        } else {
          settle(row, pack, results);
        }
      } else {
        for_each_slot([&](int i) { results[i] = solver_.result(row, results[i]); });
      }
      RowPack<T> params;
      RowPack<Real> compensations;
      for_each_slot([&](int i) { storage_.store(results[i], params[i], compensations[i]); });
      access_.write(to, params);
      to.advance();
      if constexpr (kIs16Bit<T>) access_.write(kept, compensations);
      kept.advance();
    });
  }

 private:
  static __device__ Real least_of(const RowPack<Real>& values) {
    return fmin(fmin(values[0], values[1]), fmin(values[2], values[3]));
  }

  // From the operands that were staged.
  __device__ __forceinline__ void make_items(int pack, const Cursor<Real>& buffer, bool has_buffer,
                                             bool needs_grad) {
    const RowPack<T> params = Access::staged_params(pack);
    const RowPack<T> grads = Access::staged_grads(pack);
    const RowPack<Real> compensations = Access::moves(pack);
    RowPack<Real> x;
    for_each_slot([&](int i) { x[i] = storage_.weight(params[i], compensations[i]); });

    RowPack<Real> directions = has_buffer ? access_.read(buffer) : RowPack<Real>{};
    if (needs_grad) {
      for_each_slot([&](int i) {
        directions[i] = storage_.descent.direction(x[i], widen(grads[i]), directions[i]);
      });
      if (has_buffer) access_.write(buffer, directions);
    }

    RowPack<Real> remainders{};
    if (any_slot([&](int i) { return solver_.is_clipped(x[i]); })) {
      if (!has_clipped_) access_.prefetch(Rows::kRemainder);
      has_clipped_ = true;
      const RowPack<Real> saved =
          access_.read(access_.template cursor<Real>(Rows::kRemainder, pack));
      for_each_slot([&](int i) { remainders[i] = solver_.is_clipped(x[i]) ? saved[i] : 0; });
    }

    RowPack<Real> move;
    for_each_slot([&](int i) {
      const Item item = solver_.item({x[i], remainders[i]}, storage_.descent.move(directions[i]));
      x[i] = item.x;
      move[i] = item.move;
    });
    Access::weights(pack) = x;
    Access::moves(pack) = move;
  }

  // Turns shares into results, and writes the remainders if the pack has a use for them.
  __device__ __forceinline__ void settle(const Solver::Row& row, int pack,
                                         RowPack<Real>& results) const {
    const RowPack<Real> x = Access::weights(pack);
    for_each_slot([&](int i) { results[i] = solver_.result(row, results[i]); });
    if (!any_slot(
            [&](int i) { return (results[i] == 0 && x[i] != 0) || solver_.is_clipped(x[i]); })) {
      return;
    }
    const RowPack<Real> move = Access::moves(pack);
    RowPack<Real> remainders;
    for_each_slot([&](int i) {
      const auto point = solver_.settle(row, {x[i], move[i]}, results[i]);
      results[i] = point.x;
      remainders[i] = point.remainder;
    });
    access_.write(access_.template cursor<Real>(Rows::kRemainder, pack), remainders);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_pack(const Function& function) const {
#pragma unroll 1
    for (int pack = 0; pack * kRowPack < access_.count(); ++pack) function(pack);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_item(const Function& function) const {
    for_each_pack([&](int pack) {
      const RowPack<Real> x = Access::weights(pack);
      const RowPack<Real> move = Access::moves(pack);
      for_each_slot([&](int i) { function(Item{x[i], move[i]}); });
    });
  }

  const Solver& solver_;
  const Rule::Storage storage_;
  Access access_;
  bool has_clipped_ = false;
};

}  // namespace toc::cuda
