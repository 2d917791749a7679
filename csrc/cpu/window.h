// Shows a chunk of any operand as a plain array, so that one vector loop serves every layout.
#pragma once

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/prefetch.h"
#include "launch/batch.h"
#include "rules/optional_operands.h"

namespace toc::cpu {

// Elements in a chunk: the copies of all operands together stay in the L1 cache.
inline constexpr int kChunk = 512;
// With prefetching they are shorter, so as to ask for no more lines than can be under way at once.
inline constexpr int kPrefetchedChunk = 128;
inline constexpr int64_t kLeastPrefetched = 1 << 14;

// An operand whose memory follows the walk is used in place. Any other goes through a buffer.
template <class Rule, size_t kOperand>
class Window {
 public:
  using Kind = Rule::Operands::template At<kOperand>;
  using Value = Kind::Value;
  using Walk = Batch<Rule>::Walk;

  // The buffer is written before it is read; clearing it would cost as much as a small tensor.
  Window(const Rule::Options& options, const Task<Rule>& task, const Walk* dims)
      : options_(options),
        task_(task),
        dims_(dims),
        data_(static_cast<Value*>(Kind::locate(options, task.data[kOperand]))) {
    if (!Kind::is_plain(task.per_tensor)) return;
    if (data_ == nullptr) {
      mode_ = Mode::kAbsent;
      std::fill_n(buffer_, std::min<int64_t>(kChunk, task.numel), Value{});
    } else if (follows_walk() && is_aligned(data_, sizeof(Value))) {
      mode_ = Mode::kInPlace;
    }
  }

  TOC_INLINE void prefetch(int64_t begin) const {
    if (mode_ != Mode::kInPlace || std::is_same_v<Kind, Seldom<Value>>) return;
    prefetch_values(data_ + begin, kPrefetchedChunk);
  }

  std::conditional_t<Kind::kWritten, Value, const Value>* load(int64_t begin, int count) {
    if (mode_ == Mode::kInPlace) return data_ + begin;
    if (Kind::kRead && mode_ == Mode::kBuffered) {
      for_each_run(begin, count, [&](int64_t offset, int64_t stride, int length, Value* values) {
        Kind::template gather<kChunk>(options_, task_.per_tensor, data_, offset, stride, length,
                                      values);
      });
    }
    return buffer_;
  }

  void store(int64_t begin, int count) {
    if (Kind::kWritten && mode_ == Mode::kBuffered) {
      for_each_run(begin, count, [&](int64_t offset, int64_t stride, int length, Value* values) {
        for (int i = 0; i < length; ++i) {
          std::memcpy(static_cast<void*>(data_ + offset + i * stride), values + i, sizeof(Value));
        }
      });
    }
  }

 private:
  enum class Mode : uint8_t { kInPlace, kBuffered, kAbsent };

  [[nodiscard]] bool follows_walk() const {
    int64_t expected = 1;
    for (int dim = 0; dim < task_.rank; expected *= dims_[dim++].size) {
      if (dims_[dim].strides[kOperand] != expected) return false;
    }
    return true;
  }

  // Cuts the chunk where the walk's innermost dimension ends.
  template <class Function>
  void for_each_run(int64_t begin, int count, const Function& function) {
    if (task_.rank == 0) return function(begin, 1, count, buffer_);
    const int64_t stride = dims_->strides[kOperand];
    int64_t row = begin / dims_->size;
    int64_t column = begin - row * dims_->size;
    for (int done = 0; done < count; ++row, column = 0) {
      int64_t offsets[Batch<Rule>::kOperands] = {};
      add_offsets(dims_ + 1, task_.rank - 1, row, offsets);
      const int length = static_cast<int>(std::min<int64_t>(count - done, dims_->size - column));
      function(offsets[kOperand] + column * stride, stride, length, buffer_ + done);
      done += length;
    }
  }

  const Rule::Options& options_;
  const Task<Rule>& task_;
  const Walk* dims_;
  Value* data_;
  Mode mode_ = Mode::kBuffered;
  alignas(64) Value buffer_[kChunk];
};

// Calls `function(count, arrays...)`, with one array for each operand, on each chunk of the range.
template <class Rule, class Function>
void for_each_chunk(const typename Rule::Options& options, const Task<Rule>& task,
                    const typename Batch<Rule>::Walk* dims, int64_t begin, int64_t end,
                    const Function& function) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    [&](Window<Rule, kIndex>&&... windows) {
      const bool prefetches =
          !IsCostly<Rule> && task.numel >= kLeastPrefetched && gains_from_prefetch();
      const int64_t chunk = prefetches ? kPrefetchedChunk : kChunk;
      // Chunks end at fixed places, so that rounding does not depend on where a range begins.
      for (int64_t first = begin, next = 0; first < end; first = next) {
        next = std::min((first | (chunk - 1)) + 1, end);
        const auto count = static_cast<int>(next - first);
        if (prefetches && next + kChunk <= task.numel)
          (windows.prefetch(next + kChunk - kPrefetchedChunk), ...);
        function(count, windows.load(first, count)...);
        (windows.store(first, count), ...);
      }
    }(Window<Rule, kIndex>(options, task, dims)...);
  }(std::make_index_sequence<Batch<Rule>::kOperands>{});
}

}  // namespace toc::cpu
