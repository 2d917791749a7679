#include "ops/state.h"

#include <algorithm>
#include <utility>

#include "ops/overlap.h"
#include "rules/increment.h"

namespace toc {
namespace {

// Far beyond any memory, and small enough that sums and products of checked values cannot overflow.
constexpr int64_t kMostElements = int64_t{1} << 48;

View run_of_floats(char* data, int64_t count) {
  return {.data = data,
          .sizes = nullptr,
          .strides = nullptr,
          .numel = count,
          .rank = 0,
          .dtype = DType::kFloat32,
          .complex = false,
          .contiguous = true};
}

bool is_16_bit(const View& view) {
  return byte_size(view.dtype) == 2;
}

}  // namespace

State::State(Call& call, const std::optional<Tensor>& layout, const Integers& rows) : call_(call) {
  const Name name = call.name("layout");
  if (!layout) {
    if (!rows.empty()) name.fail("is None, so rows must be empty");
    return;
  }
  const View table = int64_view(*layout, name);
  if (table.rank != 2 || !table.contiguous ||
      device_of(*layout).type != aoti_torch_device_type_cpu()) {
    name.fail("must be a contiguous matrix on the CPU");
  }
  call.add_packed("layout", {}, table);  // The slots borrow its memory, so nothing may write there.
  if (!rows.empty()) call.require_one_each("rows", rows.size());
  slots_.reserve(call.params().size());
  for (size_t i = 0; i < call.params().size(); ++i) {
    const Slot slot = read_slot(table, rows.empty() ? static_cast<int64_t>(i) : rows[i], i);
    if (slot.offset < slots_end_ || (i > 0 && slot.row <= slots_.back().row)) {
      name.fail("must list its slots in order and without overlap, but row ", slot.row,
                " does not");
    }
    slots_end_ = slot.offset + slot.view.extent();
    slots_.push_back(slot);
  }
}

State::Slot State::read_slot(const View& layout, int64_t row, size_t index) const {
  const Name name = call_.name("layout", row);
  const int64_t width = layout.sizes[1];
  if (row < 0 || row >= layout.sizes[0] || width < 2) name.fail("does not exist");
  const int64_t* entry = layout.as<int64_t>() + row * width;
  const int64_t offset = entry[0];
  const int64_t rank = entry[1];
  if (offset > kMostElements || rank < 0 || rank > (width - 2) / 2) name.fail("is malformed");

  View view = call_.params()[index];
  view.dtype = real_of(view.dtype);
  view.rank = static_cast<int>(rank);
  view.sizes = entry + 2;
  view.strides = view.sizes + rank;
  call_.require_like_param(view, index, Typed::kAsState, call_.name("the state in layout", row));
  view.contiguous = view.numel == 0 || is_contiguous(view.sizes, view.strides, view.rank);
  for (int dim = 0; !view.contiguous && dim < view.rank; ++dim) {
    if (view.strides[dim] < 0 || view.strides[dim] > kMostElements / view.sizes[dim]) {
      name.fail("has a stride out of range");
    }
  }
  if (view.numel > kMostElements || overlaps_itself(view)) name.fail("overlaps itself");
  return {view, offset, row};
}

View State::buffer(const char* argument, const Tensors& tensors, int64_t least_numel) const {
  const Name name = call_.name(argument);
  if (tensors.size() != 1) name.fail("must be one flat buffer, since a layout was given");
  const View view = floating_view(tensors[0], name);
  call_.require_device(tensors[0], name);
  if (!view.contiguous || view.numel < least_numel) {
    name.fail("must be contiguous with at least ", least_numel, " elements, but has shape ",
              describe(view.sizes, view.rank));
  }
  return view;
}

Views State::moments(const char* argument, const Tensors& tensors) {
  if (slots_.empty()) return call_.like_params(argument, tensors, Typed::kAsState, Use::kWrite);
  const View flat = buffer(argument, tensors, slots_end_);
  Vector<View> views;
  views.reserve(slots_.size());
  for (const Slot& slot : slots_) {
    if (slot.view.dtype != flat.dtype || slot.view.complex != flat.complex) {
      call_.name(argument).fail("has dtype ", describe(flat.dtype, flat.complex),
                                ", but parameter ", views.size(), " needs ",
                                describe(slot.view.dtype, slot.view.complex));
    }
    views.emplace_back(slot.view).data = flat.data + slot.offset * flat.element_bytes();
  }
  return call_.add_packed(argument, std::move(views), flat);
}

Views State::compensations(const Tensors& tensors) {
  const char* argument = "compensations";
  const Views params = call_.params();
  const auto needed = std::ranges::count_if(params, is_16_bit);
  if (needed == 0 && tensors.empty()) return {};
  if (!slots_.empty()) return moments(argument, tensors);
  if (std::ssize(tensors) != needed) {
    call_.name(argument).fail("has length ", tensors.size(),
                              ", but must have one float32 tensor for each of the ", needed,
                              " 16-bit parameters");
  }
  Vector<View> views(params.size(), run_of_floats(nullptr, 0));
  int64_t next = 0;
  for (size_t i = 0; i < params.size(); ++i) {
    if (!is_16_bit(params[i])) continue;
    const Name name = call_.name(argument, next);
    views[i] = floating_view(tensors[next], name);
    call_.require_device(tensors[next++], name);
    call_.require_like_param(views[i], i, Typed::kAsState, name);
  }
  return call_.add_list(argument, std::move(views), Use::kWrite);
}

Views State::counters(const char* argument, const Tensors& tensors) {
  const auto require_float32 = [](const View& view, const Name& name) {
    if (view.dtype != DType::kFloat32 || view.complex) {
      name.fail("has dtype ", describe(view.dtype, view.complex), ", but must be float32");
    }
    require_aligned(view, name);
  };
  Vector<View> views;
  views.reserve(call_.params().size());
  if (!slots_.empty()) {
    const View flat = buffer(argument, tensors, slots_.back().row + 1);
    require_float32(flat, call_.name(argument));
    for (const Slot& slot : slots_) {
      views.push_back(run_of_floats(flat.data + slot.row * sizeof(float), 1));
    }
    return call_.add_packed(argument, std::move(views), flat);
  }
  call_.require_one_each(argument, tensors.size());
  for (const TensorRef tensor : tensors) {
    const Name name = call_.name(argument, std::ssize(views));
    const View& view = views.emplace_back(floating_view(tensor, name));
    call_.require_device(tensor, name);
    require_float32(view, name);
    if (view.numel != 1) {
      name.fail("has shape ", describe(view.sizes, view.rank), ", but must be one number");
    }
  }
  return call_.add_list(argument, std::move(views), Use::kWrite);
}

void State::increment(const Context& context, std::initializer_list<Views> lists) const {
  Batch<Increment> batch;
  View run = run_of_floats(nullptr, 0);
  for (const Views counters : lists) {
    if (counters.empty()) continue;
    for (const size_t i : call_.positions()) {
      if (run.numel == 0 || counters[i].data != run.data + run.numel * sizeof(float)) {
        batch.add(run, {run.strided()});
        run = run_of_floats(counters[i].data, 0);
      }
      ++run.numel;
    }
  }
  batch.add(run, {run.strided()});
  for_each_element(context, {}, batch);
}

}  // namespace toc
