#include "ops/adadelta_options.h"
#include "ops/state.h"

namespace toc {
namespace {

void adadelta(const Tensors& param_list, const Tensors& grad_list, const Tensors& square_avg_list,
              const Tensors& acc_delta_list, const Tensors& compensation_list,
              const Tensors& step_list, const std::optional<Tensor>& layout, const Integers& rows,
              double lr_value, const std::optional<Tensor>& lr_tensor, double rho, double eps,
              double weight_decay, bool maximize, const std::optional<Floats>& lr_scales,
              const std::optional<Floats>& decay_scales) {
  Call call("adadelta_", "params", param_list, Use::kWrite);
  const AdadeltaOptions options(call, lr_value, lr_tensor, rho, eps, weight_decay, maximize);
  const ScaleLists scales(call, lr_tensor, lr_scales, decay_scales);

  const Views params = call.params();
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kRead);
  State state(call, layout, rows);
  const Views square_avgs = state.moments("square_avgs", square_avg_list);
  const Views acc_deltas = state.moments("acc_deltas", acc_delta_list);
  const Views compensations = state.compensations(compensation_list);
  const Views steps = state.counters("steps", step_list);
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<Adadelta<T>> batch(positions.size());
    for (const size_t i : positions) {
      batch.add(params[i],
                {params[i].strided(), grads[i].strided(), square_avgs[i].strided(),
                 acc_deltas[i].strided(), kIs16Bit<T> ? compensations[i].strided() : Strided{}},
                scales.of<T>(i));
    }
    for_each_element(scope.context, options.for_rule<T>(), batch);
  });
  state.increment(scope.context, {steps});
}

const Op kAdadelta(
    "adadelta_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] square_avgs, "
    "Tensor(c!)[] acc_deltas, Tensor(d!)[] compensations, Tensor(e!)[] steps, Tensor? layout, "
    "int[] rows, float lr, Tensor? lr_tensor, float rho, float eps, float weight_decay, "
    "bool maximize, float[]? lr_scales=None, float[]? decay_scales=None) -> ()",
    TORCH_BOX(&adadelta));

}  // namespace
}  // namespace toc
