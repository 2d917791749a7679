// The ops that drive L-BFGS's state machine. torch_optim_cuda/_lbfgs_solver.py owns their tensors.
#include "launch/lbfgs.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "ops/options.h"

namespace toc {
namespace {

using namespace lbfgs;

// The tensors that both ops take: the parameters, the solver's flat vectors and its machine.
class Solver {
 public:
  Solver(Call& call, const Tensor& vectors, const Tensor& machine) : call_(call) {
    offsets_.reserve(call.params().size());
    int64_t total = 0;
    bool any_double = false;
    for (const View& param : call.params()) {
      offsets_.push_back(total);
      total += param.reals();
      any_double = any_double || param.dtype == DType::kFloat64;
    }
    length_ = std::max<int64_t>(ceil_div(total, kPadding), 1) * kPadding;
    real_ = any_double ? DType::kFloat64 : DType::kFloat32;
    vectors_ = buffer("vectors", vectors, real_, {kVectorCount, length_}).data;
    machine_ = reinterpret_cast<Machine*>(
        buffer("machine", machine, DType::kFloat64, {Machine::kStoredDoubles}).data);
  }

  [[nodiscard]] DType real() const { return real_; }
  [[nodiscard]] int64_t length() const { return length_; }
  [[nodiscard]] Machine* machine() const { return machine_; }
  template <class Real>
  [[nodiscard]] Real* vectors() const {
    return reinterpret_cast<Real*>(vectors_);
  }

  View buffer(const char* argument, TensorRef tensor, DType dtype,
              std::initializer_list<int64_t> shape) const {
    const Name name = call_.name(argument);
    const View view = floating_view(tensor, name);
    call_.require_device(tensor, name);
    if (view.dtype != dtype || view.complex ||
        !std::ranges::equal(std::span(view.sizes, view.rank), shape)) {
      name.fail("must have dtype ", describe(dtype, false), " and shape ",
                describe(shape.begin(), static_cast<int>(shape.size())), ", but has ",
                describe(view.dtype, view.complex), " and ", describe(view.sizes, view.rank));
    }
    if (!view.contiguous || !is_aligned(view.data, 16)) {
      name.fail("must be contiguous and aligned to 16 bytes");
    }
    call_.add_packed(argument, {}, view);
    return view;
  }

  // Calls `function.template operator()<T, Real>(positions)` for each type among the parameters.
  template <class Function>
  void for_each_type(const Function& function) const {
    call_.for_each_type([&]<class T>(std::span<const size_t> positions) {
      if (real_ == DType::kFloat64) {
        function.template operator()<T, double>(positions);
      } else if constexpr (!std::is_same_v<T, double>) {
        function.template operator()<T, float>(positions);
      }
    });
  }

  // Parameter i's part of a vector of set 0.
  [[nodiscard]] Strided part(VectorIndex index, size_t i) const {
    return {.data = vectors_ + (index * length_ + offsets_[i]) * byte_size(real_)};
  }

  void measure(const Context& context, Views grads, const VectorOptions& options,
               Partials& measures) const {
    for_each_type([&]<class T, class Real>(std::span<const size_t> positions) {
      Batch<MeasureTrial<T, Real>> batch(positions.size());
      for (const size_t i : positions) {
        const View& param = call_.params()[i];
        const Strided point = part(kPoint, i);
        const Strided gradient = part(kGradient, i);
        batch.add(param, {param.strided(), grads[i].strided(), point, part(kDirection, i), point,
                          gradient, point, gradient});
      }
      reduce_elements(context, options, batch, measures);
    });
  }

  void move(const Context& context) const {
    for_each_type([&]<class T, class Real>(std::span<const size_t> positions) {
      Batch<Move<T, Real>> batch(positions.size());
      for (const size_t i : positions) {
        const View& param = call_.params()[i];
        batch.add(param, {param.strided(), part(kPoint, i), part(kDirection, i)});
      }
      for_each_element(context, {machine_, length_, 0, false}, batch);
    });
  }

