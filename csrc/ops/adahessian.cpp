#include "rules/adahessian.h"

#include <algorithm>

#include "ops/options.h"
#include "ops/state.h"

namespace toc {
namespace {

// Block means pass through a scratch buffer. It is reused from this size on, so that it does not
// grow with the model.
constexpr int64_t kScratchBytes = int64_t{8} << 20;

struct Operands {
  Views params, grads, curvatures, exp_avgs, exp_hessian_diag_sqs, compensations;
  Views steps, hessian_steps;
  Difference difference;
  ScaleLists scales;
  std::optional<int64_t> block;

  // Real numbers in each of a parameter's averaging blocks. A convolution's kernel spans all
  // dimensions after the first two.
  [[nodiscard]] int64_t block_length(size_t i) const {
    const View& param = params[i];
    if (curvatures.empty() || param.numel == 0) return 1;
    const int64_t kernel = param.rank > 2 ? param.numel / (param.sizes[0] * param.sizes[1]) : 1;
    const int64_t length = std::min(block.value_or(kernel), param.numel);
    return length > 1 ? length * param.parts() : 1;
  }

  [[nodiscard]] int64_t scratch_bytes(size_t i) const {
    const int64_t length = block_length(i);
    if (length == 1) return 0;
    return BlockParts(params[i].reals(), length).room() * byte_size(real_of(params[i].dtype));
  }
};

// Collects the parameters of one storage type into launches.
template <class T>
class Update {
 public:
  using Real = RealOf<T>;

  Update(const Context& context, const Operands& operands, const AdaHessianOptions<Real>& options,
         std::span<char> scratch)
      : context_(context), x_(operands), options_(options), scratch_(scratch) {}

  void run(std::span<const size_t> positions) {
    wide_.updates.tasks.reserve(positions.size());
    for (const size_t i : positions) {
      if (std::cmp_greater(used_ + x_.scratch_bytes(i), scratch_.size())) launch();
      if (kIs16Bit<T> && !x_.curvatures.empty() && x_.curvatures[i].dtype == x_.params[i].dtype) {
        add(i, narrow_);
      } else {
        add(i, wide_);
      }
    }
    launch();
  }

 private:
  template <class Measured>
  struct Batches {
    Batch<CurvatureSize<T, Measured>> means;
    Batch<AdaHessian<T, Measured>> updates;
  };

  template <class Measured>
  void add(size_t i, Batches<Measured>& batches) {
    const View& param = x_.params[i];
    const int64_t block = x_.block_length(i);
    const Strided measured = x_.curvatures.empty() ? param.absent() : x_.curvatures[i].strided();
    if (block == 1) return add_update(i, batches.updates, measured, block);

    auto* means = reinterpret_cast<Real*>(scratch_.data() + used_);
    used_ += x_.scratch_bytes(i);
    const bool differenced = options_.delta != 0;
    batches.means.add(param,
                      {measured, differenced ? param.strided() : x_.curvatures[i].absent(),
                       differenced ? x_.grads[i].strided() : x_.curvatures[i].absent()},
                      {means, block, x_.difference.least_relative<T>(i)}, Order::kRowMajor);
    add_update(i, wide_.updates, {.data = means}, block);
  }

  template <class Rule>
  void add_update(size_t i, Batch<Rule>& batch, Strided measured, int64_t block) const {
    batch.add(x_.params[i],
              {x_.params[i].strided(), x_.grads[i].strided(), measured, x_.exp_avgs[i].strided(),
               x_.exp_hessian_diag_sqs[i].strided(),
               kIs16Bit<T> ? x_.compensations[i].strided() : Strided{}},
              {.steps = x_.steps[i].as<float>(),
               .measurements = x_.hessian_steps[i].as<float>(),
               .block = block,
               .least_relative = x_.difference.least_relative<T>(i),
               .scales = x_.scales.of<T>(i)});
  }

  void launch() {
    mean_of_each_block(context_, {options_.delta}, narrow_.means);
    mean_of_each_block(context_, {options_.delta}, wide_.means);
    for_each_element(context_, options_, narrow_.updates);
    for_each_element(context_, options_, wide_.updates);
    narrow_ = {};
    wide_ = {};
    used_ = 0;
  }

