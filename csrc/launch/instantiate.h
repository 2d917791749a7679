// For the files in instances/, which list the rules that the ops launch.
#pragma once

#include "launch/launchers.h"

#define TOC_INSTANTIATE(launcher, ...)                                             \
  template void launcher<__VA_ARGS__>(const Context&, const __VA_ARGS__::Options&, \
                                      const Batch<__VA_ARGS__>&);

#define TOC_INSTANTIATE_REDUCTION(...)                                       \
  template void reduce_elements(const Context&, const __VA_ARGS__::Options&, \
                                const Batch<__VA_ARGS__>&, Partials&);

#define TOC_FOR_EACH_TYPE(launcher, Rule)   \
  TOC_INSTANTIATE(launcher, Rule<float>)    \
  TOC_INSTANTIATE(launcher, Rule<double>)   \
  TOC_INSTANTIATE(launcher, Rule<BFloat16>) \
  TOC_INSTANTIATE(launcher, Rule<Half>)
