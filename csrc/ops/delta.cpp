#include "launch/delta.h"

#include <array>

#include "ops/options.h"
#include "ops/overlap.h"
#include "ops/state.h"

namespace toc {
namespace {

class RuleOptions {
 public:
  RuleOptions(const Call& call, double lr, const std::optional<Tensor>& lr_tensor, double momentum,
              bool maximize)
      : lr_(Override::non_negative(call, "lr", lr, lr_tensor)),
        momentum_(momentum),
        maximize_(maximize) {
    require_non_negative(call.name("momentum"), momentum);
  }

  template <class T>
  [[nodiscard]] DeltaRule<T>::Options as() const {
    using Real = RealOf<T>;
    return {lr_.scalar<Real>(), static_cast<Real>(momentum_),
            static_cast<Real>(maximize_ ? -1 : 1)};
  }

 private:
  Override lr_;
  double momentum_;
  bool maximize_;
};

void delta_rule(const Tensors& param_list, const Tensors& grad_list, const Tensors& previous_list,
                const Tensors& compensation_list, const std::optional<Tensor>& layout,
                const Integers& rows, double lr, const std::optional<Tensor>& lr_tensor,
                double momentum, bool maximize, const std::optional<Floats>& lr_scales) {
  Call call("delta_rule_", "params", param_list, Use::kWrite);
  const ScaleLists scales(call, lr_tensor, lr_scales, std::nullopt);
  const RuleOptions options(call, lr, lr_tensor, momentum, maximize);
  const Views params = call.params();
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kRead);
  State state(call, layout, rows);
  const Views previous = state.moments("previous_grads", previous_list);
  const Views compensations = state.compensations(compensation_list);
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<DeltaRule<T>> batch(positions.size());
    for (const size_t i : positions) {
      batch.add(params[i],
                {params[i].strided(), grads[i].strided(), previous[i].strided(),
                 kIs16Bit<T> ? compensations[i].strided() : Strided{}},
                scales.of<T>(i));
    }
    for_each_element(scope.context, options.as<T>(), batch);
  });
}

// A call on one weight matrix, whose other arguments are plain arrays.
class LayerCall : public Call {
 public:
  LayerCall(const char* op, const Tensors& weights, Use use) : Call(op, "weight", weights, use) {
    if (weights.size() != 1) name("weight").fail("must be a list of one tensor");
    require_array(weight(), weight().dtype, std::array{kAnySize, kAnySize},
                  byte_size(weight().dtype), name("weight"));
  }

  [[nodiscard]] const View& weight() const { return params()[0]; }
  [[nodiscard]] int64_t outputs() const { return weight().sizes[0]; }
  [[nodiscard]] int64_t inputs() const { return weight().sizes[1]; }

  View array(const char* argument, const Tensor& tensor, DType dtype,
             std::initializer_list<int64_t> shape, Use use) {
    const View view = floating_view(tensor, name(argument));
    require_device(tensor, name(argument));
    require_array(view, dtype, shape, byte_size(dtype), name(argument));
    add_list(argument, {view}, use);
    return view;
  }
};

