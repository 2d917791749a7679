#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "ops/backend.h"

namespace toc {

const char* refusal(Device device) {
  return device.type == aoti_torch_device_type_cuda() ? nullptr
                                                      : "another argument is on a CUDA device";
}

DeviceScope::DeviceScope(Device device) {
  CUDAGuardHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(device.index, &handle));
  guard = {handle, aoti_torch_delete_cuda_guard};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &context.stream));
}

}  // namespace toc

STABLE_TORCH_LIBRARY_IMPL(torch_optim_cuda, CUDA, library) {
  toc::register_kernels(library);
}
