from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _ops
from .._tensors import STATE_DTYPE, check_like

_op = _ops.in_place("two_loop_")


def lbfgs_direction(
    grad: Tensor, steps: Sequence[Tensor] | Tensor, changes: Sequence[Tensor] | Tensor
) -> Tensor:
    """The L-BFGS direction −H·grad, with H₀ = sᵀy / yᵀy from the newest pair.

    `steps` (s) and `changes` (y) have the gradient's shape and come oldest first. A pair without
    positive curvature is skipped. Nothing is changed in place. The sums are in float64.

    >>> g, s, y = (torch.full((4,), value) for value in (0.5, 0.1, 0.2))
    >>> lbfgs_direction(g, [s], [y])
    tensor([-0.2500, -0.2500, -0.2500, -0.2500])
    """
    if grad.dtype not in STATE_DTYPE:
        raise TypeError(f"lbfgs_direction: grad must be floating-point, got dtype {grad.dtype}")
    if len(steps) != len(changes):
        raise ValueError(
            f"lbfgs_direction: there are {len(steps)} steps but {len(changes)} changes"
        )
    for index, pair in enumerate(zip(steps, changes, strict=True)):
        for what, vector in zip(("step", "change"), pair, strict=True):
            check_like("lbfgs_direction", f"{what} of pair {index}", vector, grad, "grad")
    dtype = STATE_DTYPE[grad.dtype]
    pairs = [[v if dtype == v.dtype else v.to(dtype) for v in part] for part in (steps, changes)]
    direction = grad.detach().to(torch.promote_types(dtype, torch.float64), copy=True).neg_()
    scalars = grad.new_zeros(len(steps) + 1, 2, dtype=torch.float64)
    _op([direction, scalars], *pairs)
    return direction.to(grad.dtype)
