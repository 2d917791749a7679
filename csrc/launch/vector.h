// A vector for the bookkeeping of one call.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <vector>

namespace toc {

// Left to malloc, the lists of a call with thousands of tensors are returned to the system and
// faulted in again on every step, which takes longer than the kernels.
inline std::pmr::memory_resource& recycled_memory() {
#ifdef __SANITIZE_ADDRESS__
  return *std::pmr::new_delete_resource();  // ASan cannot see the bounds of a pool's blocks.
#else
  thread_local std::pmr::unsynchronized_pool_resource pool(
      {.max_blocks_per_chunk = 16, .largest_required_pool_block = size_t{1} << 20});
  return pool;
#endif
}

template <class T>
struct PoolAllocator {
  using value_type = T;

  PoolAllocator() = default;
  template <class U>
  explicit PoolAllocator(const PoolAllocator<U>& /*other*/) {}

  T* allocate(size_t count) {
    return static_cast<T*>(recycled_memory().allocate(count * sizeof(T), alignof(T)));
  }
  void deallocate(T* data, size_t count) {
    recycled_memory().deallocate(static_cast<void*>(data), count * sizeof(T), alignof(T));
  }
  bool operator==(const PoolAllocator&) const = default;
};

// It must be destroyed on the thread that filled it.
template <class T>
using Vector = std::vector<T, PoolAllocator<T>>;

}  // namespace toc
