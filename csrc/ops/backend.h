// What differs between the CPU library and the CUDA library, besides the launchers.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <memory>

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

using Library = torch::stable::detail::StableLibrary;

void register_adadelta(Library& library);
void register_adahessian(Library& library);
void register_curvature(Library& library);
void register_find_overlap(Library& library);
void register_lbfgs(Library& library);

inline void register_kernels(Library& library) {
  register_adadelta(library);
  register_adahessian(library);
  register_curvature(library);
  register_find_overlap(library);
  register_lbfgs(library);
}

}  // namespace toc
