"""The user's function for `minimize`, as a closure."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B9  # 2³² / φ


class Objective:
    """Leaves the gradient in `x.grad`, and none in any model that the function uses."""

    def __init__(self, fn: Callable[[Tensor], Any], x: Tensor, *, batched: bool) -> None:
        self._fn, self._x, self._batched = fn, x, batched
        self._ones: Tensor | None = None

    def __call__(self) -> Tensor:
        loss = self._loss()
        if self._ones is None or self._ones.dtype != loss.dtype:
            self._ones = torch.ones_like(loss)
        self._x.grad = self._gradient(loss, self._ones)
        return loss.detach()

    def _loss(self) -> Tensor:
        loss = self._fn(self._x)
        if not isinstance(loss, Tensor) or not loss.is_floating_point():
            found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"minimize: fn must return a real floating-point tensor, got {found}")
        if not self._batched and loss.numel() != 1:
            raise ValueError(
                f"minimize: fn must return one loss, but its result has shape {list(loss.shape)}. "
                "Sum it, or pass batched=True if the rows of x0 are separate problems."
            )
        if self._batched and (loss.shape[:1] != self._x.shape[:1] or loss.numel() != len(loss)):
            raise ValueError(
                f"minimize: fn must return one loss for each problem, in shape [{len(self._x)}], "
                f"but its result has shape {list(loss.shape)}"
            )
        return loss.view(-1) if loss.dim() > 1 else loss

    def _gradient(self, loss: Tensor, weights: Tensor) -> Tensor:
        if loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, self._x, weights, allow_unused=True)
            if gradient is not None:
                return gradient.to_dense().resolve_conj().resolve_neg().contiguous()
        raise RuntimeError(
            "minimize: autograd finds no path from x to the loss. Compute it with torch's "
            "operations, without detach(), item() or NumPy."
        )

    def require_independence(self, half: bool) -> None:
        """Differentiates one half of the losses, and sees that the other rows get no gradient."""
        loss = self._loss()
        # The halves have no period, which a shift of the rows could keep step with.
        chosen = ((torch.arange(len(loss), device=loss.device) * _GOLDEN) & 2**31 == 0) == half
        gradient = self._gradient(loss, chosen.to(loss.dtype)).nan_to_num(0, 0, 0)
        if (gradient.reshape(len(loss), -1).any(1) & ~chosen.to(gradient.device)).any():
            raise ValueError(
                "minimize: with batched=True each loss must depend on its own row of x alone, but "
                "fn mixes the rows. Look for a broadcast or a reduction over the first dimension."
            )
