#pragma once

#include "launch/instantiate.h"
#include "rules/delta.h"

namespace toc {

TOC_FOR_EACH_TYPE(for_each_element, DeltaRule)

}  // namespace toc
