#pragma once

#include "launch/instantiate.h"
#include "rules/adadelta.h"
#include "rules/increment.h"

namespace toc {

TOC_INSTANTIATE(for_each_element, Increment)
TOC_FOR_EACH_TYPE(for_each_element, Adadelta)

}  // namespace toc
