// The ops that a curvature estimate is built from.
#include "rules/curvature.h"

#include <utility>

#include "ops/options.h"
#include "rules/probe.h"

namespace toc {
namespace {

ProbeKey probe_key(const Call& call, int64_t seed, const Tensor& draw, int64_t sample,
                   const Integers& streams) {
  const View counter = int64_view(draw, call.name("draw"));
  call.require_device(draw, call.name("draw"));
  if (counter.numel != 1) call.name("draw").fail("must be one number");
  if (!std::in_range<uint32_t>(sample)) call.name("sample").fail("is out of range: ", sample);
  call.require_one_each("streams", streams.size());
  for (const int64_t stream : streams) {
    if (!std::in_range<uint32_t>(stream)) call.name("streams").fail("is out of range: ", stream);
  }
  return {.seed = static_cast<uint64_t>(seed),
          .draw = reinterpret_cast<const int64_t*>(counter.data),
          .sample = static_cast<uint32_t>(sample)};
}

// The probe is not in memory. Its row-major "offsets" are the positions that the signs depend on.
constexpr Strided kProbe;

void fill_probe(const Tensors& probe_list, int64_t seed, const Tensor& draw, int64_t sample,
                const Integers& streams, double size) {
  Call call("fill_probe_", "probes", probe_list, Use::kWrite);
  const ProbeKey key = probe_key(call, seed, draw, sample, streams);
  require_positive(call.name("size"), size);
  call.require_disjoint();

  const Views probes = call.params();
  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<FillProbe<T>> batch(positions.size());
    for (const size_t i : positions) {
      batch.add(probes[i], {probes[i].strided(), kProbe}, {static_cast<uint32_t>(streams[i])});
    }
    for_each_element(scope.context, {key, static_cast<RealOf<T>>(size)}, batch);
  });
}

void perturb(const Tensors& param_list, const Tensors& saved_list, int64_t seed, const Tensor& draw,
             int64_t sample, const Integers& streams, double delta, const Integers& precisions) {
  Call call("perturb_", "params", param_list, Use::kWrite);
  const Views saved = call.like_params("saved", saved_list, Typed::kAsParam, Use::kWrite);
  const ProbeKey key = probe_key(call, seed, draw, sample, streams);
  const Difference difference(call, delta, precisions);
  call.require_disjoint();

  const Views params = call.params();
  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<Perturb<T>> batch(positions.size());
    for (const size_t i : positions) {
      batch.add(params[i], {params[i].strided(), saved[i].strided(), kProbe},
                {static_cast<uint32_t>(streams[i]), difference.least_relative<T>(i)});
    }
    for_each_element(scope.context, {key, static_cast<RealOf<T>>(delta)}, batch);
  });
}

void restore(const Tensors& param_list, const Tensors& saved_list) {
  Call call("restore_", "params", param_list, Use::kWrite);
  const Views saved = call.like_params("saved", saved_list, Typed::kAsParam, Use::kRead);
  call.require_disjoint();

  const Views params = call.params();
  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<Restore<T>> batch(positions.size());
    for (const size_t i : positions)
      batch.add(params[i], {params[i].strided(), saved[i].strided()});
    for_each_element(scope.context, {}, batch);
  });
}

void add_curvature(const Tensors& sum_list, const Tensors& param_list,
                   const Tensors& curvature_list, const Tensors& grad_list, int64_t seed,
                   const Tensor& draw, int64_t sample, const Integers& streams,
                   std::optional<double> delta, const Integers& precisions, double weight) {
  Call call("add_curvature_", "params", param_list, Use::kRead);
  const Views sums = call.like_params("sums", sum_list, Typed::kAsState, Use::kWrite);
  const Views curvatures =
      call.like_params("curvatures", curvature_list, Typed::kAsParam, Use::kReadOrEmpty);
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kReadOrEmpty);
  const ProbeKey key = probe_key(call, seed, draw, sample, streams);
  const Difference difference(call, delta, precisions);
  require_positive(call.name("weight"), weight);
  call.require_disjoint();

  const Views params = call.params();
  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    using Real = RealOf<T>;
    Batch<AddCurvature<T>> batch(positions.size());
    for (const size_t i : positions) {
      const auto or_zero = [&](Views list) {
        return list.empty() ? sums[i].absent() : list[i].strided();
      };
      batch.add(
          params[i],
          {sums[i].strided(), params[i].strided(), or_zero(curvatures), or_zero(grads), kProbe},
          {static_cast<uint32_t>(streams[i]), difference.least_relative<T>(i)});
    }
    for_each_element(scope.context,
                     {key, static_cast<Real>(difference.delta()), static_cast<Real>(weight)},
                     batch);
  });
}

const Op kFillProbe(
    "fill_probe_(Tensor(a!)[] probes, int seed, Tensor draw, int sample, int[] streams, "
    "float size) -> ()",
    TORCH_BOX(&fill_probe));

const Op kPerturb(
    "perturb_(Tensor(a!)[] params, Tensor(b!)[] saved, int seed, Tensor draw, int sample, "
    "int[] streams, float delta, int[] precisions) -> ()",
    TORCH_BOX(&perturb));

const Op kRestore("restore_(Tensor(a!)[] params, Tensor[] saved) -> ()", TORCH_BOX(&restore));

const Op kAddCurvature(
    "add_curvature_(Tensor(a!)[] sums, Tensor[] params, Tensor[] curvatures, Tensor[] grads, "
    "int seed, Tensor draw, int sample, int[] streams, float? delta, int[] precisions, "
    "float weight) -> ()",
    TORCH_BOX(&add_curvature));

}  // namespace
}  // namespace toc
