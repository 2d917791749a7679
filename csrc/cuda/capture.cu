#include "cuda/runtime.cuh"
#include "launch/launchers.h"

namespace toc {

int64_t capture_id(const Context& context) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  cuda::check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(context.stream), &status, &id));
  return status == cudaStreamCaptureStatusNone ? 0 : static_cast<int64_t>(id) + 1;
}

}  // namespace toc