 private:
  Call& call_;
  Vector<int64_t> offsets_;
  int64_t length_ = 0;
  DType real_ = DType::kFloat32;
  char* vectors_ = nullptr;
  Machine* machine_ = nullptr;
};

struct StoredHistory {
  History history;
  DType dtype;
  int capacity;
};

StoredHistory read_history(const Call& call, const Solver& solver, const Tensors& parts) {
  const Name name = call.name("history");
  if (parts.empty() || parts.size() > History::kMostParts) {
    name.fail("must have from 1 to ", History::kMostParts, " parts, but has length ", parts.size());
  }
  StoredHistory stored{.history = {}, .dtype = floating_view(parts[0], name).dtype, .capacity = 0};
  if (byte_size(stored.dtype) > byte_size(solver.real()))
    name.fail("has a wider dtype than vectors");
  for (size_t i = 0; i < parts.size(); ++i) {
    const View view = floating_view(parts[i], name);
    const int64_t pairs = std::clamp<int64_t>(view.rank > 0 ? view.sizes[0] : 1, 1, 1 << 20);
    stored.history.parts[i] =
        solver.buffer("history", parts[i], stored.dtype, {pairs, 2, solver.length()}).data;
    stored.history.ends[i] = stored.capacity += static_cast<int>(pairs);
  }
  return stored;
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

void lbfgs_advance(const Tensors& params, const Tensors& grad_list, const Tensor& vectors,
                   const Tensor& machine, const Tensors& history_parts, const Tensor& gram_matrices,
                   const Tensor& scales, const std::optional<Tensor>& report, double loss_value,
                   const std::optional<Tensor>& loss_tensor, double loss_epsilon, int64_t phase,
                   bool move, double lr, int64_t max_iter, std::optional<int64_t> max_eval,
                   std::optional<double> tolerance_grad, std::optional<double> tolerance_change,
                   bool line_search, bool maximize) {
  Call call("lbfgs_advance_", "params", params, Use::kWrite);
  const Views grads = call.like_params("grads", grad_list, Typed::kAsParam, Use::kRead);
  const Solver solver(call, vectors, machine);
  const StoredHistory stored = read_history(call, solver, history_parts);
  const int64_t capacity = stored.capacity;
  const View matrices =
      solver.buffer("gram", gram_matrices, DType::kFloat64, {2, capacity, capacity});
  const View pair_scales = solver.buffer("scales", scales, DType::kFloat64, {capacity, 2});
  const Override loss(call, call.name("loss"), loss_value, loss_tensor);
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
  call.require_disjoint();

  const DeviceScope scope = call.enter_device();
  constexpr int64_t kDoublesPerPair = kProductCount + 2 + sizeof(Term) / sizeof(double);
  constexpr int64_t kMeasureDoubles = int64_t{Partials::kMost} * kMeasureCount;
  const int64_t doubles =
      kDoublesPerPair * capacity + kMeasureDoubles + scratch_doubles(stored.capacity);
  const Tensor scratch = allocate_bytes(doubles * byte_size(DType::kFloat64), call.device());
  auto carve = [next = static_cast<double*>(scratch.data_ptr())](int64_t count) mutable {
    return std::exchange(next, next + count);
  };
  auto* r_inverse = reinterpret_cast<double*>(matrices.data);
  const Gram gram{
      .capacity = stored.capacity,
      .r_inverse = r_inverse,
      .yy = r_inverse + capacity * capacity,
      .scales = reinterpret_cast<Term*>(pair_scales.data),
      .products = reinterpret_cast<double (*)[kProductCount]>(carve(capacity * kProductCount)),
      .a = carve(capacity),
      .c = carve(capacity),
      .terms = reinterpret_cast<Term*>(carve(2 * capacity))};
  Partials measures{.data = carve(kMeasureDoubles)};

  const double sign = maximize ? -1 : 1;
  solver.measure(scope.context, grads, {solver.machine(), solver.length(), sign, !line_search},
                 measures);
  const auto run = [&]<class Real> {
    with_type(stored.dtype, [&]<class Stored> {
      if constexpr (sizeof(Stored) <= sizeof(Real)) {
        advance<Real, Stored>(
            scope.context,
            {settings, loss.scalar<double>(), sign, solver.machine(), solver.vectors<Real>(),
             solver.length(), stored.history, gram, measures, carve(0)},
            [&] {
              if (move) solver.move(scope.context);
            },
            report_memory);
      }
    });
  };
  solver.real() == DType::kFloat64 ? run.operator()<double>() : run.operator()<float>();
}

void lbfgs_move(const Tensors& params, const Tensor& vectors, const Tensor& machine) {
  Call call("lbfgs_move_", "params", params, Use::kWrite);
  const Solver solver(call, vectors, machine);
  call.require_disjoint();
  solver.move(call.enter_device().context);
}

const Op kLbfgsAdvance(
    "lbfgs_advance_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!) vectors, Tensor(c!) machine, "
    "Tensor(d!)[] history, Tensor(e!) gram, Tensor(f!) scales, Tensor(g!)? report, "
    "float loss, Tensor? loss_tensor, "
    "float loss_epsilon, int phase, bool move, float lr, int max_iter, int? max_eval, "
    "float? tolerance_grad, float? tolerance_change, bool line_search, bool maximize) -> ()",
    TORCH_BOX(&lbfgs_advance));

const Op kLbfgsMove("lbfgs_move_(Tensor(a!)[] params, Tensor vectors, Tensor machine) -> ()",
                    TORCH_BOX(&lbfgs_move));

}  // namespace
}  // namespace toc