void factored_delta_rule(const Tensors& weights, const Tensor& output_grad_tensor,
                         const Tensor& input_tensor, const Tensor& previous_output_grad_tensor,
                         const Tensor& previous_input_tensor, const Tensor& previous_rows_tensor,
                         const std::optional<Tensor>& compensation_tensor, double lr,
                         const std::optional<Tensor>& lr_tensor, double momentum, bool maximize) {
  constexpr int64_t kMostRows = 1 << 20;
  LayerCall call("factored_delta_rule_", weights, Use::kWrite);
  const RuleOptions options(call, lr, lr_tensor, momentum, maximize);
  const DType dtype = call.weight().dtype;
  const View output_grads =
      call.array("output_grads", output_grad_tensor, dtype, {kAnySize, call.outputs()}, Use::kRead);
  const int64_t rows = output_grads.sizes[0];
  const View inputs = call.array("inputs", input_tensor, dtype, {rows, call.inputs()}, Use::kRead);
  // The search for overlap lets a gradient be its parameter, but a factor is read many times.
  if (overlap(output_grads, call.weight()) || overlap(inputs, call.weight())) {
    call.name("weight").fail("and a factor overlap in memory: clone the factor");
  }
  const View previous_output_grads =
      call.array("previous_output_grads", previous_output_grad_tensor, dtype,
                 {kAnySize, call.outputs()}, Use::kWrite);
  const int64_t room = previous_output_grads.sizes[0];
  if (room < rows || room > kMostRows) {
    call.name("previous_output_grads")
        .fail("must have from ", rows, " (the batch) to ", kMostRows, " rows, but has ", room);
  }
  const View previous_inputs = call.array("previous_inputs", previous_input_tensor, dtype,
                                          {room, call.inputs()}, Use::kWrite);
  const View previous_rows =
      call.array("previous_rows", previous_rows_tensor, DType::kFloat32, {}, Use::kWrite);
  if (compensation_tensor.has_value() != (dtype != real_of(dtype))) {
    call.name("compensation").fail("must be given if and only if the weight has 16 bits");
  }
  float* compensation = compensation_tensor
                            ? call.array("compensation", *compensation_tensor, DType::kFloat32,
                                         {call.outputs(), call.inputs()}, Use::kWrite)
                                  .as<float>()
                            : nullptr;
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  if (call.weight().numel == 0) return;
  with_type(dtype, [&]<class T> {
    delta::update<T>(scope.context, {call.outputs(),
                                     call.inputs(),
                                     call.weight().as<T>(),
                                     compensation,
                                     {output_grads.as<T>(), inputs.as<T>(), static_cast<int>(rows)},
                                     {previous_output_grads.as<T>(), previous_inputs.as<T>(),
                                      static_cast<int>(room)},
                                     previous_rows.as<float>(),
                                     options.as<T>()});
  });
}

Tensor delta_forward(const Tensors& weights, const Tensor& input_tensor,
                     const std::optional<Tensor>& bias_tensor, int64_t activation) {
  LayerCall call("delta_forward", weights, Use::kRead);
  const DType dtype = call.weight().dtype;
  const View input =
      call.array("input", input_tensor, dtype, {kAnySize, call.inputs()}, Use::kRead);
  const char* bias =
      bias_tensor ? call.array("bias", *bias_tensor, dtype, {call.outputs()}, Use::kRead).data
                  : nullptr;
  if (activation < 0 || activation >= static_cast<int64_t>(Activation::kCount)) {
    call.name("activation").fail("must be 0, 1, 2 or 3, got ", activation);
  }

  const DeviceScope scope = call.enter_device();
  const int64_t rows = input.sizes[0];
  Tensor output = allocate_matrix(rows, call.outputs(), input_tensor);
  if (rows == 0 || call.outputs() == 0) return output;
  with_type(dtype, [&]<class T> {
    delta::forward<T>(scope.context,
                      {rows, call.outputs(), call.inputs(), input.as<T>(), call.weight().as<T>(),
                       reinterpret_cast<const T*>(bias), static_cast<T*>(output.data_ptr()),
                       static_cast<Activation>(activation)});
  });
  return output;
}

int64_t capture_id_op(const Tensor& like) {
  floating_view(like, {"capture_id", "like"});
  return capture_id(DeviceScope(device_of(like)).context);
}

const Op kCaptureId("capture_id(Tensor like) -> int", TORCH_BOX(&capture_id_op));

const Op kDeltaRule(
    "delta_rule_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] previous_grads, "
    "Tensor(c!)[] compensations, Tensor? layout, int[] rows, float lr, Tensor? lr_tensor, "
    "float momentum, bool maximize, float[]? lr_scales=None) -> ()",
    TORCH_BOX(&delta_rule));

const Op kFactoredDeltaRule(
    "factored_delta_rule_(Tensor(a!)[] weight, Tensor output_grads, Tensor inputs, "
    "Tensor(b!) previous_output_grads, Tensor(c!) previous_inputs, Tensor(d!) previous_rows, "
    "Tensor(e!)? compensation, float lr, Tensor? lr_tensor, float momentum, bool maximize) -> ()",
    TORCH_BOX(&factored_delta_rule));

const Op kDeltaForward(
    "delta_forward(Tensor[] weight, Tensor input, Tensor? bias, int activation) -> Tensor",
    TORCH_BOX(&delta_forward));

}  // namespace
}  // namespace toc
