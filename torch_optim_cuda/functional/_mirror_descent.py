from collections.abc import Sequence

from torch import Tensor

from .. import _ops
from ._packed import UNPACKED, Packed

_op = _ops.in_place("mirror_descent_")


def mirror_descent(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffers: Sequence[Tensor] = (),
    remainders: Sequence[Tensor] = (),
    *,
    lr: float | Tensor | list[float],
    mirror_map: str = "negative_entropy",
    simplex_dim: int | None = None,
    momentum: float | Tensor = 0.0,
    weight_decay: float | list[float] = 0.0,
    floor: float = 0.0,
    p: float = 2.0,
    l1: float = 0.0,
    maximize: bool = False,
    compensations: Sequence[Tensor] = (),
    packed: Packed = UNPACKED,
) -> None:
    """One step of `MirrorDescent`, for a map that has a name.

    `momentum_buffers` may be empty if `momentum` is 0. The entropy maps, "p_norm" and "elastic_net"
    need `remainders`, which start as zeros; the other maps ignore them. The start is not checked,
    since that would wait for the GPU: a negative weight under a map for positive ones becomes NaN,
    and on a simplex no weight may exceed 1e9 in size.
    """
    lr, lr_scales = _ops.with_scales(lr)
    weight_decay, decay_scales = _ops.with_scales(weight_decay)
    _op(
        params,
        grads,
        momentum_buffers,
        remainders,
        compensations,
        *packed,
        *_ops.scheduled(lr, params),
        # Without buffers, the test makes a compiled step notice when momentum is switched on.
        *(_ops.scheduled(momentum, params) if momentum_buffers or momentum != 0 else (0.0, None)),
        mirror_map,
        simplex_dim,
        weight_decay,
        floor,
        p,
        l1,
        maximize,
        lr_scales,
        decay_scales,
    )
