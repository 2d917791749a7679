#include "ops/overlap.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>

#include "launch/vector.h"

namespace toc {
namespace {

// Decides whether Σ stride·x = target has a solution with every x between 0 and its bound.
class BoundedSum {
 public:
  // `bounds` maps each stride to its bound.
  explicit BoundedSum(const std::map<int64_t, int64_t>& bounds) {
    Term below{.stride = 0, .bound = 0, .reach = 0, .divisor = 0};
    for (const auto& [stride, bound] : bounds) {
      below = {.stride = stride,
               .bound = bound,
               .reach = below.reach + stride * bound,
               .divisor = std::gcd(below.divisor, stride)};
      terms_.push_back(below);
    }
  }

  bool reaches(int64_t target) { return reaches(target, terms_.size() - 1); }

 private:
  struct Term {
    int64_t stride;
    int64_t bound;
    int64_t reach;    // The largest sum of this term and the smaller ones.
    int64_t divisor;  // Of their strides.
  };

  // The depth is at most the two views' ranks together.
  bool reaches(int64_t target, size_t index) {  // NOLINT(misc-no-recursion)
    const Term& term = terms_[index];
    if (target > term.reach || target % term.divisor != 0) return false;
    // Views cut from one tensor take a few steps. Strides too tangled to settle count as overlap.
    if (index == 0 || --budget_ < 0) return true;
    const int64_t excess = std::max<int64_t>(target - terms_[index - 1].reach, 0);
    const int64_t most = std::min(term.bound, target / term.stride);
    for (int64_t x = (excess + term.stride - 1) / term.stride; x <= most; ++x) {
      if (reaches(target - x * term.stride, index - 1)) return true;
    }
    return false;
  }

  Vector<Term> terms_;
  int budget_ = 1 << 22;
};

struct Range {
  uintptr_t begin;
  uintptr_t end;
  size_t access;
};

// Walking forwards from a's first byte and backwards from b's last, the two meet if they overlap.
bool share_a_byte(const View& a, const View& b, int64_t from_first_to_last) {
  std::map<int64_t, int64_t> bounds;
  for (const View* view : {&a, &b}) {
    bounds[1] += view->element_bytes() - 1;
    for (int dim = 0; dim < view->rank; ++dim) {
      if (view->sizes[dim] > 1 && view->strides[dim] > 0) {
        bounds[view->strides[dim] * view->element_bytes()] += view->sizes[dim] - 1;
      }
    }
  }
  return BoundedSum(bounds).reaches(from_first_to_last);
}

Range range_of(const View& view, size_t access = 0) {
  const auto begin = reinterpret_cast<uintptr_t>(view.data);
  return {begin, begin + view.extent() * view.element_bytes(), access};
}

}  // namespace

bool overlaps_itself(const View& view) {
  if (view.contiguous) return false;
  // Each dimension must step past everything that the finer ones reach.
  for (int dim = 0; dim < view.rank; ++dim) {
    if (view.sizes[dim] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < view.rank; ++other) {
      if (other != dim && view.strides[other] <= view.strides[dim]) {
        reach += (view.sizes[other] - 1) * view.strides[other];
      }
    }
    if (view.strides[dim] <= reach) return true;
  }
  return false;
}

bool same_elements(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && a.complex == b.complex && a.rank == b.rank &&
         std::equal(a.sizes, a.sizes + a.rank, b.sizes) &&
         ((a.contiguous && b.contiguous) || std::equal(a.strides, a.strides + a.rank, b.strides));
}

bool overlap(const View& a, const View& b) {
  if (a.numel == 0 || b.numel == 0) return false;
  const Range first = range_of(a);
  const Range second = range_of(b);
  return first.begin < second.end && second.begin < first.end &&
         share_a_byte(a, b, static_cast<int64_t>(second.end - 1 - first.begin));
}

std::optional<std::pair<size_t, size_t>> find_conflict(std::span<const Access> accesses) {
  Vector<Range> ranges;
  ranges.reserve(accesses.size());
  for (size_t i = 0; i < accesses.size(); ++i) {
    const View& view = *accesses[i].view;
    if (view.numel > 0) ranges.push_back(range_of(view, i));
  }
  std::ranges::sort(ranges, {}, &Range::begin);

  Vector<Range> open_writes;
  Vector<Range> open_reads;
  for (const Range& range : ranges) {
    const Access& access = accesses[range.access];
    for (auto* open : {&open_writes, &open_reads}) {
      if (open == &open_reads && !access.written) continue;
      std::erase_if(*open, [&](const Range& other) { return other.end <= range.begin; });
      for (const Range& other : *open) {
        if (share_a_byte(*accesses[other.access].view, *access.view,
                         static_cast<int64_t>(range.end - 1 - other.begin))) {
          return std::minmax(other.access, range.access);
        }
      }
    }
    (access.written ? open_writes : open_reads).push_back(range);
  }
  return std::nullopt;
}

}  // namespace toc
