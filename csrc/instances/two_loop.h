#pragma once

#include "launch/instantiate.h"
#include "rules/lbfgs/two_loop.h"

namespace toc {

TOC_INSTANTIATE_REDUCTION(two_loop::Pass<float>)
TOC_INSTANTIATE_REDUCTION(two_loop::Pass<double>)
TOC_INSTANTIATE(for_each_element, two_loop::Weigh)

}  // namespace toc
