#pragma once

#include <cstdint>
#include <functional>

namespace toc {

// Lends scratch memory on the device, aligned for any access, until the op returns.
using Allocate = std::function<void*(int64_t bytes)>;

template <class T>
T* array_of(const Allocate& allocate, int64_t count) {
  return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
}

}  // namespace toc
