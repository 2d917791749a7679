"""Adadelta, fused into one pass over the parameters."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.adadelta import adadelta as torch_adadelta
from torch.optim.optimizer import ParamsT

from . import functional
from ._batch import Batch
from ._decay_logs import DecayLogs, Entry, copy_logs, drop_logs
from ._elementwise import ElementwiseOptimizer
from ._optimizer import Closure, Group, PerParam, State, all_params, evaluate
from ._options import FLAG, FRACTION, NON_NEGATIVE, RATE, Option, either, one_of
from ._pack import COMPENSATION, StateNames
from ._sparse_gradients import check_sparse_gradient, rows_of, split_by_layout
from .functional._sparse_adadelta import SparseDecay


class _FirstSparseGradient(Exception):
    """Ends a step that took all gradients for dense, before it has changed anything."""


class Adadelta(ElementwiseOptimizer):
    """A drop-in replacement for `torch.optim.Adadelta` (Zeiler, 2012).

        a ← ρ·a + (1 − ρ)·g²
        Δ = g·√(b + ε) / √(a + ε)
        b ← ρ·b + (1 − ρ)·Δ²
        θ ← θ − lr·Δ

    Here g includes `weight_decay`·θ. The arguments and checkpoints are torch's. Every step is
    fused and can be captured in a CUDA graph, whatever `foreach` and `capturable` say.
    `differentiable=True` runs torch's implementation.

    A sparse gradient, as from `nn.Embedding(sparse=True)`, costs only the rows that it touches.
    With `sparse_decay="exact"` the result is the dense one: a row's a and b make up for the steps
    that they missed when it is next touched. With "lazy", untouched rows stand still.

    >>> weight = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = Adadelta([weight])
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> round(weight[0].item(), 5)
    0.99684
    """

    _options: ClassVar[dict[str, Option]] = {
        "lr": RATE,
        "rho": FRACTION,
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "maximize": FLAG,
        "capturable": FLAG,
        "foreach": either(FLAG, None),
        "differentiable": FLAG,
        "sparse_decay": one_of("exact", "lazy"),
    }
    _state_names = StateNames(counters=("step",), moments=("square_avg", "acc_delta"))
    _has_tables: bool
    """Whether a sparse gradient or a decay log has been seen."""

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
        sparse_decay: SparseDecay = "exact",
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
            "sparse_decay": sparse_decay,
        }
        super().__init__(params, defaults)
        self._forget_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            options.setdefault("sparse_decay", "exact")  # torch's groups lack it.
        self._forget_tables()

    def step(self, closure: Closure | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = evaluate(closure)
        if self.defaults["differentiable"]:
            self._step_with_autograd()
        elif torch.compiler.is_compiling() and self._cannot_trace():
            self._step_untraced()
        else:
            self._step_fused()
        return loss

    def settle(self) -> None:
        """Applies the decay that untouched rows have missed, in one pass over each sparse table.

        Call it before you read or edit `state` directly. `state_dict` and `step` need no help.
        """
        self._has_tables |= self._logs.find(self.state, all_params(self.param_groups))
        self._logs.settle()

    def state_dict(self) -> dict[str, Any]:
        """The state as dense steps would have left it, which torch's Adadelta can load."""
        self.settle()
        with self.register_state_dict_post_hook(lambda _, saved: drop_logs(saved), prepend=True):
            return super().state_dict()

    @torch.enable_grad()
    def _step_with_autograd(self) -> None:
        self._opt_called = True
        for group in self.param_groups:
            lists: tuple[Any, Any, Any, Any, Any] = [], [], [], [], []
            has_complex = torch.optim.Adadelta._init_group(self, group, *lists)  # type: ignore[arg-type]
            options = {name: group[name] for name in self._options if name != "sparse_decay"}
            torch_adadelta(*lists, has_complex=has_complex, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.defaults["differentiable"]:
            # Autograd cannot follow in-place updates of views that share one buffer.
            torch.optim.Optimizer.load_state_dict(self, state_dict)
        else:
            super().load_state_dict(state_dict)

    def _adopt(self, state: State, groups: list[Group]) -> Callable[[], None]:
        copy_logs(state)
        return super()._adopt(state, groups)

    def _cannot_trace(self) -> bool:
        """Dynamo refuses sparse tensors, and a graph would not see the logs change."""
        for param in all_params(self.param_groups):
            if param.grad is not None and param.grad.is_sparse:
                return True
        self._init_group([])  # Finds logs that came with the state.
        return self._has_tables

    def _step_fused(self) -> None:
        # A look at every gradient's layout would slow a dense model's step, so the first sparse
        # one is left for the checks to find.
        if not self._has_tables:
            try:
                self._update(self._apply)
                return
            except _FirstSparseGradient:
                self._has_tables = True
        self._update(self._apply)

    _step_untraced = _disable_dynamo(_step_fused)

    def _forget_tables(self) -> None:
        self._has_tables = False
        self._logs = DecayLogs(self._name)
        self._logs_found_in: object = None

    def _refresh(self, hessians: PerParam | None) -> None:
        super()._refresh(hessians)
        if self._logs_found_in is not self._store.placed:  # The state has changed.
            self._has_tables |= self._logs.find(self.state, all_params(self.param_groups))
            self._logs_found_in = self._store.placed

    def _check_inputs(self, position: int, param: Tensor, hessians: PerParam | None) -> None:
        grad = param.grad
        if grad is None or not grad.is_sparse:
            super()._check_inputs(position, param, hessians)
        elif self._has_tables:
            check_sparse_gradient(self._name, param, grad, position)
        else:
            raise _FirstSparseGradient

    def _batches(self) -> list[Batch]:
        batches = super()._batches()
        return split_by_layout(self._name, batches) if self._has_tables else batches

    def _apply(self, batch: Batch) -> None:
        if not self._has_tables:
            _apply_dense(batch)
        elif not batch.grads[0].is_sparse:
            self._logs.settle(batch.positions)
            _apply_dense(batch)
        else:
            entries = [self.state[param] for param in batch.params]
            if batch.group["sparse_decay"] == "lazy":
                self._logs.settle(batch.positions)
                _apply_sparse(batch, entries, [])
            else:
                _apply_sparse(batch, entries, [self._logs.of(entry) for entry in entries])


def _apply_dense(batch: Batch) -> None:
    group, state = batch.group, batch.state
    functional.adadelta(
        batch.params,
        batch.grads,
        state["square_avg"],
        state["acc_delta"],
        state["step"],
        lr=batch.rate("lr"),
        rho=group["rho"],
        eps=group["eps"],
        weight_decay=batch.rate("weight_decay"),
        maximize=group["maximize"],
        compensations=state[COMPENSATION],
        packed=batch.packed,
    )


def _apply_sparse(batch: Batch, entries: list[Entry], logs: list[Tensor]) -> None:
    group = batch.group
    functional.sparse_adadelta(
        batch.params,
        [grad._indices() for grad in batch.grads],  # indices() insists on coalesce().
        [rows_of(grad) for grad in batch.grads],
        [entry["square_avg"] for entry in entries],
        [entry["acc_delta"] for entry in entries],
        [entry["step"] for entry in entries],
        logs,
        lr=group["lr"],
        rho=group["rho"],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
        sparse_decay=group["sparse_decay"],
        compensations=[entry[COMPENSATION] for entry in entries if COMPENSATION in entry],
    )
