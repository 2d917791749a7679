// The elementwise loops for a rule with an operand that it seldom needs.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

#include "cpu/isa.h"
#include "cpu/window.h"
#include "rules/optional_operands.h"

namespace toc::cpu {

template <class Predicate>
TOC_INLINE bool holds_for_any(int count, const Predicate& predicate) {
  int found = 0;
  for (int i = 0; i < count; ++i) found |= static_cast<int>(predicate(i));
  return found != 0;
}

// A narrow type makes the compiler interleave vectors, which hides their long latencies.
using Flag = uint8_t;

// Holds what an operand was before a shortcut wrote to it.
template <class Rule, size_t kOperand>
class Backup {
 public:
  using Value = Rule::Operands::template At<kOperand>::Value;

  TOC_INLINE void save(const Value* array, int i) {
    if constexpr (kNeeded) values_[i] = array[i];
  }

  TOC_INLINE void restore(Value* array, int count) const {
    if constexpr (kNeeded) std::copy_n(values_, count, array);
  }

 private:
  static constexpr bool kNeeded =
      Rule::Operands::template At<kOperand>::kWritten && kOperand != Rule::kSeldom;

  alignas(64) Value values_[kChunk];
};

// A pass that only tested the elements would leave the arithmetic idle while it waits for memory.
template <class Rule, size_t... kIndex, class... Values>
TOC_INLINE bool try_shortcut(const Rule rule, std::index_sequence<kIndex...> /*operands*/,
                             int count, Values*... arrays) {
  struct : Backup<Rule, kIndex>... {  // NOLINT(misc-multiple-inheritance)
  } backups;
  Flag ordinary[kChunk];
  const auto attempt = [&](int i) {
    (backups.Backup<Rule, kIndex>::save(arrays, i), ...);
    ordinary[i] = static_cast<Flag>(rule.shortcut(arrays[i]...));
  };
#pragma omp simd
  for (int i = 0; i < count; ++i) attempt(i);
  if (std::accumulate(ordinary, ordinary + count, Flag{1}, std::bit_and()) != 0) return true;
  (backups.Backup<Rule, kIndex>::restore(arrays, count), ...);
  return false;
}

template <class Rule, class... Values>
TOC_INLINE void apply_to_chunk(const Rule rule, int count, Values*... arrays) {
  if constexpr (Rule::kHasShortcut) {
    if (try_shortcut(rule, std::index_sequence_for<Values...>{}, count, arrays...)) return;
  }
  // Until an element needs the operand, a buffer stands in for its memory.
  auto*& seldom = std::get<Rule::kSeldom>(std::tie(arrays...));
  auto* const memory = seldom;
  alignas(64) std::remove_reference_t<decltype(*memory)> stand_in[kChunk];
  if (!holds_for_any(count, [&](int i) { return rule.needs_seldom(arrays[i]...); })) {
    std::fill_n(stand_in, count, 0);
    seldom = stand_in;
  }
  uint16_t needed[kChunk];
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    rule(arrays[i]...);
    needed[i] = static_cast<uint16_t>(rule.needs_seldom(arrays[i]...));
  }
  if (seldom != memory && holds_for_any(count, [&](int i) { return needed[i] != 0; })) {
    std::copy_n(stand_in, count, memory);
  }
}

// Only the loops are compiled for each instruction set, so that these rules build sooner.
template <class Rule>
[[gnu::noinline]] void apply_with_seldom(const typename Rule::Options& options,
                                         const Task<Rule>& task,
                                         const typename Batch<Rule>::Walk* dims, int64_t begin,
                                         int64_t end) {
  const Rule rule(options, task.per_tensor);
  for_each_chunk(options, task, dims, begin, end, [&](int count, auto*... arrays) {
    vectorised([&] { apply_to_chunk(rule, count, arrays...); });
  });
}

}  // namespace toc::cpu
