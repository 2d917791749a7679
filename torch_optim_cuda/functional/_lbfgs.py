from collections.abc import Sequence

import torch
from torch import Tensor

from .._lbfgs_solver import Solver, real_count, vector_dtype
from .._tensors import STATE_DTYPE, check_like


def lbfgs_direction(
    grad: Tensor, steps: Sequence[Tensor] | Tensor, changes: Sequence[Tensor] | Tensor
) -> Tensor:
    """The L-BFGS direction −H·grad, with H₀ = sᵀy / yᵀy from the newest pair.

    `steps` (s) and `changes` (y) have the gradient's shape and come oldest first. A pair without
    positive curvature is skipped. Nothing is changed in place. Each call builds the pairs' Gram
    matrices, so its cost grows with the square of their number; `LBFGS` keeps them instead.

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
    dtype, length = vector_dtype([grad]), real_count(grad)
    solver = Solver.create(length, max(len(steps), 1), dtype, dtype, grad.device)
    for index in range(len(steps)):
        check_like("lbfgs_direction", f"step of pair {index}", steps[index], grad, "grad")
        check_like("lbfgs_direction", f"change of pair {index}", changes[index], grad, "grad")
        solver.add_pair(steps[index], changes[index])
    solver.add_pair(torch.zeros_like(grad), grad)
    direction = solver.direction[:length].clone()
    if grad.is_complex():
        direction = torch.view_as_complex(direction.view(-1, 2))
    return direction.view(grad.shape).to(grad.dtype)
