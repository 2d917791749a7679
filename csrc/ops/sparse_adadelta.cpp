#include "rules/sparse_adadelta.h"

#include "ops/adadelta_options.h"
#include "ops/scratch.h"
#include "ops/sparse_arguments.h"
#include "ops/state.h"

namespace toc::sparse {
namespace {

struct Operand {
  const char* argument;
  Views views;
};

// An operand without a view, as the compensation of a wide parameter, is left out.
Table table_of(const Call& call, size_t i, std::initializer_list<Operand> operands, Views logs) {
  const auto index = static_cast<int64_t>(i);
  Table table = table_like(call.params()[i], call.name(operands.begin()->argument, index));
  for (Matrix* rows = table.operands; const auto& [argument, views] : operands) {
    if (!views.empty()) *rows++ = rows_of(views[i], call.name(argument, index));
  }
  if (!logs.empty()) table.log = decay_log_in(logs[i]);
  return table;
}

void sparse_adadelta(const Tensors& param_list, const Tensors& index_list, const Tensors& grad_list,
                     const Tensors& count_list, const Tensors& square_avg_list,
                     const Tensors& acc_delta_list, const Tensors& compensation_list,
                     const Tensors& step_list, const Tensors& log_list, double lr_value,
                     const std::optional<Tensor>& lr_tensor, double rho, double eps,
                     double weight_decay, bool maximize, bool lazy) {
  Call call("sparse_adadelta_", "params", param_list, Use::kWrite);
  const AdadeltaOptions options(call, lr_value, lr_tensor, rho, eps, weight_decay, maximize);
  if (lazy && !log_list.empty()) call.name("decay_logs").fail("must be empty for a lazy step");

  LookupLists lists(call, index_list);
  const Views grads = lists.add_gradients(grad_list);
  lists.add_counts(count_list);
  State state(call, std::nullopt, {});
  const std::initializer_list<Operand> operands = {
      {"params", call.params()},
      {"square_avgs", state.moments("square_avgs", square_avg_list)},
      {"acc_deltas", state.moments("acc_deltas", acc_delta_list)},
      {"compensations", state.compensations(compensation_list)}};
  const Views counters = state.counters("steps", step_list);
  const Views logs = lazy ? Views{} : decay_logs(call, log_list);
  call.require_disjoint();

  Vector<TableStep> all_steps(call.params().size());
  for (const size_t i : call.positions()) {
    TableStep& step = all_steps[i];
    step.table = table_of(call, i, operands, logs);
    step.table.log.tick = DecayLog::tick_of(rho);
    step.table.log.sweep_follows = !lazy && weight_decay != 0;  // Weight decay moves every row.
    step.gradient.rows = rows_of(grads[i], call.name("grads", static_cast<int64_t>(i)));
    step.counter = counters[i].as<float>();
  }
  const DeviceScope scope = call.enter_device();
  const Vector<Lookups> tables = lists.checked();

  const Allocate allocate = scratch_on(call.device());
  const Sorted sorted = sort_lookups(scope.context, tables, allocate);
  for (const Lookups& lookups : tables)
    all_steps[lookups.table].gradient.entries = {lookups, sorted};
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    using Rule = AdadeltaRow<T>;
    Vector<TableStep> steps;
    for (const size_t i : positions) steps.push_back(all_steps[i]);
    update_touched_rows<Rule>(scope.context, options.for_rule<T>(), steps, allocate);
    for (const TableStep& step : steps) {
      if (!step.table.log.sweep_follows) continue;
      sweep_rows<Rule>(scope.context, options.for_rule<T>(), step.table, sorted);
    }
  });
}

void settle_adadelta(const Tensors& square_avg_list, const Tensors& acc_delta_list,
                     const Tensors& log_list) {
  Call call("settle_adadelta_", "square_avgs", square_avg_list, Use::kWrite);
  call.like_params("square_avgs", square_avg_list, Typed::kAsState, Use::kRead);  // Not 16-bit.
  const std::initializer_list<Operand> operands = {
      {"square_avgs", call.params()},
      {"acc_deltas", call.like_params("acc_deltas", acc_delta_list, Typed::kAsState, Use::kWrite)}};
  const Views logs = decay_logs(call, log_list);
  call.require_disjoint();
  Vector<Table> tables;
  for (const size_t i : call.positions()) tables.push_back(table_of(call, i, operands, logs));

  const DeviceScope scope = call.enter_device();
  for (size_t k = 0; k < tables.size(); ++k) {
    with_type(call.params()[call.positions()[k]].dtype,
              [&]<class T> { sweep_rows<CatchUp<RealOf<T>>>(scope.context, {}, tables[k]); });
  }
}

void check_lookups(const Tensors& param_list, const Tensors& index_list) {
  Call call("check_lookups", "params", param_list, Use::kRead);
  const LookupLists lists(call, index_list);
  const DeviceScope scope = call.enter_device();
  static_cast<void>(lists.checked());
}

const Op kSparseAdadelta(
    "sparse_adadelta_(Tensor(a!)[] params, Tensor[] indices, Tensor[] grads, Tensor[] counts, "
    "Tensor(b!)[] square_avgs, Tensor(c!)[] acc_deltas, Tensor(d!)[] compensations, "
    "Tensor(e!)[] steps, Tensor(f!)[] decay_logs, float lr, Tensor? lr_tensor, float rho, "
    "float eps, float weight_decay, bool maximize, bool lazy) -> ()",
    TORCH_BOX(&sparse_adadelta));

const Op kSettleAdadelta(
    "settle_adadelta_(Tensor(a!)[] square_avgs, Tensor(b!)[] acc_deltas, Tensor(c!)[] decay_logs) "
    "-> ()",
    TORCH_BOX(&settle_adadelta));

const Op kCheckLookups("check_lookups(Tensor[] params, Tensor[] indices) -> ()",
                       TORCH_BOX(&check_lookups));

}  // namespace
}  // namespace toc::sparse
