#pragma once

#include "rules/rule.h"

namespace toc {

// Advances step counters where they live, so that a captured graph counts its replays.
struct Increment {
  using Operands = OperandList<Update<float>>;
  using Options = Nothing;
  using PerTensor = Nothing;

  TOC_INLINE Increment(const Options& /*options*/, const PerTensor& /*per_tensor*/) {}

  TOC_INLINE void operator()(float& counter) const { counter += 1; }
};

}  // namespace toc
