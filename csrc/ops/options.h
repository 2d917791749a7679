// Checks of an op's hyperparameters.
#pragma once

#include <cmath>
#include <optional>

#include "ops/call.h"
#include "rules/curvature.h"

namespace toc {

// The comparisons are written so that NaN fails them.
inline void require_non_negative(const Name& name, double value) {
  if (!(value >= 0 && value < INFINITY)) name.fail("must be finite and at least 0, got ", value);
}

inline void require_positive(const Name& name, double value) {
  if (!(value > 0 && value < INFINITY)) name.fail("must be finite and above 0, got ", value);
}

// A number that a one-element tensor may override. One on the CPU is read now, and one on the
// parameters' GPU by the kernel.
class Override {
 public:
  Override(const Call& call, const Name& name, double value, const std::optional<Tensor>& tensor)
      : value_(value) {
    if (tensor) read(call, name, *tensor);
  }

  static Override non_negative(const Call& call, const char* argument, double value,
                               const std::optional<Tensor>& tensor) {
    const Override result(call, call.name(argument), value, tensor);
    require_non_negative(call.name(argument), result.value_);
    return result;
  }

  template <class Real>
  [[nodiscard]] Scalar<Real> scalar() const {
    return {static_cast<Real>(value_), as_float_, as_double_};
  }

  [[nodiscard]] double on_host(const Name& name) const {
    if (as_float_ != nullptr || as_double_ != nullptr) name.fail("must be on the CPU");
    return value_;
  }

 private:
  void read(const Call& call, const Name& name, const Tensor& tensor) {
    const View view = floating_view(tensor, name);
    if (view.reals() != 1 || view.dtype != real_of(view.dtype)) {
      name.fail("must be one float32 or float64 number, got ", describe(view.dtype, view.complex),
                " of shape ", describe(view.sizes, view.rank));
    }
    const bool single = view.dtype == DType::kFloat32;
    const auto* as_float = single ? reinterpret_cast<const float*>(view.data) : nullptr;
    const auto* as_double = single ? nullptr : reinterpret_cast<const double*>(view.data);
    if (device_of(tensor).type == aoti_torch_device_type_cpu()) {
      value_ = Scalar<double>{0, as_float, as_double}.get();
    } else {
      call.require_device(tensor, name);
      as_float_ = as_float;
      as_double_ = as_double;
    }
  }

  double value_;
  const float* as_float_ = nullptr;
  const double* as_double_ = nullptr;
};

// The step of a finite difference, and how precisely the model sees each parameter.
class Difference {
 public:
  Difference(const Call& call, std::optional<double> delta, const Integers& precisions)
      : delta_(delta.value_or(0)), precisions_(precisions) {
    if (delta) require_positive(call.name("delta"), static_cast<float>(*delta));
    if (!precisions.empty()) call.require_one_each("precisions", precisions.size());
    for (const int64_t bits : precisions) {
      if (bits < kSignificandBits<BFloat16>) {
        call.name("precisions").fail("must count at least 8 significant bits, got ", bits);
      }
    }
  }

  [[nodiscard]] double delta() const { return delta_; }

  template <class T>
  [[nodiscard]] float least_relative(size_t index) const {
    const int64_t own = kSignificandBits<T>;
    return least_relative_perturbation(
        static_cast<int>(precisions_.empty() ? own : std::min(own, precisions_[index])));
  }

 private:
  double delta_;
  const Integers& precisions_;
};

}  // namespace toc
