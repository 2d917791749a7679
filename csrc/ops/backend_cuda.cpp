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

Op::Op(const char* schema, Kernel kernel) {
  static Library kernels(Library::Kind::IMPL, kNamespace, "CUDA", __FILE__, __LINE__);
  kernels.impl(name_in(schema).c_str(), kernel);
}

}  // namespace toc
