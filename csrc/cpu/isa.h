// Runs a function as compiled for the widest vector instructions that this processor has.
#pragma once

#include <cstdint>

namespace toc::cpu {

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__

inline Isa best_isa() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    return Isa::kAvx512;
  }
  // Every processor with these two also has F16C.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? Isa::kAvx2
                                                                         : Isa::kBaseline;
}

// Only code inlined into these two uses the wider instructions. With per-file compiler flags the
// linker could pick a wide copy of some shared inline function for every caller.
template <class Function>
[[gnu::target("avx2,f16c,fma"), gnu::flatten]] void run_avx2(const Function& function) {
  function();
}

template <class Function>
[[gnu::target("avx2,f16c,fma,avx512bw,avx512vl,avx512dq"), gnu::flatten]] void run_avx512(
    const Function& function) {
  function();
}

#endif

// In the elementwise loops. On large tensors a Xeon takes up to a fifth less time with it, and an
// EPYC up to a tenth more.
inline bool gains_from_prefetch() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Without kWide it is compiled only once, for the baseline.
template <bool kWide = true, class Function>
void vectorised(const Function& function) {
#ifdef __x86_64__
  if constexpr (kWide) {
    const Isa isa = best_isa();
    if (isa == Isa::kAvx512) return run_avx512(function);
    if (isa == Isa::kAvx2) return run_avx2(function);
  }
#endif
  function();
}

}  // namespace toc::cpu
