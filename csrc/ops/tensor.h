// Reads a tensor through the stable ABI, and refuses one that a kernel could not walk safely.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch/view.h"
#include "ops/backend.h"

namespace toc {

using Tensor = torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using Integers = std::vector<int64_t>;

// An argument, or one entry of a list, for error messages.
struct Name {
  const char* op;
  const char* argument;
  int64_t index = -1;

  template <class... Parts>
  [[noreturn, gnu::cold]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << "torch_optim_cuda::" << op << ": " << *this << ' ';
    (message << ... << parts);
    throw std::runtime_error(message.str());
  }

  friend std::ostream& operator<<(std::ostream& stream, const Name& name) {
    stream << name.argument;
    return name.index < 0 ? stream : stream << '[' << name.index << ']';
  }
};

// The view borrows the tensor's memory, sizes and strides.
View floating_view(const Tensor& tensor, const Name& name);
View int64_view(const Tensor& tensor, const Name& name);

Device device_of(const Tensor& tensor);
bool is_contiguous(const int64_t* sizes, const int64_t* strides, int rank);
Tensor allocate_bytes(int64_t count, Device device);

std::string describe(Device device);
std::string describe(DType dtype, bool complex);
std::string describe(const int64_t* sizes, int rank);

}  // namespace toc
