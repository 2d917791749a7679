"""Adadelta, fused into one pass over the parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.adadelta import adadelta as torch_adadelta
from torch.optim.optimizer import ParamsT

from . import functional
from ._elementwise import Batch, ElementwiseOptimizer
from ._optimizer import Closure, evaluate
from ._options import FLAG, FRACTION, NON_NEGATIVE, Option, either
from ._pack import COMPENSATION, StateNames


class Adadelta(ElementwiseOptimizer):
    """A drop-in replacement for `torch.optim.Adadelta` (Zeiler, 2012).

        a ← ρ·a + (1 − ρ)·g²
        Δ = g·√(b + ε) / √(a + ε)
        b ← ρ·b + (1 − ρ)·Δ²
        θ ← θ − lr·Δ

    Here g includes `weight_decay`·θ. The arguments and checkpoints are torch's. Every step is
    fused and can be captured in a CUDA graph, whatever `foreach` and `capturable` say.
    `differentiable=True` runs torch's implementation.

    >>> weight = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = Adadelta([weight])
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> round(weight[0].item(), 5)
    0.99684
    """

    _options: ClassVar[dict[str, Option]] = {
        "lr": NON_NEGATIVE,
        "rho": FRACTION,
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "maximize": FLAG,
        "capturable": FLAG,
        "foreach": either(FLAG, None),
        "differentiable": FLAG,
    }
    _state_names = StateNames(counters=("step",), moments=("square_avg", "acc_delta"))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "rho": rho,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "capturable": capturable,
            "foreach": foreach,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults)

    def step(self, closure: Closure | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = evaluate(closure)
        if self.defaults["differentiable"]:
            self._step_with_autograd()
        else:
            self._update(_apply)
        return loss

    @torch.enable_grad()
    def _step_with_autograd(self) -> None:
        self._opt_called = True
        for group in self.param_groups:
            lists: tuple[Any, Any, Any, Any, Any] = [], [], [], [], []
            has_complex = torch.optim.Adadelta._init_group(self, group, *lists)  # type: ignore[arg-type]
            options = {name: group[name] for name in self._options}
            torch_adadelta(*lists, has_complex=has_complex, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.defaults["differentiable"]:
            # Autograd cannot follow in-place updates of views that share one buffer.
            torch.optim.Optimizer.load_state_dict(self, state_dict)
        else:
            super().load_state_dict(state_dict)


def _apply(batch: Batch) -> None:
    group, state = batch.group, batch.state
    functional.adadelta(
        batch.params,
        batch.grads,
        state["square_avg"],
        state["acc_delta"],
        state["step"],
        lr=group["lr"],
        rho=group["rho"],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
        compensations=state[COMPENSATION],
        packed=batch.packed,
    )
