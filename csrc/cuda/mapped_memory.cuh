// Host memory that a kernel can write.
#pragma once

#include <memory>

#include "cuda/runtime.cuh"

namespace toc::cuda {

// A capture, even another thread's, forbids allocating and freeing unless this thread is relaxed.
template <class Function>
cudaError_t despite_capture(const Function& function) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t error = function();
  cudaThreadExchangeStreamCaptureMode(&mode);
  return error;
}

struct FreeMapped {
  void operator()(void* memory) const {
    despite_capture([&] { return cudaFreeHost(memory); });
  }
};

using MappedMemory = std::unique_ptr<void, FreeMapped>;

inline MappedMemory allocate_mapped(size_t bytes) {
  void* memory = nullptr;
  check(despite_capture(
      [&] { return cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped); }));
  return MappedMemory(memory);
}

}  // namespace toc::cuda