  const Context& context_;
  const Operands& x_;
  AdaHessianOptions<Real> options_;
  std::span<char> scratch_;
  int64_t used_ = 0;
  Batches<T> narrow_;
  Batches<Real> wide_;
};

int64_t scratch_bytes(const Operands& operands) {
  int64_t total = 0;
  int64_t largest = 0;
  for (size_t i = 0; i < operands.params.size(); ++i) {
    const int64_t bytes = operands.scratch_bytes(i);
    total += bytes;
    largest = std::max(largest, bytes);
  }
  return std::max(largest, std::min(total, kScratchBytes));
}

void require_beta(const Name& name, double value) {
  if (!(value >= 0 && value < 1)) name.fail("must be at least 0 and below 1, got ", value);
}

void adahessian(const Tensors& params, const Tensors& grads, const Tensors& curvatures,
                const Tensors& exp_avgs, const Tensors& exp_hessian_diag_sqs,
                const Tensors& compensations, const Tensors& steps, const Tensors& hessian_steps,
                const std::optional<Tensor>& layout, const Integers& rows, double lr_value,
                const std::optional<Tensor>& lr_tensor, double beta1_value,
                const std::optional<Tensor>& beta1_tensor, double beta2, double eps,
                double weight_decay, double hessian_power, std::optional<int64_t> block,
                double max_update, bool bias_correction, bool maximize, bool skip_non_finite,
                std::optional<double> delta, const Integers& precisions,
                const std::optional<Floats>& lr_scales, const std::optional<Floats>& decay_scales) {
  Call call("adahessian_", "params", params, Use::kWrite);
  const auto lr = Override::non_negative(call, "lr", lr_value, lr_tensor);
  const double beta1 =
      Override(call, call.name("beta1"), beta1_value, beta1_tensor).on_host(call.name("beta1"));
  require_beta(call.name("beta1"), beta1);
  require_beta(call.name("beta2"), beta2);
  require_non_negative(call.name("eps"), eps);
  require_non_negative(call.name("weight_decay"), weight_decay);
  require_non_negative(call.name("hessian_power"), hessian_power);
  if (block && *block < 1) call.name("block").fail("must be at least 1, got ", *block);
  if (!(max_update > 0)) call.name("max_update").fail("must be above 0, got ", max_update);

  State state(call, layout, rows);
  const Operands operands{
      .params = call.params(),
      .grads = call.like_params("grads", grads, Typed::kAsParam, Use::kRead),
      .curvatures = call.like_params("curvatures", curvatures, Typed::kAsEither, Use::kReadOrEmpty),
      .exp_avgs = state.moments("exp_avgs", exp_avgs),
      .exp_hessian_diag_sqs = state.moments("exp_hessian_diag_sqs", exp_hessian_diag_sqs),
      .compensations = state.compensations(compensations),
      .steps = state.counters("steps", steps),
      .hessian_steps = state.counters("hessian_steps", hessian_steps),
      .difference = Difference(call, delta, precisions),
      .scales = ScaleLists(call, lr_tensor, lr_scales, decay_scales),
      .block = block};
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  std::optional<Tensor> storage;
  std::span<char> scratch;
  if (const int64_t bytes = scratch_bytes(operands); bytes > 0) {
    storage = allocate_bytes(bytes, call.device());
    scratch = {static_cast<char*>(storage->data_ptr()), static_cast<size_t>(bytes)};
  }
  const bool measured = !curvatures.empty();
  state.increment(scope.context, {operands.steps, measured ? operands.hessian_steps : Views{}});
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    using Real = RealOf<T>;
    const AdaHessianOptions<Real> options{
        .lr = lr.scalar<Real>(),
        .first = Decay<Real>::of(beta1),
        .second = measured ? Decay<Real>::of(beta2) : Decay<Real>::of(beta2).paused(),
        .eps = static_cast<Real>(eps),
        .weight_decay = static_cast<Real>(weight_decay),
        .half_power = static_cast<Real>(hessian_power / 2),
        .max_update = static_cast<Real>(max_update),
        .grad_sign = static_cast<Real>(maximize ? -1 : 1),
        .delta = static_cast<Real>(measured ? operands.difference.delta() : 0),
        .bias_correction = bias_correction,
        .skip_non_finite = skip_non_finite};
    Update<T>(scope.context, operands, options, scratch).run(positions);
  });
}

const Op kAdahessian(
    "adahessian_(Tensor(a!)[] params, Tensor[] grads, Tensor[] curvatures, "
    "Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_hessian_diag_sqs, Tensor(d!)[] compensations, "
    "Tensor(e!)[] steps, Tensor(f!)[] hessian_steps, Tensor? layout, int[] rows, float lr, "
    "Tensor? lr_tensor, float beta1, Tensor? beta1_tensor, float beta2, float eps, "
    "float weight_decay, float hessian_power, int? block, float max_update, "
    "bool bias_correction, bool maximize, bool skip_non_finite, float? delta, int[] precisions, "
    "float[]? lr_scales=None, float[]? decay_scales=None) -> ()",
    TORCH_BOX(&adahessian));

}  // namespace
}  // namespace toc
