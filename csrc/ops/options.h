// Checks of an op's hyperparameters.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>

#include "ops/call.h"
#include "ops/overlap.h"
#include "rules/curvature.h"
#include "rules/scales.h"

namespace toc {

// A string argument. torch's conversion to std::string leaks a copy on every call.
struct Text {
  std::string value;
};

// The comparisons are written so that NaN fails them.
inline void require_non_negative(const Name& name, double value) {
  if (!(value >= 0 && value < INFINITY)) name.fail("must be finite and at least 0, got ", value);
}

inline void require_positive(const Name& name, double value) {
  if (!(value > 0 && value < INFINITY)) name.fail("must be finite and above 0, got ", value);
}

inline void require_fraction(const Name& name, double value) {
  if (!(value >= 0 && value <= 1)) name.fail("must be between 0 and 1, got ", value);
}

// An option beyond the type's range must not turn into an infinity, and then 0 × ∞.
template <class Real>
Real narrowed(double value) {
  return static_cast<Real>(std::min<double>(value, std::numeric_limits<Real>::max()));
}

// A number that a one-element tensor may override. One on the CPU is read now, and one on the
// parameters' GPU by the kernel.
class Override {
 public:
  Override(const Call& call, const Name& name, double value, const std::optional<Tensor>& tensor)
      : value_(value) {
    if (tensor) take(call, name, *tensor);
  }

  // For a number that the kernel reads while it writes the parameters.
  static Override non_negative(const Call& call, const char* argument, double value,
                               const std::optional<Tensor>& tensor) {
    Override result(call, call.name(argument), value, tensor);
    // A schedule that ends at zero can land just below it by rounding.
    if (result.value_ < 0 && result.value_ > -1e-12) result.value_ = 0;
    if (tensor && result.is_on_device()) require_outside_params(call, call.name(argument), *tensor);
    require_non_negative(call.name(argument), result.value_);
    return result;
  }

  template <class Real>
  [[nodiscard]] Scalar<Real> scalar() const {
    return {static_cast<Real>(value_), as_float_, as_double_};
  }

  [[nodiscard]] double on_host(const Name& name) const {
    if (is_on_device()) name.fail("must be on the CPU");
    return value_;
  }

 private:
  [[nodiscard]] bool is_on_device() const { return as_float_ != nullptr || as_double_ != nullptr; }

  static void require_outside_params(const Call& call, const Name& name, const Tensor& tensor) {
    const View number = floating_view(tensor, name);
    for (const View& param : call.params()) {
      if (overlap(param, number)) name.fail("and a parameter overlap in memory: clone it");
    }
  }

  void take(const Call& call, const Name& name, const Tensor& tensor) {
    const View view = floating_view(tensor, name);
    if (view.reals() != 1 || view.dtype != real_of(view.dtype)) {
      name.fail("must be one float32 or float64 number, got ", describe(view.dtype, view.complex),
                " of shape ", describe(view.sizes, view.rank));
    }
    const bool single = view.dtype == DType::kFloat32;
    if (device_of(tensor).type == aoti_torch_device_type_cpu()) {
      value_ = single ? read(view.as<float>()) : read(view.as<double>());
    } else {
      call.require_device(tensor, name);
      as_float_ = single ? view.as<float>() : nullptr;
      as_double_ = single ? nullptr : view.as<double>();
    }
  }

  double value_;
  const float* as_float_ = nullptr;
  const double* as_double_ = nullptr;
};

// The factors on lr and on weight_decay. Each list has one for every parameter, or is absent.
class ScaleLists {
 public:
  ScaleLists(const Call& call, const std::optional<Tensor>& lr_tensor,
             const std::optional<Floats>& lr, const std::optional<Floats>& weight_decay)
      : lr_(checked(call, "lr_scales", lr)),
        weight_decay_(checked(call, "decay_scales", weight_decay)) {
    if (lr && lr_tensor) call.name("lr_scales").fail("must be None beside an lr_tensor");
  }

  template <class T>
  [[nodiscard]] Scales<RealOf<T>> of(size_t index) const {
    const auto factor = [&](std::span<const double> list) {
      return list.empty() ? 1 : narrowed<RealOf<T>>(list[index]);
    };
    return {factor(lr_), factor(weight_decay_)};
  }

 private:
  static std::span<const double> checked(const Call& call, const char* argument,
                                         const std::optional<Floats>& list) {
    if (!list) return {};
    call.require_one_each(argument, list->size());
    for (int64_t i = 0; i < std::ssize(*list); ++i) {
      require_non_negative(call.name(argument, i), (*list)[i]);
    }
    return *list;
  }

  std::span<const double> lr_;
  std::span<const double> weight_decay_;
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

template <>
struct torch::stable::detail::ToImpl<toc::Text> {
  static toc::Text call(StableIValue value, uint64_t /*build_version*/, bool /*is_internal*/) {
    auto* const handle = torch::stable::detail::to<StringHandle>(value);
    size_t length = 0;
    const char* data = nullptr;
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
    toc::Text text{{data, length}};
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};
