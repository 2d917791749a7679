"""Removes GradScaler's loss scale from curvature, which the scaler itself knows nothing about."""

from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from ._distributed.ranks import Ranks
from ._distributed.shards import local
from ._frames import stepping
from ._optimizer import all_params


def calling_scaler() -> GradScaler | None:
    """The scaler whose method is running. It has no public way to tell an optimizer of itself."""
    return stepping(GradScaler)


def _record(scaler: GradScaler, optimizer: Optimizer) -> dict[str, Any]:
    return scaler._per_optimizer_states[id(optimizer)]


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return _record(scaler, optimizer)["stage"] is OptState.UNSCALED


@torch.no_grad()
def unscale(
    optimizer: Optimizer, scaler: GradScaler, curvature: list[Tensor], *, fresh: bool
) -> bool:
    """Makes sure that gradients and curvature are unscaled, and returns whether all are finite.

    `fresh` says that the gradients were computed inside this very step.
    """
    if fresh or not has_unscaled(scaler, optimizer):
        scaler.unscale_(optimizer)
    overflows = _record(scaler, optimizer)["found_inf_per_device"].values()
    overflowed = False
    if shards := [shard for shard in map(local, curvature) if shard.numel() > 0]:
        torch._foreach_mul_(shards, 1 / scaler.get_scale())
        overflowed = not torch.nn.utils.get_total_norm(shards, float("inf")).isfinite()
    if curvature and Ranks.of(all_params(optimizer.param_groups)).any(overflowed):
        for flag in overflows:
            flag.fill_(1)  # Unless the scaler lowers its scale, every later step overflows too.
    return not any(overflows)
