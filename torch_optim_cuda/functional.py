"""One stateless function for each update. Each changes its parameters and state in place.

All tensors of one call lie on one device, and may have any strides and a mix of dtypes. State is
float32 for 16-bit parameters and otherwise has the parameter's dtype. A step counter is one
float32 number. `compensations` has one zero-initialised float32 tensor for each 16-bit parameter,
in order, which keeps the updates that are too small for that type.

With `packed`, each state list is a single flat buffer. The optimizer classes call them that way,
because passing a tensor costs more than updating a small one.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import _ops
from ._lbfgs_solver import Solver, real_count, vector_dtype
from ._tensors import STATE_DTYPE, check_like

__all__ = ["Packed", "adadelta", "adahessian", "lbfgs_direction"]


class Packed(NamedTuple):
    """Where each parameter's state lies in the flat buffers."""

    layout: Tensor | None
    """An int64 matrix on the CPU. Each row is a slot's offset, rank, sizes and strides."""
    rows: Sequence[int] = ()
    """The row, and the index of the step counter, for each parameter. Empty for 0, 1, 2, ..."""


_UNPACKED = Packed(None)


def adadelta(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    square_avgs: Sequence[Tensor],
    acc_deltas: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    maximize: bool = False,
    compensations: Sequence[Tensor] = (),
    packed: Packed = _UNPACKED,
) -> None:
    """One step of `Adadelta`."""
    _ops.adadelta_(
        params,
        grads,
        square_avgs,
        acc_deltas,
        compensations,
        state_steps,
        *packed,
        *_ops.scheduled(lr, params),
        rho,
        eps,
        weight_decay,
        maximize,
    )


def adahessian(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    hessians: Sequence[Tensor] | None,
    exp_avgs: Sequence[Tensor],
    exp_hessian_diag_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    hessian_steps: Sequence[Tensor],
    *,
    lr: float | Tensor = 0.15,
    betas: tuple[float | Tensor, float] = (0.9, 0.999),
    eps: float = 1e-4,
    weight_decay: float = 0.0,
    hessian_power: float = 1.0,
    average: Literal["kernel"] | int | None = "kernel",
    max_update: float | None = 1.0,
    bias_correction: bool = True,
    maximize: bool = False,
    skip_non_finite: bool = False,
    delta: float | None = None,
    precisions: Sequence[int] = (),
    compensations: Sequence[Tensor] = (),
    packed: Packed = _UNPACKED,
) -> None:
    """One step of `AdaHessian`.

    `hessians` estimates the Hessian's diagonal, of either sign. With None, the step uses the
    curvature measured so far and `hessian_steps` stands still. With `skip_non_finite`, an element
    whose curvature alone is not finite keeps its v and takes no step.

    With `delta`, `hessians` holds the gradients at the perturbed parameters instead, and the
    kernel takes the difference. `precisions` then gives the significant bits with which the model
    sees each parameter, if fewer than its dtype has: 8 under bfloat16 autocast.
    """
    if isinstance(average, str) and average != "kernel":
        raise ValueError(f'average must be "kernel", a block length or None, got {average!r}')
    _ops.adahessian_(
        params,
        grads,
        () if hessians is None else hessians,
        exp_avgs,
        exp_hessian_diag_sqs,
        compensations,
        state_steps,
        hessian_steps,
        *packed,
        *_ops.scheduled(lr, params),
        *_ops.scheduled(betas[0], params),
        betas[1],
        eps,
        weight_decay,
        hessian_power,
        None if average == "kernel" else 1 if average is None else average,
        math.inf if max_update is None else max_update,
        bias_correction,
        maximize,
        skip_non_finite,
        delta,
        precisions,
    )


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
