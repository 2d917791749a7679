// Asks for the next piece's memory during this one's sums, when the memory would else be idle.
#pragma once

#include <bit>

#include "cpu/prefetch.h"
#include "cpu/row_piece.h"

namespace toc::cpu {

class RowPrefetcher {
 public:
  // For parameters of type T. A small tensor is likely to be in the cache.
  template <class T>
  void aim(const Piece& piece) {
    constexpr int64_t kLeastItems = 1 << 15;
    count_ = 0;
    if (piece.task->numel * piece.task->per_tensor.size < kLeastItems) return;
    for (const auto role : {Rows::kParam, Rows::kGrad}) add<T>(piece, role);
    for (const auto role : {Rows::kBuffer, Rows::kCompensation}) add<RealOf<T>>(piece, role);
  }

  // A vector of items. No more than that, since the processor has few slots for pending lines.
  template <class Real>
  TOC_INLINE void fetch(int first) const {
    for (int k = 0; k < count_; ++k) {
      const uintptr_t address = operands_[k].next + first * operands_[k].item_bytes;
      prefetch_values(std::bit_cast<const Real*>(address), kLanes);  // No operand is wider.
    }
  }

 private:
  struct Operand {
    uintptr_t next;  // Not a pointer, since it may lie past the tensor's end.
    size_t item_bytes;
  };

  template <class Value>
  void add(const Piece& piece, Rows::Role role) {
    if (piece.task->data[role] == nullptr) return;
    if (const Value* own = piece.place<Value>(role, nullptr)) {
      operands_[count_++] = {std::bit_cast<uintptr_t>(own + piece.size()), sizeof(Value)};
    }
  }

  Operand operands_[Rows::kCount] = {};
  int count_ = 0;
};

}  // namespace toc::cpu
