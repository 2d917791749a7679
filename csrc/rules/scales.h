#pragma once

namespace toc {

// One tensor's factors on a call's options. Parameter groups that differ only in these two then
// share a launch.
template <class Real>
struct Scales {
  Real lr = 1;
  Real weight_decay = 1;

  bool operator==(const Scales&) const = default;
};

}  // namespace toc
