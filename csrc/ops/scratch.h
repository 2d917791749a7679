#pragma once

#include "launch/allocate.h"
#include "ops/tensor.h"

namespace toc {

// The memory comes from torch's allocator, and goes back when the result is destroyed.
inline Allocate scratch_on(Device device) {
  return [device, held = std::vector<Tensor>()](int64_t bytes) mutable {
    return held.emplace_back(allocate_bytes(bytes, device)).data_ptr();
  };
}

}  // namespace toc
