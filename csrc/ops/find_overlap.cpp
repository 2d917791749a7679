// Lets an optimizer refuse overlapping parameters at once, also where they are in different groups.
#include "ops/call.h"
#include "ops/overlap.h"

namespace toc {
namespace {

// The positions of two tensors that share memory (twice the same, if it overlaps itself), or none.
Integers find_overlap(const Tensors& tensors) {
  const Call call("find_overlap", "params", tensors, Use::kRead);
  Vector<Access> accesses;
  for (const View& view : call.params()) {
    if (overlaps_itself(view)) return {std::ssize(accesses), std::ssize(accesses)};
    accesses.push_back({&view, true});
  }
  const auto conflict = find_conflict(accesses);
  if (!conflict) return {};
  return {static_cast<int64_t>(conflict->first), static_cast<int64_t>(conflict->second)};
}

const Op kFindOverlap("find_overlap(Tensor[] params) -> int[]", TORCH_BOX(&find_overlap));

}  // namespace
}  // namespace toc
