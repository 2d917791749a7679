#pragma once

#include "launch/instantiate.h"
#include "rules/lbfgs/vectors.h"

// L-BFGS keeps its vectors in float64 if any parameter is.
#define TOC_LBFGS_RULES(T, Real)                                \
  TOC_INSTANTIATE(for_each_element, lbfgs::Move<T, Real>)       \
  TOC_INSTANTIATE(for_each_element, lbfgs::MoveWithin<T, Real>) \
  TOC_INSTANTIATE_REDUCTION(lbfgs::MeasureTrial<T, Real>)       \
  TOC_INSTANTIATE_REDUCTION(lbfgs::MeasureWithin<T, Real>)

namespace toc {

TOC_LBFGS_RULES(float, float)
TOC_LBFGS_RULES(BFloat16, float)
TOC_LBFGS_RULES(Half, float)
TOC_LBFGS_RULES(double, double)
TOC_LBFGS_RULES(float, double)
TOC_LBFGS_RULES(BFloat16, double)
TOC_LBFGS_RULES(Half, double)

}  // namespace toc
