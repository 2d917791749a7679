// The ops that drive L-BFGS's state machine. torch_optim_cuda/_lbfgs_solver.py owns their tensors.
#include "launch/lbfgs.h"

#include <algorithm>
#include <limits>

#include "ops/lbfgs_buffers.h"
#include "ops/options.h"
#include "ops/scratch.h"

namespace toc {
namespace {

using namespace lbfgs;

template <class Real>
void measure(const Context& context, const Call& call, const Buffers& buffers, Views grads,
             const Allocate& allocate, Problem<Real>& problem) {
  problem.measures.data = array_of<double>(allocate, int64_t{Partials::kMost} * kMeasureCount);
  buffers.for_each_type([&]<class T, class Wide, bool kLimited>(std::span<const size_t> positions) {
    if constexpr (std::is_same_v<Wide, Real>) {
      Batch<typename Rules<T, Real, kLimited>::Measure> batch(positions.size());
      for (const size_t i : positions) {
        const View& param = call.params()[i];
        batch.add(
            param,
            problem.vectors.to_measure(param.strided(), grads[i].strided(), buffers.offset(i)).all);
      }
      reduce_elements(context, problem.measure_options(), batch, problem.measures);
    }
  });
}

void move_params(const Context& context, const Call& call, const Buffers& buffers) {
  buffers.for_each_type([&]<class T, class Real, bool kLimited>(std::span<const size_t> positions) {
    if (buffers.batched()) {
      return move_batch<T, kLimited>(context, buffers.vectors<RealOf<T>>(),
                                     buffers.rows<T>(call.params()));
    }
    const Vectors<Real> vectors = buffers.vectors<Real>();
    Batch<typename Rules<T, Real, kLimited>::Mover> batch(positions.size());
    for (const size_t i : positions) {
      const View& param = call.params()[i];
      batch.add(param, vectors.to_move(param.strided(), buffers.offset(i)).all);
    }
    for_each_element(context, vectors.move_options(), batch);
  });
}

Scalar<double> losses_of_batch(const Call& call, int64_t count,
                               const std::optional<Tensor>& tensor) {
  const Name name = call.name("loss_tensor");
  if (!tensor) name.fail("is needed for a batch");
  const View view = floating_view(*tensor, name);
  call.require_device(*tensor, name);
  if (view.reals() != count || view.dtype != real_of(view.dtype) || !view.contiguous) {
    name.fail("must have dtype float32 or float64 and ", count, " contiguous numbers, but has ",
              describe(view.dtype, view.complex), " and shape ", describe(view.sizes, view.rank));
  }
  require_aligned(view, name);
  if (view.dtype == DType::kFloat32) return {0, view.as<float>(), nullptr};
  return {0, nullptr, view.as<double>()};
}

void* host_report(Call& call, const Tensor& tensor) {
  const Name name = call.name("report");
  const View view = floating_view(tensor, name);
  if (view.dtype != DType::kFloat64 || view.reals() != Machine::kStoredDoubles ||
      !view.contiguous || device_of(tensor).type != aoti_torch_device_type_cpu()) {
    name.fail("must have dtype float64 and the machine's shape, contiguous on the CPU");
  }
  call.add_packed("report", {}, view);
  return view.data;
}

double tolerance(const Name& name, std::optional<double> value) {
  if (value) require_non_negative(name, *value);
  return value.value_or(-1);
}

// The machine's precision is that of the narrowest parameter's arithmetic.
double epsilon_of(Views params) {
  const bool all_double =
      std::ranges::all_of(params, [](const View& param) { return param.dtype == DType::kFloat64; });
  return all_double ? std::numeric_limits<double>::epsilon()
                    : std::numeric_limits<float>::epsilon();
}

double* totals_of(const Call& call, const Buffers& buffers, const Tensor& totals, int capacity) {
  if (buffers.batched()) call.name("totals").fail("are for one problem, not for a batch");
  return buffers.get<double>("totals", totals, DType::kFloat64, {count_of_totals(capacity)});
}

void lbfgs_survey(const Tensors& params, const Tensors& grad_list, const Tensor& vectors,
                  const Tensor& machine, const std::optional<Tensor>& limits,
                  const Tensors& history_parts, const Tensor& totals, bool line_search,
                  bool maximize) {
  Call call("lbfgs_survey_", "params", params, Use::kRead);
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kRead);
  const Buffers buffers(call, vectors, machine, limits);
  const StoredHistory stored = buffers.history(history_parts);
  double* out = totals_of(call, buffers, totals, stored.capacity);
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  const Allocate allocate = scratch_on(call.device());
  buffers.with_types(stored, [&]<class Real, class Stored> {
    Problem<Real> problem{};
    problem.settings.line_search = line_search;
    problem.sign = maximize ? -1 : 1;
    problem.vectors = buffers.vectors<Real>();
    problem.gram.capacity = stored.capacity;
    measure(scope.context, call, buffers, grads, allocate, problem);
    survey<Real, Stored>(scope.context, problem, stored.history, allocate, out);
  });
}

void lbfgs_advance(const Tensors& params, const Tensors& grad_list, const Tensor& vectors,
                   const Tensor& machine, const std::optional<Tensor>& limits,
                   const Tensors& history_parts, const Tensor& gram_matrices, const Tensor& scales,
                   const std::optional<Tensor>& report, double loss_value,
                   const std::optional<Tensor>& loss_tensor, double loss_epsilon, int64_t phase,
                   bool move, double lr, int64_t max_iter, std::optional<int64_t> max_eval,
                   std::optional<double> tolerance_grad, std::optional<double> tolerance_change,
                   bool line_search, bool maximize, const std::optional<Tensor>& totals) {
  Call call("lbfgs_advance_", "params", params, Use::kWrite);
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kRead);
  const Buffers buffers(call, vectors, machine, limits);
  if (buffers.batched()) buffers.require_rows("grads", grads);
  if (buffers.batched() && report) call.name("report").fail("must be None for a batch");
  const StoredHistory stored = buffers.history(history_parts);
  const int64_t capacity = stored.capacity;
  Gram gram{};
  gram.capacity = stored.capacity;
  gram.r_inverse =
      buffers.get<double>("gram", gram_matrices, DType::kFloat64, {2, capacity, capacity});
  gram.yy = gram.r_inverse + capacity * capacity;
  gram.scales = buffers.get<Term>("scales", scales, DType::kFloat64, {capacity, 2});
  const Scalar<double> loss =
      buffers.batched()
          ? losses_of_batch(call, buffers.count(), loss_tensor)
          : Override(call, call.name("loss"), loss_value, loss_tensor).scalar<double>();
  require_non_negative(call.name("lr"), lr);
  require_non_negative(call.name("loss_epsilon"), loss_epsilon);
  if (phase < 0 || phase > static_cast<int64_t>(Phase::kPair))
    call.name("phase").fail("must be 0, 1 or 2");
  const double epsilon = epsilon_of(call.params());
  const Settings settings{
      .phase = static_cast<Phase>(phase),
      .line_search = line_search,
      .capacity = stored.capacity,
      .lr = lr,
      .max_iter = static_cast<double>(max_iter),
      .max_eval = max_eval ? static_cast<double>(*max_eval) : INFINITY,
      .tolerance_grad = tolerance(call.name("tolerance_grad"), tolerance_grad),
      .tolerance_change = tolerance(call.name("tolerance_change"), tolerance_change),
      .precision = {epsilon, std::max(loss_epsilon, epsilon)}};
  void* report_memory = report ? host_report(call, *report) : nullptr;
  double* agreed = totals ? totals_of(call, buffers, *totals, stored.capacity) : nullptr;
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  const Allocate allocate = scratch_on(call.device());
  const auto problem_of = [&]<class Real>(const Vectors<Real>& flat) {
    return Problem<Real>{settings, loss, maximize ? -1.0 : 1.0, flat, gram, {}};
  };
  if (buffers.batched()) {
    return buffers.for_each_type(
        [&]<class T, class, bool kLimited>(std::span<const size_t> /*positions*/) {
          advance_batch<T, kLimited>(scope.context, problem_of(buffers.vectors<RealOf<T>>()),
                                     stored.history, allocate, buffers.rows<T>(call.params()),
                                     buffers.rows<T>(grads), move);
        });
  }
  buffers.with_types(stored, [&]<class Real, class Stored> {
    Problem<Real> problem = problem_of(buffers.vectors<Real>());
    if (agreed == nullptr) {
      measure(scope.context, call, buffers, grads, allocate, problem);
    } else {
      problem.measures = {agreed, 1};
      problem.agreed = agreed;
    }
    advance<Real, Stored>(
        scope.context, problem, stored.history, allocate,
        [&] {
          if (move) move_params(scope.context, call, buffers);
        },
        report_memory);
  });
}

