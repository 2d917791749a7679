// One thread's share of a row: the items that it holds in registers, and their way in and out.
#pragma once

#include "cuda/row_plan.cuh"

namespace toc::cuda {

template <class Rule, int kSlots>
class RowItems {
 public:
  using T = Rule::Stored;
  using Real = Rule::Real;

  // `row` may lie past the task's last, and the thread then holds nothing.
  __device__ RowItems(const Rule& rule, const Task<PlannedRows>& task,
                      const Dim<Rows::kCount>* dims, int64_t row, int lane)
      : rule_(rule), task_(task), plan_(task.per_tensor), lane_(lane), exists_(row < task.numel) {
    locate_row(task, dims, row, row_starts_);
  }

  // Takes the row's chunk `chunk`. Its first load also advances the momentum.
  __device__ __forceinline__ void load(int64_t chunk, bool first) {
    seek(chunk);
    const bool has_buffer = task_.data[Rows::kBuffer] != nullptr;
    Wide<T> params[kPacks];
    Wide<T> grads[kPacks] = {};
    Wide<Real> compensations[kPacks];
    read(Rows::kParam, 0, params);
    if (first || !has_buffer) read(Rows::kGrad, 0, grads);
    if constexpr (kIs16Bit<T>) read(Rows::kCompensation, 0, compensations);
    for_each_pack([&](int pack) {
      Wide<Real> buffers[1] = {};
      if (has_buffer) read(Rows::kBuffer, pack, buffers);
      Real* directions = buffers->values;
      Real weights[kRowPack];
      for_each_slot([&](int i) {
        weights[i] = rule_.weight(params[pack].values[i], compensations[pack].values[i]);
      });
      if (first || !has_buffer) {
        for_each_slot([&](int i) {
          directions[i] =
              rule_.descent.direction(weights[i], widen(grads[pack].values[i]), directions[i]);
        });
        if (has_buffer) write(Rows::kBuffer, pack, *buffers);
      }
      Wide<Real> remainders[1] = {};
      if constexpr (Rule::kClips) {
        bool clipped = false;
        for_each_slot([&](int i) { clipped |= rule_.is_clipped(weights[i]); });
        if (clipped) {
          read(Rows::kRemainder, pack, remainders);
          for_each_slot([&](int i) {
            if (!rule_.is_clipped(weights[i])) remainders->values[i] = 0;
          });
        }
      }
      for_each_slot([&](int i) {
        items_[pack][i] =
            rule_.item({weights[i], remainders->values[i]}, rule_.descent.move(directions[i]));
      });
    });
  }

  [[nodiscard]] __device__ __forceinline__ Real peak(const Rule::Row& row, Real least) const {
    for_each_item([&](Rule::Item item, bool exists) {
      least = fmax(least, exists ? rule_.key(row, item) : least);
    });
    return least;
  }

  [[nodiscard]] __device__ __forceinline__ Rule::Sums sums(const Rule::Row& row, Real peak) const {
    typename Rule::Sums sums{};
    for_each_item([&](Rule::Item item, bool exists) {
      const auto terms = rule_.terms(row, item, peak);
      sums.weight += exists ? terms.weight : 0;
      sums.slope += exists ? terms.slope : 0;
    });
    return sums;
  }

  __device__ __forceinline__ void store(const Rule::Row& row) const {
    for_each_pack([&](int pack) {
      const auto& items = items_[pack];
      Real weights[kRowPack];
      for_each_slot([&](int i) { weights[i] = rule_.result(row, items[i]); });
      if constexpr (Rule::kClips) {
        bool delicate = false;
        for_each_slot([&](int i) {
          delicate |= has(pack, i) && (weights[i] == 0 || rule_.is_clipped(items[i].x));
        });
        if (delicate) {
          Wide<Real> remainders;
          for_each_slot([&](int i) {
            const auto point = rule_.settle(row, items[i], weights[i]);
            weights[i] = point.x;
            remainders.values[i] = point.remainder;
          });
          write(Rows::kRemainder, pack, remainders);
        }
      }
      Wide<T> params;
      Wide<Real> compensations;
      for_each_slot(
          [&](int i) { rule_.store(weights[i], params.values[i], compensations.values[i]); });
      write(Rows::kParam, pack, params);
      if constexpr (kIs16Bit<T>) write(Rows::kCompensation, pack, compensations);
    });
  }

