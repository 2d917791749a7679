"""One stateless function for each update. Each changes its parameters and state in place.

All tensors of one call lie on one device, and may have any strides and a mix of dtypes. State is
float32 for 16-bit parameters and otherwise has the parameter's dtype. A step counter is one
float32 number. `compensations` has one zero-initialised float32 tensor for each 16-bit parameter,
in order, which keeps the updates that are too small for that type.

In the dense updates, `lr` and `weight_decay` may each be a list with a number for every parameter.

With `packed`, each state list is a single flat buffer. The optimizer classes call them that way,
because passing a tensor costs more than updating a small one.
"""

from ._adadelta import adadelta
from ._adahessian import adahessian
from ._delta import delta_rule, factored_delta_rule
from ._lbfgs import lbfgs_direction
from ._mirror_descent import mirror_descent
from ._packed import Packed
from ._sparse_adadelta import check_lookups, new_decay_log, settle_adadelta, sparse_adadelta

__all__ = [
    "Packed",
    "adadelta",
    "adahessian",
    "check_lookups",
    "delta_rule",
    "factored_delta_rule",
    "lbfgs_direction",
    "mirror_descent",
    "new_decay_log",
    "settle_adadelta",
    "sparse_adadelta",
]
