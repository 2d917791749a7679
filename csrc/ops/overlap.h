// Whether strided views share memory. Interleaved views, such as two columns of a matrix, do not.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "launch/view.h"

namespace toc {

struct Access {
  const View* view;
  bool written;
};

// True if two elements of the view may lie at one address, as after expand().
bool overlaps_itself(const View& view);

bool same_elements(const View& a, const View& b);

bool overlap(const View& a, const View& b);

// The positions of two accesses that share a byte which at least one of them writes.
std::optional<std::pair<size_t, size_t>> find_conflict(std::span<const Access> accesses);

}  // namespace toc
