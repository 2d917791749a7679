#include "ops/tensor.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <array>

namespace toc {
namespace {

struct Floating {
  int32_t code;
  DType dtype;
  bool complex;
  const char* name;
};

const auto& floating_types() {
  static const std::array<Floating, 7> types{{
      {aoti_torch_dtype_float32(), DType::kFloat32, false, "float32"},
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16, false, "bfloat16"},
      {aoti_torch_dtype_float16(), DType::kFloat16, false, "float16"},
      {aoti_torch_dtype_float64(), DType::kFloat64, false, "float64"},
      {aoti_torch_dtype_complex64(), DType::kFloat32, true, "complex64"},
      {aoti_torch_dtype_complex128(), DType::kFloat64, true, "complex128"},
      {aoti_torch_dtype_complex32(), DType::kFloat16, true, "complex32"},
  }};
  return types;
}

template <class Result>
Result ask(AOTITorchError (*getter)(AtenTensorHandle, Result*), TensorRef tensor) {
  Result result{};
  TORCH_ERROR_CODE_CHECK(getter(tensor.handle, &result));
  return result;
}

int32_t dtype_code(TensorRef tensor, const Name& name) {
  static const int32_t strided = aoti_torch_layout_strided();
  if (!ask(aoti_torch_is_defined, tensor)) name.fail("is None, but must be a tensor");
  if (ask(aoti_torch_get_layout, tensor) != strided) {
    name.fail("is sparse or has another special layout, but must be dense: call to_dense()");
  }
  return ask(aoti_torch_get_dtype, tensor);
}

View view_of(TensorRef tensor, const Name& name, DType dtype, bool complex) {
  View view{.data = nullptr,
            .sizes = ask(aoti_torch_get_sizes, tensor),
            .strides = ask(aoti_torch_get_strides, tensor),
            .numel = ask(aoti_torch_get_numel, tensor),
            .rank = static_cast<int>(ask(aoti_torch_get_dim, tensor)),
            .dtype = dtype,
            .complex = complex,
            .contiguous = true};
  if (view.numel == 0) return view;
  view.contiguous = is_contiguous(view.sizes, view.strides, view.rank);
  const int64_t end = ask(aoti_torch_get_storage_offset, tensor) + view.extent();
  if (end * view.element_bytes() > ask(aoti_torch_get_storage_size, tensor)) {
    name.fail("reaches past its storage, which was freed or resized");
  }
  view.data = static_cast<char*>(ask(aoti_torch_get_data_ptr, tensor));
  if (view.data == nullptr) name.fail("has no memory");
  // The CPU launcher copes with this, since weights mapped from a safetensors file can be so.
  if (!is_aligned(view.data, byte_size(dtype)) &&
      device_of(tensor).type != aoti_torch_device_type_cpu()) {
    require_aligned(view, name);
  }
  return view;
}

// The stable ABI cannot raise OutOfMemoryError. Searches for a batch size look for these words.
[[noreturn]] void fail_for_memory(Device device, const std::string& wanted) {
  const bool cuda = device.type == aoti_torch_device_type_cuda();
  throw std::runtime_error(std::string("torch_optim_cuda: ") + (cuda ? "CUDA" : "CPU") +
                           " out of memory. There is no room on " + describe(device) + " for " +
                           wanted);
}

}  // namespace

Tensors::Tensors(StableListHandle list) {
  size_t size = 0;
  TORCH_ERROR_CODE_CHECK(torch_list_size(list, &size));
  handles_.resize(size);
  for (size_t i = 0; i < size; ++i) {
    StableIValue item = 0;
    TORCH_ERROR_CODE_CHECK(torch_list_get_item(list, i, &item));
    handles_[i] = torch::stable::detail::to<AtenTensorHandle>(item);
  }
  TORCH_ERROR_CODE_CHECK(torch_delete_list(list));
}

Tensors::~Tensors() {
  for (AtenTensorHandle handle : handles_) aoti_torch_delete_tensor_object(handle);
}

