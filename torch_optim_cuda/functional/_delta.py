from collections.abc import Sequence

from torch import Tensor

from .. import _ops
from ._packed import UNPACKED, Packed

_dense = _ops.in_place("delta_rule_")
_factored = _ops.in_place("factored_delta_rule_")


def delta_rule(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    previous_grads: Sequence[Tensor],
    *,
    lr: float | Tensor | list[float] = 0.5,
    momentum: float = 1.0,
    maximize: bool = False,
    compensations: Sequence[Tensor] = (),
    packed: Packed = UNPACKED,
) -> None:
    """One step of `DeltaRule`."""
    lr, lr_scales = _ops.with_scales(lr)
    options = *_ops.scheduled(lr, params), momentum, maximize, lr_scales
    _dense(params, grads, previous_grads, compensations, *packed, *options)


def factored_delta_rule(
    weight: Tensor,
    output_grads: Tensor,
    inputs: Tensor,
    previous_output_grads: Tensor,
    previous_inputs: Tensor,
    previous_rows: Tensor,
    *,
    lr: float | Tensor = 0.5,
    momentum: float = 1.0,
    maximize: bool = False,
    compensation: Tensor | None = None,
) -> None:
    """One step of `DeltaRule` with the gradient `output_grads.T @ inputs`, which is never formed.

    All matrices are contiguous and have the weight's dtype. The two previous ones need a row for
    each sample of the largest batch. `previous_rows`, a float32 number that starts at 0, counts
    those in use.

    >>> import torch
    >>> weight, state = torch.zeros(1, 2), (torch.zeros(4, 1), torch.zeros(4, 2), torch.zeros(()))
    >>> factored_delta_rule(weight, torch.tensor([[-0.5]]), torch.tensor([[1.0, 2.0]]), *state)
    >>> weight
    tensor([[0.2500, 0.5000]])
    """
    state = previous_output_grads, previous_inputs, previous_rows, compensation
    scheduled = _ops.scheduled(lr, [weight])
    _factored([weight], output_grads, inputs, *state, *scheduled, momentum, maximize)
