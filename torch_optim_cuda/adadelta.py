"""Adadelta, fused into one pass over the parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.adadelta import adadelta as torch_adadelta
from torch.optim.optimizer import ParamsT

from . import _decay_logs, _sparse_gradients, functional
from ._decay_logs import DECAY_LOG, has_log
from ._elementwise import Batch, ElementwiseOptimizer
from ._optimizer import Closure, PerParam, all_params, evaluate
from ._options import FLAG, FRACTION, NON_NEGATIVE, Option, either, one_of
from ._pack import COMPENSATION, StateNames
from ._sparse_gradients import is_sparse
from .functional._sparse_adadelta import SparseDecay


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
        "lr": NON_NEGATIVE,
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
        self._forget_logs()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            options.setdefault("sparse_decay", "exact")  # torch's groups lack it.
        self._forget_logs()

    def step(self, closure: Closure | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = evaluate(closure)
        if self.defaults["differentiable"]:
            self._step_with_autograd()
        elif torch.compiler.is_compiling() and self._involves_tables():
            self._update_eagerly()
        else:
            self._update(self._apply)
        return loss

    def settle(self) -> None:
        """Applies the decay that untouched rows have missed, in one pass over each sparse table.

        Call it before you read or edit `state` directly. `state_dict` and `step` need no help.
        """
        entries = list(filter(has_log, self.state.values()))
        for entry in entries:
            _decay_logs.fit_log(self._name, entry)
        _decay_logs.settle(entries)

    def state_dict(self) -> dict[str, Any]:
        """The state as dense steps would have left it, which torch's Adadelta can load."""

        def drop_logs(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            for key, entry in saved["state"].items():
                if has_log(entry):
                    saved["state"][key] = _decay_logs.without_log(entry)

        self.settle()
        with self.register_state_dict_post_hook(drop_logs, prepend=True):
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

    def _involves_tables(self) -> bool:
        """For a compiled step: Dynamo cannot trace a sparse tensor."""
        for param in all_params(self.param_groups):
            if param.grad is not None and param.grad.is_sparse:
                return True
        self._init_group([])  # Finds the logs.
        return bool(self._logged)

    @_disable_dynamo
    def _update_eagerly(self) -> None:
        self._update(self._apply)

    def _forget_logs(self) -> None:
        # The state of each parameter that has a log, by position, and the packing it holds for.
        self._logged: dict[int, _decay_logs.Entry] = {}
        self._logged_in: object = None

    def _refresh(self, hessians: PerParam | None) -> None:
        super()._refresh(hessians)
        if self._logged_in is self._store.placed:
            return
        entries = enumerate(map(self.state.get, all_params(self.param_groups)))
        self._logged = {position: entry for position, entry in entries if entry and has_log(entry)}
        for entry in self._logged.values():
            _decay_logs.fit_log(self._name, entry)
        self._logged_in = self._store.placed

    def _batches(self) -> list[Batch]:
        batches = super()._batches()
        if torch.compiler.is_compiling():
            return batches
        parts = []
        for batch in batches:
            mixed = any(map(is_sparse, batch.grads))
            parts += _sparse_gradients.split(self._name, batch) if mixed else [batch]
        return parts

    def _check_inputs(self, position: int, param: Tensor, hessians: PerParam | None) -> None:
        if param.grad is not None and param.grad.is_sparse:
            _sparse_gradients.check_sparse_gradient(self._name, param, param.grad, position)
        else:
            super()._check_inputs(position, param, hessians)

    def _apply(self, batch: Batch) -> None:
        if batch.grads[0].is_sparse:
            self._apply_to_rows(batch)
            return
        self._settle_in(batch)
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

    def _apply_to_rows(self, batch: Batch) -> None:
        group = batch.group
        entries = [self.state[param] for param in batch.params]
        logs = []
        if group["sparse_decay"] == "lazy":
            self._settle_in(batch)
        else:
            for entry in entries:
                if DECAY_LOG not in entry:
                    _decay_logs.start_log(self._name, entry)
                logs.append(entry[DECAY_LOG])
        functional.sparse_adadelta(
            batch.params,
            [_sparse_gradients.indices_of(grad) for grad in batch.grads],
            [_sparse_gradients.rows_of(grad) for grad in batch.grads],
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

    def _settle_in(self, batch: Batch) -> None:
        if self._logged:
            _decay_logs.settle(self._logged[i] for i in self._logged.keys() & batch.positions)
