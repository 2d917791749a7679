// Operands that cost memory traffic only when they are needed.
#pragma once

#include "rules/rule.h"

namespace toc {

// It may be given as a null pointer. The rule then reads any value, and its writes are lost.
template <class T>
struct Optional : Update<T> {};

// It matters only to elements for which `rule.needs_seldom(operands...)` holds, before the rule is
// applied or after. For others, the rule may read any value and its writes may be lost. A rule has
// at most one, and gives its position as kSeldom. It also has a shortcut, which leaves it alone.
template <class T>
struct Seldom : Update<T> {};

template <class Rule>
concept HasSeldomOperand = requires { Rule::kSeldom; };

}  // namespace toc
