#pragma once

#include "launch/instantiate.h"
#include "rules/mirror/step.h"

namespace toc {

TOC_FOR_EACH_TYPE(for_each_element, mirror::EuclideanStep)
TOC_FOR_EACH_TYPE(for_each_element, mirror::BarrierStep)
TOC_FOR_EACH_TYPE(for_each_element, mirror::EntropyStep)
TOC_FOR_EACH_TYPE(for_each_element, mirror::PNormStep)
TOC_FOR_EACH_TYPE(for_each_element, mirror::ElasticNetStep)

}  // namespace toc
