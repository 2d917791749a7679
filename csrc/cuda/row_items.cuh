// One thread's share of a row: the items that it holds, and their way in and out.
//
// They lie in shared memory, though no other thread reads them. That keeps the loops rolled and the
// registers few, and lets all of a thread's loads be in flight at once.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/prefetch.cuh"
#include "cuda/row_cursor.cuh"

namespace toc::cuda {

extern __shared__ __align__(32) char item_memory[];

template <class Rule>
class RowItems {
 public:
  using Solver = Rule::Solver;
  using T = Rule::Storage::Stored;
  using Real = Solver::Real;
  using Item = Solver::Item;

  // `row` may lie past the task's last, and the thread then holds nothing.
  __device__ RowItems(const Rule::Options& options, const Solver& solver, const Task<PlannedRows>& task,
                      const Dim<Rows::kCount>* dims, int64_t row, int lane)
      : solver_(solver), storage_(options, task.per_tensor.row.size), task_(task), plan_(task.per_tensor), lane_(lane), exists_(row < task.numel) {
    locate_row(task, dims, row, row_starts_);
  }

  // Takes the row's chunk `chunk`. Its first load also advances the momentum.
  __device__ __forceinline__ void load(int64_t chunk, bool first) {
    seek(chunk);
    const bool has_buffer = task_.data[Rows::kBuffer] != nullptr;
    const bool needs_grad = first || !has_buffer;
    stage(Rows::kParam, &staged_params(0));
    if (needs_grad) stage(Rows::kGrad, &staged_grads(0));
    if constexpr (kIs16Bit<T>) stage(Rows::kCompensation, &moves(0));
    __pipeline_commit();
    if (has_buffer) prefetch<Real>(Rows::kBuffer);
    __pipeline_wait_prior(0);

    // Most steps have neither momentum nor a clipped weight. Their loop is half as long.
    has_clipped_ = false;
    int pack = 0;
    if constexpr (!kIs16Bit<T>) {
#pragma unroll 1
      for (; !has_buffer && (pack + 1) * kRowPack <= count_; ++pack) {
        const Wide<Real> x = weights(pack);
        if (!solver_.is_ordinary(least_of(x))) break;
        Wide<Real> move = moves(pack);
        for_each_slot([&](int i) {
          move[i] = storage_.descent.move(storage_.descent.direction(x[i], move[i], 0));
        });
        moves(pack) = move;
      }
    }
    if (pack * kRowPack >= count_) return;
#pragma unroll 1
    for (auto buffer = cursor<Real>(Rows::kBuffer, pack); buffer.left > 0; buffer.advance()) {
      make_items(pack++, buffer, has_buffer, needs_grad);
    }
#pragma unroll 1
    for (int slot = count_; slot > 0 && slot % kRowPack != 0; ++slot) {
      weights(slot / kRowPack)[slot % kRowPack] = Item::absent().x;
      moves(slot / kRowPack)[slot % kRowPack] = Item::absent().move;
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
    auto to = cursor<T>(Rows::kParam, 0);
    auto kept = cursor<Real>(kIs16Bit<T> ? Rows::kCompensation : Rows::kParam, 0);
    for_each_pack([&](int pack) {
      const Wide<Real> x = weights(pack);
      const Wide<Real> move = moves(pack);
      Wide<Real> results;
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
      Wide<T> params;
      Wide<Real> compensations;
      for_each_slot([&](int i) { storage_.store(results[i], params[i], compensations[i]); });
      write(to, params);
      to.advance();
      if constexpr (kIs16Bit<T>) write(kept, compensations);
      kept.advance();
    });
  }

 private:
  template <class Value>
  struct alignas(sizeof(Value) * kRowPack) Wide {
    Value values[kRowPack];

    __device__ Value& operator[](int i) { return values[i]; }
    __device__ Value operator[](int i) const { return values[i]; }
  };

  static __device__ Wide<Real>& weights(int pack) {
    return reinterpret_cast<Wide<Real>*>(item_memory)[2 * pack * kThreads + threadIdx.x];
  }
  static __device__ Wide<Real>& moves(int pack) { return (&weights(pack))[kThreads]; }

  // The operands arrive where their items will lie. Two 16-bit packs fit in the place of one.
  static __device__ Wide<T>& staged_params(int pack) {
    return reinterpret_cast<Wide<T>&>(weights(pack));
  }
  static __device__ Wide<T>& staged_grads(int pack) {
    return (&staged_params(pack))[kIs16Bit<T> ? 1 : kThreads];
  }

  static __device__ Real least_of(const Wide<Real>& values) {
    return fmin(fmin(values[0], values[1]), fmin(values[2], values[3]));
  }

  // From the operands that were staged.
  __device__ __forceinline__ void make_items(int pack, const Cursor<Real>& buffer, bool has_buffer, bool needs_grad) {
    const Wide<T> params = staged_params(pack);
    const Wide<T> grads = staged_grads(pack);
    const Wide<Real> compensations = moves(pack);
    Wide<Real> x;
    for_each_slot([&](int i) { x[i] = storage_.weight(params[i], compensations[i]); });

    Wide<Real> directions = has_buffer ? read(buffer) : Wide<Real>{};
    if (needs_grad) {
      for_each_slot([&](int i) {
        directions[i] = storage_.descent.direction(x[i], widen(grads[i]), directions[i]);
      });
      if (has_buffer) write(buffer, directions);
    }

    Wide<Real> remainders{};
    if (any_slot([&](int i) { return solver_.is_clipped(x[i]); })) {
      if (!has_clipped_) prefetch<Real>(Rows::kRemainder);
      has_clipped_ = true;
      const Wide<Real> saved = read(cursor<Real>(Rows::kRemainder, pack));
      for_each_slot([&](int i) { remainders[i] = solver_.is_clipped(x[i]) ? saved[i] : 0; });
    }

    Wide<Real> move;
    for_each_slot([&](int i) {
      const Item item = solver_.item({x[i], remainders[i]}, storage_.descent.move(directions[i]));
      x[i] = item.x;
      move[i] = item.move;
    });
    weights(pack) = x;
    moves(pack) = move;
  }

  // Turns shares into results, and writes the remainders if the pack has a use for them.
  __device__ __forceinline__ void settle(const Solver::Row& row, int pack, Wide<Real>& results) const {
    const Wide<Real> x = weights(pack);
    for_each_slot([&](int i) { results[i] = solver_.result(row, results[i]); });
    if (!any_slot([&](int i) { return (results[i] == 0 && x[i] != 0) || solver_.is_clipped(x[i]); })) {
      return;
    }
    const Wide<Real> move = moves(pack);
    Wide<Real> remainders;
    for_each_slot([&](int i) {
      const auto point = solver_.settle(row, {x[i], move[i]}, results[i]);
      results[i] = point.x;
      remainders[i] = point.remainder;
    });
    write(cursor<Real>(Rows::kRemainder, pack), remainders);
  }

  // The lanes take turns, by the pack in a wide row and else by the element.
  __device__ void seek(int64_t chunk) {
    static_assert(kRowPack == 1 << 2);
    const int log_width = wide_ ? 2 : 0;
    const int chunk_length = plan_.packs * kRowPack << plan_.log_lanes;
    position_ = chunk * chunk_length + (lane_ << log_width);
    const auto left = static_cast<int>(at_most<int64_t>(plan_.row.size - position_, chunk_length));
    const int turns = ((left - 1) >> (plan_.log_lanes + log_width)) + 1;
    count_ = exists_ ? turns << log_width : 0;
  }

  template <class Predicate>
  static __device__ __forceinline__ bool any_slot(const Predicate& predicate) {
    bool found = false;
    for_each_slot([&](int i) { found |= predicate(i); });
    return found;
  }

  template <class Function>
  __device__ __forceinline__ void for_each_pack(const Function& function) const {
#pragma unroll 1
    for (int pack = 0; pack * kRowPack < count_; ++pack) function(pack);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_item(const Function& function) const {
    for_each_pack([&](int pack) {
      const Wide<Real> x = weights(pack);
      const Wide<Real> move = moves(pack);
      for_each_slot([&](int i) { function(Item{x[i], move[i]}); });
    });
  }

  template <class Value>
  [[nodiscard]] __device__ Cursor<Value> cursor(Rows::Role role, int pack) const {
    const int64_t position = position_ + (pack * kRowPack << plan_.log_lanes);
    return {task_, row_starts_, role, position, count_ - pack * kRowPack};
  }

  template <class Value>
  static __device__ void copy_async(Value* to, const Value* from) {
    if constexpr (sizeof(Value) < 4) {
      *to = *from;
    } else {
      constexpr size_t kPart = std::min<size_t>(sizeof(Value), 16);
#pragma unroll
      for (size_t at = 0; at < sizeof(Value); at += kPart) {
        __pipeline_memcpy_async(reinterpret_cast<char*>(to) + at,
                                reinterpret_cast<const char*>(from) + at, kPart);
      }
    }
  }

  template <class Value>
  __device__ __forceinline__ void stage(Rows::Role role, Wide<Value>* to) const {
    const auto for_each_cursor = [&](const auto& copy) {
#pragma unroll 1
      for (auto from = cursor<Value>(role, 0); from.left > 0; from.advance()) {
        copy(from);
        to += 2 * kThreads * sizeof(Real) / sizeof(Value);
      }
    };
    if (wide_) {
      for_each_cursor([&](auto from) { copy_async(to, reinterpret_cast<Wide<Value>*>(from.data)); });
    } else {
      for_each_cursor([&](auto from) {
        from.for_each_element([&](int i, Value& value) { copy_async(&(*to)[i], &value); });
      });
    }
  }

  // Eight neighbouring threads usually share a sector, or two in a wide row, so they take turns.
  template <class Value>
  __device__ __forceinline__ void prefetch(Rows::Role role) const {
    const auto from = cursor<Value>(role, 0);
#pragma unroll 1
    for (int slot = (wide_ ? threadIdx.x * kRowPack : threadIdx.x) % 8; slot < count_; slot += 8) {
      prefetch_sector(&from[slot]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Wide<Real> read(const Cursor<Real>& from) const {
    if (wide_) return *reinterpret_cast<Wide<Real>*>(from.data);
    Wide<Real> values{};
    from.for_each_element([&](int i, Real value) { values[i] = value; });
    return values;
  }

  template <class Value>
  __device__ __forceinline__ void write(const Cursor<Value>& to, const Wide<Value>& values) const {
    if (wide_) {
      *reinterpret_cast<Wide<Value>*>(to.data) = values;
    } else {
      to.for_each_element([&](int i, Value& value) { value = values[i]; });
    }
  }

  const Solver& solver_;
  const Rule::Storage storage_;
  const Task<PlannedRows>& task_;
  const PlannedRows::PerTensor& plan_;
  int lane_;
  bool exists_;
  int64_t row_starts_[Rows::kCount];
  bool wide_ = plan_.wide;
  int64_t position_ = 0;  // Of the first item, in the row.
  bool has_clipped_ = false;
  int count_ = 0;         // The slots that are filled. It may be negative.
};

}  // namespace toc::cuda
