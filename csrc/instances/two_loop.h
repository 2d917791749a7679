#pragma once

#include "launch/instantiate.h"
#include "rules/lbfgs/two_loop.h"

namespace toc {

TOC_INSTANTIATE_REDUCTION(two_loop::Pass<float>)
TOC_INSTANTIATE_REDUCTION(two_loop::Pass<double>)
template void conclude(const Context&, const two_loop::Weigh&, const Partials&);

}  // namespace toc
