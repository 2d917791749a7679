from collections.abc import Sequence

from torch import Tensor

from .. import _ops
from ._packed import UNPACKED, Packed

_op = _ops.in_place("adadelta_")


def adadelta(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    square_avgs: Sequence[Tensor],
    acc_deltas: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    *,
    lr: float | Tensor | list[float] = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float | list[float] = 0.0,
    maximize: bool = False,
    compensations: Sequence[Tensor] = (),
    packed: Packed = UNPACKED,
) -> None:
    """One step of `Adadelta`."""
    lr, lr_scales = _ops.with_scales(lr)
    weight_decay, decay_scales = _ops.with_scales(weight_decay)
    _op(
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
        lr_scales,
        decay_scales,
    )
