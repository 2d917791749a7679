// The ops that a curvature estimate is built from.
#include "rules/curvature.h"

#include <algorithm>
#include <utility>

#include "ops/options.h"
#include "rules/probe.h"

namespace toc {
namespace {

ProbeKey probe_key(const Call& call, int64_t seed, const Tensor& draw, int64_t sample) {
  const View counter = int64_view(draw, call.name("draw"));
  call.require_device(draw, call.name("draw"));
  if (counter.numel != 1) call.name("draw").fail("must be one number");
  if (!std::in_range<uint32_t>(sample)) call.name("sample").fail("is out of range: ", sample);
  return {.seed = static_cast<uint64_t>(seed),
          .draw = counter.as<int64_t>(),
          .sample = static_cast<uint32_t>(sample)};
}

// Where each tensor's signs come from. `places` is empty for whole parameters. For shards it has,
// for each, the row-major position of its first element and then the whole parameter's strides.
class Streams {
 public:
  Streams(const Call& call, const Integers& numbers, const Integers& places)
      : params_(call.params()), numbers_(numbers) {
    call.require_one_each("streams", numbers.size());
    for (const int64_t number : numbers) {
      if (!std::in_range<uint32_t>(number)) call.name("streams").fail("is out of range: ", number);
    }
    if (places.empty()) return;
    size_t used = 0;
    for (const View& param : params_) {
      places_.push_back(places.data() + std::min(used, places.size()));
      used += 1 + param.rank;
    }
    if (used != places.size()) {
      call.name("places").fail("must have ", used, " numbers, but has ", places.size());
    }
    for (const int64_t place : places) {
      if (place < 0 || place > kLastPosition) call.name("places").fail("is out of range: ", place);
    }
  }

  [[nodiscard]] ProbeStream stream(size_t i) const {
    return {places_.empty() ? 0 : *places_[i] * params_[i].parts(),
            static_cast<uint32_t>(numbers_[i])};
  }

  // The probe is not in memory. Its "offsets" are the positions that the signs depend on.
  [[nodiscard]] Strided operand(size_t i) const {
    return {nullptr, places_.empty() ? nullptr : places_[i] + 1};
  }

 private:
  static constexpr int64_t kLastPosition = int64_t{1} << 39;  // 2³² blocks of 128 signs.

  Views params_;
  const Integers& numbers_;
  Vector<const int64_t*> places_;
};

void fill_probe(const Tensors& probe_list, int64_t seed, const Tensor& draw, int64_t sample,
                const Integers& numbers, double size, const Integers& places) {
  Call call("fill_probe_", "probes", probe_list, Use::kWrite);
  const ProbeKey key = probe_key(call, seed, draw, sample);
  const Streams streams(call, numbers, places);
  require_positive(call.name("size"), size);
  call.require_disjoint();

  const Views probes = call.params();
  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<FillProbe<T>> batch(positions.size());
    for (const size_t i : positions) {
      batch.add(probes[i], {probes[i].strided(), streams.operand(i)}, {streams.stream(i)});
    }
    for_each_element(scope.context, {key, static_cast<RealOf<T>>(size)}, batch);
  });
}

void perturb(const Tensors& param_list, const Tensors& saved_list, int64_t seed, const Tensor& draw,
             int64_t sample, const Integers& numbers, double delta, const Integers& precisions,
             const Integers& places) {
  Call call("perturb_", "params", param_list, Use::kWrite);
  const Views saved = call.like_params("saved", saved_list, Typed::kAsParam, Use::kWrite);
  const ProbeKey key = probe_key(call, seed, draw, sample);
  const Streams streams(call, numbers, places);
  const Difference difference(call, delta, precisions);
  call.require_disjoint();

  const Views params = call.params();
  const DeviceScope scope = call.enter_device();
  call.for_each_type([&]<class T>(std::span<const size_t> positions) {
    Batch<Perturb<T>> batch(positions.size());
    for (const size_t i : positions) {
      batch.add(params[i], {params[i].strided(), saved[i].strided(), streams.operand(i)},
                {streams.stream(i), difference.least_relative<T>(i)});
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
                   const Tensor& draw, int64_t sample, const Integers& numbers,
                   std::optional<double> delta, const Integers& precisions, double weight,
                   const Integers& places) {
  Call call("add_curvature_", "params", param_list, Use::kRead);
  const Views sums = call.like_params("sums", sum_list, Typed::kAsState, Use::kWrite);
  const Views curvatures =
      call.like_params("curvatures", curvature_list, Typed::kAsParam, Use::kReadOrEmpty);
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kReadOrEmpty);
  const ProbeKey key = probe_key(call, seed, draw, sample);
  const Streams streams(call, numbers, places);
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
      batch.add(params[i],
                {sums[i].strided(), params[i].strided(), or_zero(curvatures), or_zero(grads),
                 streams.operand(i)},
                {streams.stream(i), difference.least_relative<T>(i)});
    }
    for_each_element(scope.context,
                     {key, static_cast<Real>(difference.delta()), static_cast<Real>(weight)},
                     batch);
  });
}

const Op kFillProbe(
    "fill_probe_(Tensor(a!)[] probes, int seed, Tensor draw, int sample, int[] streams, "
    "float size, int[] places=[]) -> ()",
    TORCH_BOX(&fill_probe));

const Op kPerturb(
    "perturb_(Tensor(a!)[] params, Tensor(b!)[] saved, int seed, Tensor draw, int sample, "
    "int[] streams, float delta, int[] precisions, int[] places=[]) -> ()",
    TORCH_BOX(&perturb));

const Op kRestore("restore_(Tensor(a!)[] params, Tensor[] saved) -> ()", TORCH_BOX(&restore));

const Op kAddCurvature(
    "add_curvature_(Tensor(a!)[] sums, Tensor[] params, Tensor[] curvatures, Tensor[] grads, "
    "int seed, Tensor draw, int sample, int[] streams, float? delta, int[] precisions, "
    "float weight, int[] places=[]) -> ()",
    TORCH_BOX(&add_curvature));

}  // namespace
}  // namespace toc
