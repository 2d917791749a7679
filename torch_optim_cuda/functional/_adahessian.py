import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from .. import _ops
from ._packed import UNPACKED, Packed

_op = _ops.in_place("adahessian_")


def adahessian(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    hessians: Sequence[Tensor] | None,
    exp_avgs: Sequence[Tensor],
    exp_hessian_diag_sqs: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    hessian_steps: Sequence[Tensor],
    *,
    lr: float | Tensor | list[float] = 0.15,
    betas: tuple[float | Tensor, float] = (0.9, 0.999),
    eps: float = 1e-4,
    weight_decay: float | list[float] = 0.0,
    hessian_power: float = 1.0,
    average: Literal["kernel"] | int | None = "kernel",
    max_update: float | None = 1.0,
    bias_correction: bool = True,
    maximize: bool = False,
    skip_non_finite: bool = False,
    delta: float | None = None,
    precisions: Sequence[int] = (),
    compensations: Sequence[Tensor] = (),
    packed: Packed = UNPACKED,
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
        raise ValueError(
            f'adahessian: average must be "kernel", a block length or None, got {average!r}'
        )
    lr, lr_scales = _ops.with_scales(lr)
    weight_decay, decay_scales = _ops.with_scales(weight_decay)
    _op(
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
        lr_scales,
        decay_scales,
    )
