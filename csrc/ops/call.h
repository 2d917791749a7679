// One call of a multi-tensor op. It checks every argument before anything is written.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "launch/view.h"
#include "ops/backend.h"
#include "ops/tensor.h"

namespace toc {

// One view for each parameter, or none for a list that was left empty.
using Views = std::span<const View>;

enum class Use : uint8_t { kRead, kReadOrEmpty, kWrite };

// The dtype that a list must have, given the parameter's.
enum class Typed : uint8_t { kAsParam, kAsState, kAsEither };

class Call {
 public:
  Call(const char* op, const char* argument, const Tensors& params, Use use);

  [[nodiscard]] Views params() const { return lists_.front().views; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Name name(const char* argument, int64_t index = -1) const {
    return {op_, argument, index};
  }

  void require_device(TensorRef tensor, const Name& name) const;
  void require_one_each(const char* argument, size_t count) const;
  void require_like_param(const View& view, size_t index, Typed typed, const Name& name) const;

  // A list with one tensor of each parameter's shape.
  Views like_params(const char* argument, const Tensors& tensors, Typed typed, Use use);

  // Keeps checked views, and includes them in the search for overlap.
  Views add_list(const char* argument, Vector<View> views, Use use);
  // The same for views that are known to be disjoint parts of `buffer`.
  Views add_packed(const char* argument, Vector<View> views, const View& buffer);

  // Ends the checks: no written tensor may share memory with another. A parameter that is listed
  // twice with the same companions is a tied weight, and is taken once.
  void require_disjoint();

  // Makes the parameters' device current. The refusal of a device comes this late so that a sparse
  // CUDA tensor, which the dispatcher hands to the CPU library, is named for what it is.
  [[nodiscard]] DeviceScope enter_device() const;

  // The positions of the parameters to work on, after require_disjoint().
  [[nodiscard]] std::span<const size_t> positions() const { return positions_; }

  // Calls `function.template operator()<T>(positions)` for each storage type among the parameters.
  template <class Function>
  void for_each_type(const Function& function) const {
    Vector<size_t> of_type;
    for (const DType dtype :
         {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16}) {
      of_type.clear();
      for (const size_t i : positions_) {
        if (params()[i].dtype == dtype) of_type.push_back(i);
      }
      if (of_type.empty()) continue;
      with_type(dtype, [&]<class T> { function.template operator()<T>(of_type); });
    }
  }

 private:
  struct List {
    const char* argument;
    Vector<View> views;
    bool written;
    std::optional<View> buffer;
  };

  [[nodiscard]] std::optional<std::pair<Name, Name>> find_overlap() const;
  void drop_repeats();

  const char* op_;
  Device device_{};
  Vector<List> lists_;
  Vector<size_t> positions_;
};

}  // namespace toc
