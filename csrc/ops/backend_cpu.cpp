#include <torch/csrc/stable/c/shim.h>

#include <string>
#include <vector>

#include "cpu/isa.h"
#include "ops/backend.h"

namespace toc {

const char* refusal(Device device) {
  if (device.type == aoti_torch_device_type_cpu()) return nullptr;
  if (device.type != aoti_torch_device_type_cuda()) return "only the CPU and CUDA are supported";
  return "this build of torch_optim_cuda has no CUDA back end. Put the CUDA Toolkit's nvcc on PATH "
         "and install the package again, with pip's --no-cache-dir --force-reinstall --no-deps";
}

DeviceScope::DeviceScope(Device /*device*/) {
  context.parallel_for = [](int64_t count, Context::Work work, void* argument) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, argument));
  };
}

int64_t capture_id(const Context& /*context*/) {
  return 0;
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

namespace {

const char* instruction_set() {
#ifdef __x86_64__
  const cpu::Isa isa = cpu::best_isa();
  if (isa == cpu::Isa::kAvx512) return "AVX-512";
  return isa == cpu::Isa::kAvx2 ? "AVX2" : "SSE2";
#else
  return "the compiler's default instructions";
#endif
}

// The instruction set, the C++ compiler, nvcc's version and the GPU architectures. This library
// speaks for both, since a torch without CUDA cannot load the other.
std::vector<std::string> build_facts() {
  return {instruction_set(), TOC_CXX_COMPILER, TOC_NVCC_VERSION, TOC_CUDA_ARCHITECTURES};
}

const Op kBuildFacts("build_facts() -> str[]", TORCH_BOX(&build_facts));

}  // namespace
}  // namespace toc
