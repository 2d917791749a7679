"""Removes GradScaler's loss scale from curvature, which the scaler itself knows nothing about."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer


def calling_scaler() -> GradScaler | None:
    """The scaler whose method is running. It has no public way to tell an optimizer of itself."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step" and isinstance(
            found := frame.f_locals.get("self"), GradScaler
        ):
            return found
        frame = frame.f_back
    return None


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
    if curvature := [tensor for tensor in curvature if tensor.numel() > 0]:
        torch._foreach_mul_(curvature, 1 / scaler.get_scale())
        if not torch.nn.utils.get_total_norm(curvature, float("inf")).isfinite():
            for flag in overflows:
                flag.fill_(1)  # Unless the scaler lowers its scale, every later step overflows too.
    return not any(overflows)
