#pragma once

#include "launch/instantiate.h"
#include "rules/adahessian.h"
#include "rules/curvature.h"

// The curvature of a 16-bit parameter comes in the parameter's type or in float32.
#define TOC_FOR_EACH_CURVATURE_TYPE(launcher, Rule)   \
  TOC_INSTANTIATE(launcher, Rule<float, float>)       \
  TOC_INSTANTIATE(launcher, Rule<double, double>)     \
  TOC_INSTANTIATE(launcher, Rule<BFloat16, BFloat16>) \
  TOC_INSTANTIATE(launcher, Rule<BFloat16, float>)    \
  TOC_INSTANTIATE(launcher, Rule<Half, Half>)         \
  TOC_INSTANTIATE(launcher, Rule<Half, float>)

namespace toc {

TOC_FOR_EACH_CURVATURE_TYPE(for_each_element, AdaHessian)
TOC_FOR_EACH_CURVATURE_TYPE(mean_of_each_block, CurvatureSize)

}  // namespace toc
