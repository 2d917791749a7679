#include "ops/call.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "ops/overlap.h"

namespace toc {

Call::Call(const char* op, const char* argument, const Tensors& params, Use use)
    : op_(op), positions_(params.size()) {
  if (params.empty()) name(argument).fail("is empty");
  std::iota(positions_.begin(), positions_.end(), 0);
  Vector<View> views;
  views.reserve(params.size());
  for (const TensorRef param : params)
    views.push_back(floating_view(param, name(argument, std::ssize(views))));
  device_ = device_of(params[0]);
  for (int64_t i = 1; i < std::ssize(params); ++i) require_device(params[i], name(argument, i));
  add_list(argument, std::move(views), use);
}

void Call::require_device(TensorRef tensor, const Name& name) const {
  const Device device = device_of(tensor);
  if (device != device_) {
    name.fail("is on device ", describe(device), ", but the first parameter is on ",
              describe(device_));
  }
}

void Call::require_one_each(const char* argument, size_t count) const {
  if (count != params().size()) {
    name(argument).fail("has length ", count, ", but there are ", params().size(), " parameters");
  }
}

void Call::require_like_param(const View& view, size_t index, Typed typed, const Name& name) const {
  const View& param = params()[index];
  if (!std::equal(view.sizes, view.sizes + view.rank, param.sizes, param.sizes + param.rank)) {
    name.fail("has shape ", describe(view.sizes, view.rank), ", but parameter ", index,
              " has shape ", describe(param.sizes, param.rank));
  }
  const DType expected = typed == Typed::kAsState ? real_of(param.dtype) : param.dtype;
  const bool accepted =
      view.dtype == expected || (typed == Typed::kAsEither && view.dtype == real_of(param.dtype));
  if (!accepted || view.complex != param.complex) {
    name.fail("has dtype ", describe(view.dtype, view.complex), ", but must be ",
              describe(expected, param.complex), " for parameter ", index, ", which is ",
              describe(param.dtype, param.complex));
  }
}

Views Call::like_params(const char* argument, const Tensors& tensors, Typed typed, Use use) {
  if (tensors.empty() && use == Use::kReadOrEmpty) return {};
  require_one_each(argument, tensors.size());
  Vector<View> views;
  views.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Name entry = name(argument, static_cast<int64_t>(i));
    views.push_back(floating_view(tensors[i], entry));
    require_device(tensors[i], entry);
    require_like_param(views.back(), i, typed, entry);
  }
  return add_list(argument, std::move(views), use);
}

Views Call::add_list(const char* argument, Vector<View> views, Use use) {
  for (int64_t i = 0; use == Use::kWrite && i < std::ssize(views); ++i) {
    if (overlaps_itself(views[i])) {
      name(argument, i).fail("has elements that overlap in memory, as after expand(): clone it");
    }
  }
  return lists_.emplace_back(List{argument, std::move(views), use == Use::kWrite, {}}).views;
}

Views Call::add_packed(const char* argument, Vector<View> views, const View& buffer) {
  return lists_.emplace_back(List{argument, std::move(views), true, buffer}).views;
}

void Call::require_disjoint() {
  if (!find_overlap()) return;
  drop_repeats();
  if (const auto names = find_overlap()) {
    names->first.fail("and ", names->second,
                      " overlap in memory, so the result would depend on the order of the writes");
  }
}

DeviceScope Call::enter_device() const {
  if (const char* why = refusal(device_)) {
    name(lists_.front().argument).fail("are on ", describe(device_), ", but ", why);
  }
  return DeviceScope(device_);
}

std::optional<std::pair<Name, Name>> Call::find_overlap() const {
  Vector<Access> accesses;
  accesses.reserve(2 * positions_.size() + lists_.size());
  for (const List& list : lists_) {
    if (list.buffer) {
      accesses.push_back({&*list.buffer, true});
      continue;
    }
    for (const size_t i : positions_) {
      // A gradient may be the parameter itself: each element is read before it is written.
      if (!list.written && &list != &lists_.front() && same_elements(list.views[i], params()[i])) {
        continue;
      }
      accesses.push_back({&list.views[i], list.written});
    }
  }
  const auto conflict = find_conflict(accesses);
  if (!conflict) return std::nullopt;

  const auto name_of = [&](size_t access) {
    const View* view = accesses[access].view;
    for (const List& list : lists_) {
      if (list.buffer && view == &*list.buffer) return name(list.argument);
      for (int64_t i = 0; i < std::ssize(list.views); ++i) {
        if (view == &list.views[i]) return name(list.argument, i);
      }
    }
    return name("an argument");
  };
  return std::pair(name_of(conflict->first), name_of(conflict->second));
}

void Call::drop_repeats() {
  std::unordered_map<const char*, size_t> first_at;
  std::erase_if(positions_, [&](size_t i) {
    const size_t first = first_at.try_emplace(params()[i].data, i).first->second;
    return first != i && std::ranges::all_of(lists_, [&](const List& list) {
             return !list.buffer && same_elements(list.views[first], list.views[i]);
           });
  });
}

}  // namespace toc
