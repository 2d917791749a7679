// The loops that apply an elementwise rule to a chunk.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>

#include "cpu/halves.h"
#include "cpu/isa.h"
#include "cpu/window.h"
#include "rules/optional_operands.h"

namespace toc::cpu {

template <class Rule>
concept HasShortcut = Rule::kHasShortcut;

// A narrow type makes the compiler interleave vectors, which hides their long latencies.
using Flag = uint8_t;

// Holds what an operand was before a shortcut wrote to it.
template <class Rule, size_t kOperand, class Value>
class Backup {
 public:
  TOC_INLINE void save(const Value* array, int i) {
    if constexpr (kNeeded) values_[i] = array[i];
  }

  TOC_INLINE void restore(Value* array, int count) const {
    if constexpr (kNeeded) std::copy_n(values_, count, array);
  }

 private:
  using Kind = Rule::Operands::template At<kOperand>;
  static constexpr bool kNeeded = Kind::kWritten && !std::is_same_v<Kind, Seldom<Value>>;

  alignas(64) std::remove_const_t<Value> values_[kChunk];
};

// Clipped weights come in crowds, so the first few elements usually show that a shortcut would
// fail.
template <class Rule, class... Values>
bool begins_with_seldom(const Rule& rule, int count, Values*... arrays) {
  constexpr int kSample = 8;
  int found = 0;
  if constexpr (HasSeldomOperand<Rule>) {
    if (count < kSample) return false;
#pragma omp simd reduction(| : found)
    for (int i = 0; i < kSample; ++i) found |= static_cast<int>(rule.needs_seldom(arrays[i]...));
  }
  return found != 0;
}

// A pass that only tested the elements would leave the arithmetic idle while it waits for memory.
template <class Rule, size_t... kIndex, class... Values>
bool try_shortcut(const Rule rule, std::index_sequence<kIndex...> /*operands*/, int count,
                  Values*... arrays) {
  if (begins_with_seldom(rule, count, arrays...)) return false;
  struct : Backup<Rule, kIndex, Values>... {  // NOLINT(misc-multiple-inheritance)
  } backups;
  Flag ordinary[kChunk];
  const auto attempt = [&](int i) {
    (backups.Backup<Rule, kIndex, Values>::save(arrays, i), ...);
    ordinary[i] = static_cast<Flag>(rule.shortcut(arrays[i]...));
  };
#pragma omp simd
  for (int i = 0; i < count; ++i) attempt(i);
  if (std::accumulate(ordinary, ordinary + count, Flag{1}, std::bit_and()) != 0) return true;
  (backups.Backup<Rule, kIndex, Values>::restore(arrays, count), ...);
  return false;
}

// The rule is a copy: no store can alias a local, so it stays in registers.
template <class Rule, class... Values>
void apply_to_run(const Rule rule, int count, Values*... arrays) {
  if constexpr (HasShortcut<Rule>) {
    if (try_shortcut(rule, std::index_sequence_for<Values...>{}, count, arrays...)) return;
  }
#pragma omp simd
  for (int i = 0; i < count; ++i) rule(arrays[i]...);
}

template <class Rule, class... Values>
void apply_to_chunk(const Rule& rule, int size, Values*... arrays) {
  if constexpr (requires(Run<Values>... runs) { rule(runs.values[0]...); }) {
    for_each_run(
        size, [&](int, int count, auto*... runs) { apply_to_run(rule, count, runs...); },
        arrays...);
  } else {
    apply_to_run(rule, size, arrays...);
  }
}

// Only the loops are compiled for each instruction set, so that these rules build sooner.
template <class Rule>
[[gnu::noinline]] void apply_with_shortcut(const typename Rule::Options& options,
                                           const Task<Rule>& task,
                                           const typename Batch<Rule>::Walk* dims, int64_t begin,
                                           int64_t end) {
  const Rule rule(options, task.per_tensor);
  for_each_chunk(options, task, dims, begin, end, [&](int count, auto*... arrays) {
    vectorised([&] { apply_to_chunk(rule, count, arrays...); });
  });
}

}  // namespace toc::cpu
