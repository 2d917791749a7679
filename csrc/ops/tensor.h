// Reads a tensor through the stable ABI, and refuses one that a kernel could not walk safely.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "launch/vector.h"
#include "launch/view.h"
#include "ops/backend.h"

namespace toc {

using torch::stable::Tensor;
using Integers = std::vector<int64_t>;
using Floats = std::vector<double>;

// A tensor that something else owns.
struct TensorRef {
  // NOLINTBEGIN(misc-explicit-constructor)
  TensorRef(AtenTensorHandle tensor) : handle(tensor) {}
  TensorRef(const Tensor& tensor) : handle(tensor.get()) {}
  // NOLINTEND(misc-explicit-constructor)

  AtenTensorHandle handle;
};

// A list argument. As std::vector<Tensor> it would cost an allocation and atomics for each entry.
class Tensors {
 public:
  explicit Tensors(StableListHandle list);
  Tensors(Tensors&&) = default;
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;
  Tensors& operator=(Tensors&&) = delete;
  ~Tensors();

  [[nodiscard]] size_t size() const { return handles_.size(); }
  [[nodiscard]] bool empty() const { return handles_.empty(); }
  [[nodiscard]] auto begin() const { return handles_.begin(); }
  [[nodiscard]] auto end() const { return handles_.end(); }
  TensorRef operator[](size_t index) const { return handles_[index]; }

 private:
  Vector<AtenTensorHandle> handles_;
};

// An argument, or one entry of a list, for error messages.
struct Name {
  const char* op = "";
  const char* argument = "";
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
View floating_view(TensorRef tensor, const Name& name);
View int64_view(TensorRef tensor, const Name& name);
// For int32 or int64. The view's dtype is the floating one of the same width.
View integer_view(TensorRef tensor, const Name& name);
// For what is read through a plain pointer. Only the CPU's views can be misaligned.
void require_aligned(const View& view, const Name& name);

// For an argument that a kernel takes as a plain array.
inline constexpr int64_t kAnySize = -1;
void require_array(const View& view, DType dtype, std::span<const int64_t> shape, size_t alignment,
                   const Name& name);

Device device_of(TensorRef tensor);
bool is_contiguous(const int64_t* sizes, const int64_t* strides, int rank);
Tensor allocate_bytes(int64_t count, Device device);
Tensor allocate_matrix(int64_t rows, int64_t columns, const Tensor& like);

std::string describe(Device device);
std::string describe(DType dtype, bool complex);
std::string describe(const int64_t* sizes, int rank);

}  // namespace toc

// Teaches TORCH_BOX the list type.
template <>
struct torch::stable::detail::ToImpl<toc::Tensors> {
  static toc::Tensors call(StableIValue value, uint64_t /*build_version*/, bool /*is_internal*/) {
    return toc::Tensors(torch::stable::detail::to<StableListHandle>(value));
  }
};
