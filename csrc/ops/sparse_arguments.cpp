#include "ops/sparse_arguments.h"

#include <algorithm>
#include <utility>

#include "ops/overlap.h"

namespace toc::sparse {
namespace {

int64_t row_count(const View& view, const Name& name) {
  if (view.rank == 0) name.fail("has no dimensions, but must have rows");
  return view.sizes[0];
}

IntegerList list_in(const View& view) {
  return {
      .data = view.data, .stride = view.strides[view.rank - 1], .wide = view.element_bytes() == 8};
}

// Checks each tensor's device, and has the call keep what `view_of(tensor, position, name)`
// returns.
template <class ViewOf>
Views add_list(Call& call, const char* argument, const Tensors& tensors, Use use,
               const ViewOf& view_of) {
  call.require_one_each(argument, tensors.size());
  Vector<View> views;
  views.reserve(tensors.size());
  for (const TensorRef tensor : tensors) {
    const Name name = call.name(argument, std::ssize(views));
    views.push_back(view_of(tensor, views.size(), name));
    call.require_device(tensor, name);
  }
  return call.add_list(argument, std::move(views), use);
}

}  // namespace

Matrix rows_of(const View& view, const Name& name) {
  if (view.numel == 0) return {};
  Matrix rows{.data = view.data, .row_stride = view.strides[0] * view.parts(), .column_stride = 1};
  int64_t columns = view.parts();
  for (int dim = view.rank - 1; dim > 0; columns *= view.sizes[dim--]) {
    if (view.sizes[dim] == 1) continue;
    const int64_t stride = view.strides[dim] * view.parts();
    if (columns == 1) rows.column_stride = stride;
    if (stride != columns * rows.column_stride) {
      name.fail("has strides ", describe(view.strides, view.rank),
                ", but the elements of a row must be evenly spaced: make it contiguous");
    }
  }
  return rows;
}

Table table_like(const View& view, const Name& name) {
  const int64_t rows = row_count(view, name);
  return {.operands = {}, .rows = rows, .width = rows > 0 ? view.reals() / rows : 0, .log = {}};
}

Views decay_logs(Call& call, const Tensors& tensors) {
  const auto view_of = [&](TensorRef tensor, size_t i, const Name& name) {
    const View view = floating_view(tensor, name);
    const int64_t size =
        row_count(call.params()[i], call.name("table", name.index)) + DecayLog::kClockEntries;
    require_array(view, DType::kFloat64, {&size, 1}, sizeof(double), name);
    return view;
  };
  return add_list(call, "decay_logs", tensors, Use::kWrite, view_of);
}

DecayLog decay_log_in(const View& view) {
  return {.entries = view.as<double>(), .rows = view.numel - DecayLog::kClockEntries};
}

LookupLists::LookupLists(Call& call, const Tensors& indices) : call_(call) {
  indices_ = add_integers("indices", indices);
}

Views LookupLists::add_integers(const char* argument, const Tensors& tensors) {
  const auto view_of = [&](TensorRef tensor, size_t i, const Name& name) {
    const View view = integer_view(tensor, name);
    // A sparse tensor has its indices as one row, and taking that out costs microseconds.
    if (view.rank != 1 && (view.rank != 2 || view.sizes[0] != 1)) {
      name.fail("has shape ", describe(view.sizes, view.rank), ", but must be a vector");
    }
    if (!indices_.empty() && view.numel != indices_[i].numel) {
      name.fail("has length ", view.numel, ", but there are ", indices_[i].numel, " indices");
    }
    return view;
  };
  return add_list(call_, argument, tensors, Use::kRead, view_of);
}

void LookupLists::add_counts(const Tensors& counts) {
  if (!counts.empty()) counts_ = add_integers("counts", counts);
}

Views LookupLists::add_gradients(const Tensors& grads) {
  const auto view_of = [&](TensorRef tensor, size_t i, const Name& name) {
    const View view = floating_view(tensor, name);
    const View& param = call_.params()[i];
    row_count(param, call_.name("params", name.index));
    Vector<int64_t> shape(param.sizes, param.sizes + param.rank);
    shape[0] = indices_[i].numel;
    if (!std::ranges::equal(shape, std::span(view.sizes, view.rank))) {
      name.fail("has shape ", describe(view.sizes, view.rank), ", but must have shape ",
                describe(shape.data(), param.rank), ": one row of parameter ", i,
                " for each index");
    }
    if (view.dtype != param.dtype || view.complex != param.complex) {
      name.fail("has dtype ", describe(view.dtype, view.complex), ", but parameter ", i, " has ",
                describe(param.dtype, param.complex));
    }
    // The search for overlap lets this pass, since it is safe in a dense step.
    if (view.numel > 0 && same_elements(view, param)) {
      name.fail("and its parameter overlap in memory: clone it");
    }
    return view;
  };
  return add_list(call_, "grads", grads, Use::kRead, view_of);
}

Vector<Lookups> LookupLists::checked() const {
  Vector<Lookups> tables;
  int64_t keys = 0;
  int64_t size = 0;
  for (const size_t i : call_.positions()) {
    const auto table = static_cast<int64_t>(i);
    tables.push_back({.indices = list_in(indices_[i]),
                      .counts = counts_.empty() ? IntegerList{} : list_in(counts_[i]),
                      .table = table,
                      .rows = row_count(call_.params()[i], call_.name("params", table)),
                      .size = static_cast<int>(indices_[i].numel),
                      .first_position = static_cast<int>(size),
                      .first_key = static_cast<uint32_t>(keys)});
    if (tables.back().rows >= kMostKeys - keys) {
      call_.name("params").fail("must have fewer than 2^32 rows together: split them up");
    }
    if (indices_[i].numel >= kMostLookups - size) {
      call_.name("indices").fail("must be fewer than 2^30 together: split the batch");
    }
    keys += tables.back().rows + 1;
    size += indices_[i].numel;
  }
  if (const auto bad = find_bad_lookup(tables)) fail(*bad);
  return tables;
}

void LookupLists::fail(const BadLookup& bad) const {
  const char* when = call_.device().type == aoti_torch_device_type_cpu()
                         ? ""
                         : ". That was in an earlier sparse step on the GPU, which was skipped";
  if (bad.index < 0 || bad.index >= bad.rows) {
    call_.name("indices", bad.table)
        .fail("has the index ", bad.index, " at position ", bad.position,
              ", which is out of range for a table of ", bad.rows, " rows (-1 is padding)", when);
  }
  call_.name("counts", bad.table)
      .fail("has the count ", bad.count, " at position ", bad.position, ", for row ", bad.index,
            ", but a count must be at least 1", when);
}

}  // namespace toc::sparse
