// What the launchers ask of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace toc::cuda {

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("torch_optim_cuda: CUDA error: ") +
                             cudaGetErrorString(error));
  }
}

// Of the current device.
inline int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

inline int multiprocessor_count() {
  return attribute(cudaDevAttrMultiProcessorCount);
}

}  // namespace toc::cuda
