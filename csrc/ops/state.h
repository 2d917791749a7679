// An optimizer's state as the update ops take it.
//
// Without a layout, each list has one tensor for each parameter. Passing a tensor costs more than
// updating a small one, so with a layout each list is a single flat buffer instead. The layout is
// an int64 matrix on the CPU with one row for each slot: offset, rank, sizes, strides. Parameter i
// uses row rows[i], or row i if `rows` is empty, and its step counter lies at that row's index.
#pragma once

#include <optional>

#include "launch/launchers.h"
#include "ops/call.h"

namespace toc {

class State {
 public:
  State(Call& call, const std::optional<Tensor>& layout, const Integers& rows);

  // State with its parameter's shape.
  Views moments(const char* argument, const Tensors& tensors);
  // The same for 16-bit parameters only: the list has no entries for the others.
  Views compensations(const Tensors& tensors);
  // One float32 number for each parameter.
  Views counters(const char* argument, const Tensors& tensors);

  // Adds one to the counters of the parameters that are updated.
  void increment(const Context& context, std::initializer_list<Views> lists) const;

 private:
  struct Slot {
    View view;
    int64_t offset;
    int64_t row;
  };

  [[nodiscard]] Slot read_slot(const View& layout, int64_t row, size_t index) const;
  View buffer(const char* argument, const Tensors& tensors, int64_t least_numel) const;

  Call& call_;
  Vector<Slot> slots_;  // Empty without a layout.
  int64_t slots_end_ = 0;
};

}  // namespace toc