void lbfgs_move(const Tensors& params, const Tensor& vectors, const Tensor& machine,
                const std::optional<Tensor>& limits) {
  Call call("lbfgs_move_", "params", params, Use::kWrite);
  const Buffers buffers(call, vectors, machine, limits);
  call.require_disjoint();
  move_params(call.enter_device().context, call, buffers);
}

const Op kLbfgsAdvance(
    "lbfgs_advance_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!) vectors, Tensor(c!) machine, "
    "Tensor? limits, Tensor(d!)[] history, Tensor(e!) gram, Tensor(f!) scales, Tensor(g!)? report, "
    "float loss, Tensor? loss_tensor, "
    "float loss_epsilon, int phase, bool move, float lr, int max_iter, int? max_eval, "
    "float? tolerance_grad, float? tolerance_change, bool line_search, bool maximize, "
    "Tensor? totals=None) -> ()",
    TORCH_BOX(&lbfgs_advance));

// For a shard. Once the ranks have merged their `totals`, `lbfgs_advance_` takes them.
const Op kLbfgsSurvey(
    "lbfgs_survey_(Tensor[] params, Tensor[] grads, Tensor(a!) vectors, Tensor machine, "
    "Tensor? limits, Tensor[] history, Tensor(b!) totals, bool line_search, bool maximize) -> ()",
    TORCH_BOX(&lbfgs_survey));

const Op kLbfgsMove(
    "lbfgs_move_(Tensor(a!)[] params, Tensor vectors, Tensor machine, Tensor? limits) -> ()",
    TORCH_BOX(&lbfgs_move));

}  // namespace
}  // namespace toc
