#pragma once

#include "launch/instantiate.h"
#include "rules/curvature.h"
#include "rules/probe.h"

namespace toc {

TOC_FOR_EACH_TYPE(for_each_element, FillProbe)
TOC_FOR_EACH_TYPE(for_each_element, Perturb)
TOC_FOR_EACH_TYPE(for_each_element, Restore)
TOC_FOR_EACH_TYPE(for_each_element, AddCurvature)

}  // namespace toc
