#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "launch/rows.h"
#include "ops/options.h"
#include "ops/scratch.h"
#include "ops/state.h"
#include "rules/mirror/simplex.h"
#include "rules/mirror/step.h"

namespace toc {
namespace {

using mirror::Map;

struct MapInfo {
  std::string_view name;
  Map map;
  bool has_simplex_form;
  bool has_remainder;
};

constexpr std::array<MapInfo, 7> kMaps{{
    {"negative_entropy", Map::kNegativeEntropy, true, true},
    {"euclidean", Map::kEuclidean, true, false},
    {"log_barrier", Map::kLogBarrier, true, false},
    {"reverse_kl", Map::kReverseKl, true, false},
    {"signed_entropy", Map::kSignedEntropy, false, true},
    {"p_norm", Map::kPNorm, false, true},
    {"elastic_net", Map::kElasticNet, false, true},
}};

const MapInfo& find_map(const Call& call, const std::string& name) {
  for (const MapInfo& info : kMaps) {
    if (info.name == name) return info;
  }
  std::string known;
  for (const MapInfo& info : kMaps) known.append(known.empty() ? "" : ", ").append(info.name);
  call.name("mirror_map").fail("must be one of ", known, ", got '", name, "'");
}

// As in torch, a tensor without dimensions counts as having one.
void require_simplex(const Call& call, const MapInfo& info, int64_t dim) {
  const Name name = call.name("simplex_dim");
  if (!info.has_simplex_form) name.fail("must be None, since ", info.name, " has no simplex form");
  for (size_t i = 0; i < call.params().size(); ++i) {
    const View& param = call.params()[i];
    if (param.complex) name.fail("needs real parameters, but parameter ", i, " is complex");
    if (const int rank = std::max(param.rank, 1); dim < -rank || dim >= rank) {
      name.fail("is ", dim, ", which is out of range for parameter ", i, " of shape ",
                describe(param.sizes, param.rank));
    }
  }
}

// The checked tensors of a call. A list is empty where that state does not exist.
struct Lists {
  Views params;
  Views grads;
  Views buffers;
  Views remainders;
  Views compensations;
  ScaleLists scales;
};

template <template <class> class RuleOf, class T, class Rule = RuleOf<T>>
void step_elements(const Context& context, const typename Rule::Options& options,
                   const Lists& lists, std::span<const size_t> positions) {
  Batch<Rule> batch(positions.size());
  for (const size_t i : positions) {
    const View& param = lists.params[i];
    const auto of = [&](Views list) { return list.empty() ? param.absent() : list[i].strided(); };
    const auto scales = lists.scales.of<T>(i);
    if constexpr (HasSeldomOperand<Rule>) {
      batch.add(param,
                {param.strided(), of(lists.grads), of(lists.buffers), of(lists.remainders),
                 of(lists.compensations)},
                scales);
    } else {
      batch.add(param,
                {param.strided(), of(lists.grads), of(lists.buffers), of(lists.compensations)},
                scales);
    }
  }
  for_each_element(context, options, batch);
}

template <class T>
void step_elements(const Context& context, const mirror::Options<RealOf<T>>& options,
                   const Lists& lists, std::span<const size_t> positions) {
  switch (options.map) {
    case Map::kEuclidean:
      return step_elements<mirror::EuclideanStep, T>(context, options, lists, positions);
    case Map::kNegativeEntropy:
    case Map::kSignedEntropy:
      return step_elements<mirror::EntropyStep, T>(context, options, lists, positions);
    case Map::kLogBarrier:
    case Map::kReverseKl:
      return step_elements<mirror::BarrierStep, T>(context, options, lists, positions);
    case Map::kPNorm:
      return step_elements<mirror::PNormStep, T>(context, options, lists, positions);
    case Map::kElasticNet:
      return step_elements<mirror::ElasticNetStep, T>(context, options, lists, positions);
  }
}

Batch<Rows> rows_along(int64_t dim, const Lists& lists, std::span<const size_t> positions) {
  Batch<Rows> batch(positions.size());
  for (const size_t i : positions) {
    const View& param = lists.params[i];
    // An operand that does not exist follows the parameter, so as not to constrain the walk.
    const auto of = [&](Views list) {
      const bool exists = !list.empty() && list[i].data != nullptr;
      return exists ? Strided{list[i].data, list[i].strides} : Strided{nullptr, param.strides};
    };
    add_rows(batch, param, static_cast<int>(dim < 0 ? dim + param.rank : dim),
             {of(lists.params), of(lists.grads), of(lists.buffers), of(lists.remainders),
              of(lists.compensations)});
  }
  return batch;
}

template <class T>
void step_rows(const Context& context, const mirror::Options<RealOf<T>>& options,
               const Batch<Rows>& batch, Device device) {
  const Allocate allocate = scratch_on(device);
  if (options.map == Map::kNegativeEntropy) {
    for_each_row<mirror::NormalisedStep<T>>(context, options, batch, allocate);
  } else if (options.map == Map::kEuclidean) {
    for_each_row<mirror::ProjectedStep<T>>(context, options, batch, allocate);
  } else {
    for_each_row<mirror::BarrierSimplexStep<T>>(context, options, batch, allocate);
  }
}

// The row kernels have no scales, so each run of parameters with the same ones is a launch.
template <class T>
void step_rows(const Context& context, const mirror::Options<RealOf<T>>& options, int64_t dim,
               const Lists& lists, std::span<const size_t> positions, Device device) {
  while (!positions.empty()) {
    const auto scales = lists.scales.of<T>(positions.front());
    const size_t run =
        std::ranges::find_if(positions, [&](size_t i) { return lists.scales.of<T>(i) != scales; }) -
        positions.begin();
    auto scaled = options;
    scaled.lr.value *= scales.lr;
    scaled.weight_decay *= scales.weight_decay;
    step_rows<T>(context, scaled, rows_along(dim, lists, positions.first(run)), device);
    positions = positions.subspan(run);
  }
}

void mirror_descent(const Tensors& param_list, const Tensors& grad_list, const Tensors& buffer_list,
                    const Tensors& remainder_list, const Tensors& compensation_list,
                    const std::optional<Tensor>& layout, const Integers& rows, double lr_value,
                    const std::optional<Tensor>& lr_tensor, double momentum_value,
                    const std::optional<Tensor>& momentum_tensor, const Text& mirror_map,
                    std::optional<int64_t> simplex_dim, double weight_decay, double floor, double p,
                    double l1, bool maximize, const std::optional<Floats>& lr_scales,
                    const std::optional<Floats>& decay_scales) {
  Call call("mirror_descent_", "params", param_list, Use::kWrite);
  const MapInfo& info = find_map(call, mirror_map.value);
  const auto lr = Override::non_negative(call, "lr", lr_value, lr_tensor);
  const auto momentum = Override::non_negative(call, "momentum", momentum_value, momentum_tensor);
  require_fraction(call.name("momentum"), momentum.scalar<double>().value);
  if (buffer_list.empty() && momentum.on_host(call.name("momentum")) != 0) {
    call.name("momentum_buffers").fail("has length 0, but momentum is not 0");
  }
  require_non_negative(call.name("weight_decay"), weight_decay);
  require_fraction(call.name("floor"), floor);
  if (!(p > 1 && p < INFINITY)) call.name("p").fail("must be finite and above 1, got ", p);
  require_non_negative(call.name("l1"), l1);
  if (simplex_dim) {
    require_simplex(call, info, *simplex_dim);
  } else if (floor != 0) {
    call.name("floor").fail("must be 0 without a simplex_dim, got ", floor);
  }

  State state(call, layout, rows);
  const Lists lists{
      .params = call.params(),
      .grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kRead),
      .buffers = buffer_list.empty() ? Views{} : state.moments("momentum_buffers", buffer_list),
      .remainders = info.has_remainder ? state.moments("remainders", remainder_list) : Views{},
      .compensations = state.compensations(compensation_list),
      .scales = ScaleLists(call, lr_tensor, lr_scales, decay_scales)};
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    using Real = RealOf<T>;
    const mirror::Options<Real> options{.lr = lr.scalar<Real>(),
                                        .momentum = momentum.scalar<Real>(),
                                        .weight_decay = narrowed<Real>(weight_decay),
                                        .grad_sign = static_cast<Real>(maximize ? -1 : 1),
                                        .floor = static_cast<Real>(floor),
                                        .p_minus_one = narrowed<Real>(p - 1),
                                        .l1 = narrowed<Real>(l1),
                                        .least_positive = kLeastPositive<T>,
                                        .map = info.map};
    if (simplex_dim) {
      step_rows<T>(scope.context, options, *simplex_dim, lists, positions, call.device());
    } else {
      step_elements<T>(scope.context, options, lists, positions);
    }
  });
}

const Op kMirrorDescent(
    "mirror_descent_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] momentum_buffers, "
    "Tensor(c!)[] remainders, Tensor(d!)[] compensations, Tensor? layout, int[] rows, float lr, "
    "Tensor? lr_tensor, float momentum, Tensor? momentum_tensor, str mirror_map, "
    "int? simplex_dim, float weight_decay, float floor, float p, float l1, bool maximize, "
    "float[]? lr_scales=None, float[]? decay_scales=None) -> ()",
    TORCH_BOX(&mirror_descent));

}  // namespace
}  // namespace toc
