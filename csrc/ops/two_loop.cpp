#include "rules/lbfgs/two_loop.h"

#include "ops/call.h"
#include "ops/overlap.h"
#include "ops/scratch.h"

namespace toc {
namespace {

using namespace two_loop;

// `scalars` holds the Carry, and then each Pair.
template <class T>
void recurse(const Context& context, const View& q, Views steps, Views changes, double* scalars,
             double* partial_sums) {
  auto* carry = reinterpret_cast<Carry*>(scalars);
  auto* pairs = reinterpret_cast<Pair*>(carry + 1);
  Strided term = q.absent();
  Partials partials{.data = partial_sums};
  const auto pass = [&](Strided a, Strided b, bool turns) {
    Batch<Pass<T>> batch;
    batch.add(q, {q.strided(), term, a, b});
    partials.used = 0;
    reduce_elements(context, {carry, turns}, batch, partials);
  };
  const auto weigh = [&](size_t i, bool first_loop) {
    conclude(context, Weigh{{}, carry, pairs + i, first_loop}, partials);
    term = (first_loop ? changes : steps)[i].strided();
  };
  for (size_t i = steps.size(); i-- > 0;) {
    pass(steps[i].strided(), changes[i].strided(), false);
    weigh(i, true);
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    pass(changes[i].strided(), q.absent(), i == 0);
    weigh(i, false);
  }
  pass(q.absent(), q.absent(), false);
}

void two_loop_op(const Tensors& written, const Tensors& step_list, const Tensors& change_list) {
  Call call("two_loop_", "written", written, Use::kWrite);
  const Views own = call.params();
  const auto count = std::ssize(step_list);
  if (own.size() != 2 || own[0].dtype != DType::kFloat64 || own[1].dtype != DType::kFloat64 ||
      !own[1].contiguous || !is_aligned(own[1].data, sizeof(double)) ||
      own[1].reals() != 2 * (count + 1)) {
    call.name("written").fail("must be a float64 vector, and ", 2 * (count + 1), " float64 zeros");
  }
  if (std::ssize(change_list) != count) call.name("changes").fail("must be as many as the steps");
  call.require_disjoint();

  const View& q = own[0];
  std::optional<DType> dtype;
  const auto views_of = [&](const char* argument, const Tensors& tensors) {
    Vector<View> views;
    for (const TensorRef tensor : tensors) {
      const Name name = call.name(argument, std::ssize(views));
      const View& view = views.emplace_back(floating_view(tensor, name));
      call.require_device(tensor, name);
      dtype = dtype.value_or(real_of(view.dtype));
      if (view.dtype != dtype) name.fail("must be float32 or float64, like all the pairs");
      View widened = view;
      widened.dtype = q.dtype;
      call.require_like_param(widened, 0, Typed::kAsParam, name);
      if (overlap(view, q) || overlap(view, own[1])) name.fail("overlaps what is written");
    }
    return views;
  };
  const Vector<View> steps = views_of("steps", step_list);
  const Vector<View> changes = views_of("changes", change_list);
  if (count == 0 || q.numel == 0) return;

  const DeviceScope scope = call.enter_device();
  const Allocate allocate = scratch_on(call.device());
  (dtype == DType::kFloat32
       ? recurse<float>
       : recurse<double>)(scope.context, q, steps, changes, own[1].as<double>(),
                          array_of<double>(allocate, int64_t{Partials::kMost} * Products::kTotals));
}

const Op kTwoLoop("two_loop_(Tensor(a!)[] written, Tensor[] steps, Tensor[] changes) -> ()",
                  TORCH_BOX(&two_loop_op));

}  // namespace
}  // namespace toc