View floating_view(TensorRef tensor, const Name& name) {
  const int32_t code = dtype_code(tensor, name);
  for (const Floating& type : floating_types()) {
    if (type.code == code) return view_of(tensor, name, type.dtype, type.complex);
  }
  name.fail("has dtype ",
            torch::headeronly::toString(torch::stable::detail::to<torch::headeronly::ScalarType>(
                torch::stable::detail::from(code))),
            ", but must be float32, float64, bfloat16, float16 or complex");
}

View int64_view(TensorRef tensor, const Name& name) {
  if (dtype_code(tensor, name) != aoti_torch_dtype_int64()) name.fail("must have dtype int64");
  const View view = view_of(tensor, name, DType::kFloat64, false);  // Only the width matters.
  require_aligned(view, name);
  return view;
}

View integer_view(TensorRef tensor, const Name& name) {
  const int32_t code = dtype_code(tensor, name);
  const bool wide = code == aoti_torch_dtype_int64();
  if (!wide && code != aoti_torch_dtype_int32()) name.fail("must have dtype int32 or int64");
  return view_of(tensor, name, wide ? DType::kFloat64 : DType::kFloat32, false);
}

void require_aligned(const View& view, const Name& name) {
  if (!is_aligned(view.data, byte_size(view.dtype))) {
    name.fail("is not aligned to its dtype: clone it");
  }
}

void require_array(const View& view, DType dtype, std::span<const int64_t> shape, size_t alignment,
                   const Name& name) {
  const auto fits = [](int64_t size, int64_t wanted) {
    return wanted == kAnySize || size == wanted;
  };
  if (view.dtype != dtype || view.complex ||
      !std::ranges::equal(std::span(view.sizes, view.rank), shape, fits)) {
    name.fail("must have dtype ", describe(dtype, false), " and shape ",
              describe(shape.data(), static_cast<int>(shape.size())),
              std::ranges::count(shape, kAnySize) > 0 ? ", where -1 is any size" : "", ", but has ",
              describe(view.dtype, view.complex), " and ", describe(view.sizes, view.rank));
  }
  if (!view.contiguous || !is_aligned(view.data, alignment)) {
    name.fail("must be contiguous and aligned to ", alignment, " bytes");
  }
}

Device device_of(TensorRef tensor) {
  static const int32_t cpu = aoti_torch_device_type_cpu();
  const int32_t type = ask(aoti_torch_get_device_type, tensor);
  return {type, type == cpu ? -1 : ask(aoti_torch_get_device_index, tensor)};
}

bool is_contiguous(const int64_t* sizes, const int64_t* strides, int rank) {
  int64_t expected = 1;
  for (int dim = rank - 1; dim >= 0; expected *= sizes[dim--]) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
  }
  return true;
}

Tensor allocate_bytes(int64_t count, Device device) {
  const int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &count, &stride, aoti_torch_dtype_uint8(), device.type,
                               device.index, &handle) != AOTI_TORCH_SUCCESS) {
    fail_for_memory(device, std::to_string(count) + " bytes of scratch");
  }
  return Tensor(handle);
}

Tensor allocate_matrix(int64_t rows, int64_t columns, const Tensor& like) {
  const int64_t sizes[] = {rows, columns};
  const int64_t strides[] = {std::max<int64_t>(columns, 1), 1};
  const Device device = device_of(like);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(2, sizes, strides, dtype_code(like, {}), device.type, device.index,
                               &handle) != AOTI_TORCH_SUCCESS) {
    fail_for_memory(device, "a result of shape " + describe(sizes, 2));
  }
  return Tensor(handle);
}

std::string describe(Device device) {
  if (device.type == aoti_torch_device_type_cpu()) return "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device.index);
  return "an unsupported device";
}

std::string describe(DType dtype, bool complex) {
  for (const Floating& type : floating_types()) {
    if (type.dtype == dtype && type.complex == complex) return type.name;
  }
  return "unknown";
}

std::string describe(const int64_t* sizes, int rank) {
  std::string text = "[";
  for (int dim = 0; dim < rank; ++dim) text += (dim > 0 ? ", " : "") + std::to_string(sizes[dim]);
  return text + "]";
}

}  // namespace toc
