#include <torch/csrc/stable/c/shim.h>

#include "ops/backend.h"

namespace toc {

const char* refusal(Device device) {
  if (device.type == aoti_torch_device_type_cpu()) return nullptr;
  if (device.type != aoti_torch_device_type_cuda()) return "only the CPU and CUDA are supported";
  return "this build of torch_optim_cuda has no CUDA back end. Put the CUDA Toolkit's nvcc on PATH "
         "and install the package again, with pip's --no-cache-dir and --force-reinstall";
}

DeviceScope::DeviceScope(Device /*device*/) {
  context.parallel_for = [](int64_t count, Context::Work work, void* argument) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, argument));
  };
}

Op::Op(const char* schema, Kernel kernel) {
  static Library schemas(Library::Kind::DEF, kNamespace, nullptr, __FILE__, __LINE__);
  // This key also catches sparse tensors and devices that have no library, and the argument checks
  // then name the cause.
  static Library kernels(Library::Kind::IMPL, kNamespace, "CompositeExplicitAutograd", __FILE__,
                         __LINE__);
  schemas.def(schema);
  kernels.impl(name_in(schema).c_str(), kernel);
}

}  // namespace toc
