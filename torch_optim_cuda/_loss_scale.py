"""Removes GradScaler's loss scale from curvature, which the scaler itself knows nothing about."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState


def unscale_gradients(
    optimizer: Any, scaler: GradScaler | None, grads: list[Tensor], *, fresh: bool
) -> float:
    """Makes sure that `grads` are unscaled, and returns the scale that they had.

    `fresh` says that the gradients were computed inside this very step.
    """
    if scaler is not None:
        if fresh or scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY:
            scaler.unscale_(optimizer)
        return scaler.get_scale()

    # GradScaler.step sets grad_scale and found_inf on an optimizer that asks for them.
    if optimizer.grad_scale is None or fresh:
        del optimizer.grad_scale, optimizer.found_inf  # The scaler will not get to it.
        raise RuntimeError(
            "AdaHessian: GradScaler does not pass on its loss scale after unscale_() or with a "
            "closure, and the curvature is still scaled. Create the optimizer with "
            "grad_scaler=scaler."
        )
    scale = float(optimizer.grad_scale)
    divide(grads, scale)
    return scale


@torch.no_grad()
def divide(tensors: list[Tensor], scale: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, 1 / scale)


def all_finite(tensors: Iterable[Tensor]) -> bool:
    filled = [tensor for tensor in tensors if tensor.numel() > 0]
    return bool(torch.nn.utils.get_total_norm(filled, float("inf")).isfinite())
