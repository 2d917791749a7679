// What differs between the CPU library and the CUDA library, besides the launchers.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

#include "launch/launchers.h"

namespace toc {

struct Device {
  int32_t type;
  int32_t index;

  bool operator==(const Device&) const = default;
};

// Why this library cannot run on the device, or null if it can.
const char* refusal(Device device);

// Makes the device current for as long as it lives.
struct DeviceScope {
  explicit DeviceScope(Device device);

  Context context;
  std::shared_ptr<void> guard;
};

// Registers an op when the library is loaded. The CPU library defines it, and each adds its kernel.
class Op {
 public:
  using Kernel = void (*)(StableIValue*, uint64_t, uint64_t);

  Op(const char* schema, Kernel kernel);

 private:
  using Library = torch::stable::detail::StableLibrary;

  static constexpr const char* kNamespace = "torch_optim_cuda";

  static std::string name_in(const char* schema) { return {schema, std::strchr(schema, '(')}; }
};

}  // namespace toc