 private:
  static constexpr int kPacks = kSlots / kRowPack;

  template <class Value>
  struct alignas(sizeof(Value) * kRowPack) Wide {
    Value values[kRowPack];
  };

  // The lanes take turns, by the pack in a wide row and else by the element.
  __device__ void seek(int64_t chunk) {
    const int log_width = plan_.wide ? 2 : 0;
    static_assert(kRowPack == 1 << 2);
    position_ = (chunk * kSlots << plan_.log_lanes) + (lane_ << log_width);
    const int left =
        static_cast<int>(at_most<int64_t>(plan_.row.size - position_, kSlots << plan_.log_lanes));
    const int turns = ((left - 1) >> (plan_.log_lanes + log_width)) + 1;
    count_ = exists_ ? turns << log_width : 0;
  }

  [[nodiscard]] __device__ bool has(int pack, int i) const { return pack * kRowPack + i < count_; }

  template <class Function>
  static __device__ __forceinline__ void for_each_slot(const Function& function) {
#pragma unroll
    for (int i = 0; i < kRowPack; ++i) function(i);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_pack(const Function& function) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (has(pack, 0)) function(pack);
    }
  }

  template <class Function>
  __device__ __forceinline__ void for_each_item(const Function& function) const {
    for_each_pack(
        [&](int pack) { for_each_slot([&](int i) { function(items_[pack][i], has(pack, i)); }); });
  }

  template <class Value>
  [[nodiscard]] __device__ Value* first_of(Rows::Role role) const {
    return static_cast<Value*>(task_.data[role]) + row_starts_[role] +
           position_ * plan_.row.strides[role];
  }

  // Reads kCount packs from `first` on. Nothing here waits for a load, so they all overlap.
  template <class Value, int kCount>
  __device__ __forceinline__ void read(Rows::Role role, int first,
                                       Wide<Value> (&packs)[kCount]) const {
    const Value* data = first_of<Value>(role);
    if (plan_.wide) {
#pragma unroll
      for (int pack = first; pack < first + kCount; ++pack) {
        const auto* address = reinterpret_cast<const Wide<Value>*>(data) + (pack << plan_.log_lanes);
        packs[pack - first] = has(pack, 0) ? *address : Wide<Value>{};
      }
    } else {
      const int64_t step = plan_.row.strides[role] << plan_.log_lanes;
      data += first * kRowPack * step;
#pragma unroll
      for (int pack = first; pack < first + kCount; ++pack) {
        for_each_slot([&](int i) {
          packs[pack - first].values[i] = has(pack, i) ? *data : Value{};
          data += step;
        });
      }
    }
  }

  template <class Value>
  __device__ __forceinline__ void write(Rows::Role role, int pack, const Wide<Value>& wide) const {
    Value* data = first_of<Value>(role);
    if (plan_.wide) {
      reinterpret_cast<Wide<Value>*>(data)[pack << plan_.log_lanes] = wide;
    } else {
      const int64_t step = plan_.row.strides[role] << plan_.log_lanes;
      for_each_slot([&](int i) {
        if (has(pack, i)) data[(pack * kRowPack + i) * step] = wide.values[i];
      });
    }
  }

  const Rule& rule_;
  const Task<PlannedRows>& task_;
  const PlannedRows::PerTensor& plan_;
  int lane_;
  bool exists_;
  int64_t row_starts_[Rows::kCount];
  int64_t position_ = 0;  // Of the first item, in the row.
  int count_ = 0;         // The slots that are filled. It may be negative.
  Rule::Item items_[kPacks][kRowPack];
};

}  // namespace toc::cuda
