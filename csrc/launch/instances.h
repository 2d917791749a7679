// Every rule that the ops launch. Each back end includes this after it defines the launchers.
#pragma once

#include "launch/launchers.h"
#include "rules/adadelta.h"
#include "rules/adahessian.h"
#include "rules/curvature.h"
#include "rules/increment.h"
#include "rules/lbfgs/vectors.h"
#include "rules/probe.h"

#define TOC_INSTANTIATE(launcher, ...)                                             \
  template void launcher<__VA_ARGS__>(const Context&, const __VA_ARGS__::Options&, \
                                      const Batch<__VA_ARGS__>&);

#define TOC_FOR_EACH_TYPE(launcher, Rule)   \
  TOC_INSTANTIATE(launcher, Rule<float>)    \
  TOC_INSTANTIATE(launcher, Rule<double>)   \
  TOC_INSTANTIATE(launcher, Rule<BFloat16>) \
  TOC_INSTANTIATE(launcher, Rule<Half>)

// The curvature of a 16-bit parameter comes in the parameter's type or in float32.
#define TOC_FOR_EACH_CURVATURE_TYPE(launcher, Rule)   \
  TOC_INSTANTIATE(launcher, Rule<float, float>)       \
  TOC_INSTANTIATE(launcher, Rule<double, double>)     \
  TOC_INSTANTIATE(launcher, Rule<BFloat16, BFloat16>) \
  TOC_INSTANTIATE(launcher, Rule<BFloat16, float>)    \
  TOC_INSTANTIATE(launcher, Rule<Half, Half>)         \
  TOC_INSTANTIATE(launcher, Rule<Half, float>)

// L-BFGS keeps its vectors in float64 if any parameter is.
#define TOC_LBFGS_RULES(T, Real)                                             \
  TOC_INSTANTIATE(for_each_element, lbfgs::Move<T, Real>)                    \
  template void reduce_elements(const Context&, const lbfgs::VectorOptions&, \
                                const Batch<lbfgs::MeasureTrial<T, Real>>&, Partials&);

namespace toc {

TOC_INSTANTIATE(for_each_element, Increment)
TOC_FOR_EACH_TYPE(for_each_element, Adadelta)
TOC_FOR_EACH_TYPE(for_each_element, FillProbe)
TOC_FOR_EACH_TYPE(for_each_element, Perturb)
TOC_FOR_EACH_TYPE(for_each_element, Restore)
TOC_FOR_EACH_TYPE(for_each_element, AddCurvature)
TOC_FOR_EACH_CURVATURE_TYPE(for_each_element, AdaHessian)
TOC_FOR_EACH_CURVATURE_TYPE(mean_of_each_block, CurvatureSize)
TOC_LBFGS_RULES(float, float)
TOC_LBFGS_RULES(BFloat16, float)
TOC_LBFGS_RULES(Half, float)
TOC_LBFGS_RULES(double, double)
TOC_LBFGS_RULES(float, double)
TOC_LBFGS_RULES(BFloat16, double)
TOC_LBFGS_RULES(Half, double)

}  // namespace toc
