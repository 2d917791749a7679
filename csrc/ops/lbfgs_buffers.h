// Checks the tensors that hold an L-BFGS problem. Those of a batch have one more dimension, first.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "launch/lbfgs.h"
#include "ops/call.h"

namespace toc::lbfgs {

struct StoredHistory {
  History history;
  DType dtype;
  int capacity;
};

class Buffers {
 public:
  Buffers(Call& call, const Tensor& vectors, const Tensor& machine,
          const std::optional<Tensor>& limits)
      : call_(call), batched_(floating_view(machine, call.name("machine")).rank == 2) {
    offsets_.reserve(call.params().size());
    for (const View& param : call.params()) {
      offsets_.push_back(width_);
      width_ += param.reals();
      if (param.dtype == DType::kFloat64) real_ = param.dtype;
    }
    if (batched_) {
      require_rows("params", call.params());
      count_ = call.params()[0].sizes[0];
      width_ /= count_;
    }
    const int64_t padding = batched_ ? kPaddingInBatch : kPadding;
    length_ = std::max<int64_t>(ceil_div(width_, padding), 1) * padding;
    vectors_ = get("vectors", vectors, real_, {kVectorCount, length_});
    machine_ = get<Machine>("machine", machine, DType::kFloat64, {Machine::kStoredDoubles});
    if (limits) {
      own_limits_ = batched_ && floating_view(*limits, call.name("limits")).rank == 3;
      limits_ = check("limits", *limits, real_, {kLimitCount, length_}, own_limits_);
    }
  }

  [[nodiscard]] bool batched() const { return batched_; }
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] DType real() const { return real_; }
  [[nodiscard]] int64_t offset(size_t param) const { return offsets_[param]; }

  template <class Real>
  [[nodiscard]] Vectors<Real> vectors() const {
    return {count_,
            length_,
            machine_,
            static_cast<Real*>(vectors_),
            static_cast<Real*>(limits_),
            own_limits_ ? kLimitCount * length_ : 0};
  }

  template <class T>
  [[nodiscard]] BatchRows<T> rows(Views views) const {
    return {views[0].as<T>(), width_};
  }

  void require_rows(const char* argument, Views views) const {
    const View& view = views[0];
    if (views.size() > 1 || view.rank == 0 || view.numel == 0 || !view.contiguous ||
        !is_aligned(view.data, byte_size(view.dtype))) {
      call_.name(argument).fail(
          "of a batch must be one contiguous tensor, with a row for each problem");
    }
  }

  template <class T = void>
  T* get(const char* argument, TensorRef tensor, DType dtype,
         std::initializer_list<int64_t> shape) const {
    return static_cast<T*>(check(argument, tensor, dtype, shape, batched_));
  }

  [[nodiscard]] StoredHistory history(const Tensors& parts) const {
    const Name name = call_.name("history");
    const size_t most_parts = batched_ ? 1 : History::kMostParts;
    if (parts.empty() || parts.size() > most_parts) {
      name.fail("must have from 1 to ", most_parts, " parts, but has length ", parts.size());
    }
    const DType dtype = batched_ ? real_ : floating_view(parts[0], name).dtype;
    if (byte_size(dtype) > byte_size(real_)) name.fail("has a wider dtype than vectors");
    StoredHistory stored{.history = {}, .dtype = dtype, .capacity = 0};
    for (size_t i = 0; i < parts.size(); ++i) {
      const View view = floating_view(parts[i], name);
      const int64_t pairs =
          std::clamp<int64_t>(view.rank > 2 ? view.sizes[view.rank - 3] : 1, 1, 1 << 20);
      stored.history.parts[i] = get("history", parts[i], dtype, {pairs, 2, length_});
      stored.history.ends[i] = stored.capacity += static_cast<int>(pairs);
    }
    return stored;
  }

  // Calls `function.template operator()<T, Real, kLimited>(positions)` for each type of parameter.
  template <class Function>
  void for_each_type(const Function& function) const {
    call_.for_each_type([&]<class T>(std::span<const size_t> positions) {
      const auto with = [&]<class Real> {
        if (limits_ != nullptr) return function.template operator()<T, Real, true>(positions);
        function.template operator()<T, Real, false>(positions);
      };
      if (real_ == DType::kFloat64) return with.template operator()<double>();
      with.template operator()<RealOf<T>>();
    });
  }

  // Calls `function.template operator()<Real, Stored>()` for the vectors' and the history's types.
  template <class Function>
  void with_types(const StoredHistory& stored, const Function& function) const {
    with_type(stored.dtype, [&]<class Stored> {
      if (real_ == DType::kFloat64) return function.template operator()<double, Stored>();
      if constexpr (sizeof(Stored) <= sizeof(float)) function.template operator()<float, Stored>();
    });
  }

 private:
  void* check(const char* argument, TensorRef tensor, DType dtype,
              std::initializer_list<int64_t> shape_of_one, bool for_each) const {
    Vector<int64_t> shape(shape_of_one);
    if (for_each) shape.insert(shape.begin(), count_);
    const Name name = call_.name(argument);
    const View view = floating_view(tensor, name);
    call_.require_device(tensor, name);
    require_array(view, dtype, shape, 16, name);
    call_.add_packed(argument, {}, view);
    return view.data;
  }

  Call& call_;
  bool batched_;
  bool own_limits_ = false;
  Vector<int64_t> offsets_;
  int64_t count_ = 1;
  int64_t width_ = 0;
  int64_t length_ = 0;
  DType real_ = DType::kFloat32;
  void* vectors_ = nullptr;
  void* limits_ = nullptr;
  Machine* machine_ = nullptr;
};

}  // namespace toc::lbfgs
