"""Finite-difference AdaHessian in Lightning's automatic optimization."""

import math
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ..adahessian import AdaHessian
from ._extras import require
from ._passes import Passes, find_adahessian, refuse, replaced

require("lightning", "lightning")

from lightning.pytorch import Callback  # noqa: E402
from torchmetrics import Metric, MetricCollection  # noqa: E402

__all__ = ["AdaHessianCallback"]

# By class name, which `lightning.pytorch` and `pytorch_lightning` share.
_REFUSED_STRATEGIES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAStrategy": "XLA",
}


class AdaHessianCallback(Callback):  # type: ignore[misc]
    """Lets AdaHessian measure each batch's curvature: `Trainer(callbacks=[AdaHessianCallback()])`.

    `training_step` and backward run at least twice for a batch, but its logs and metrics count
    once. With another optimizer, or with manual optimization, the callback does nothing.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "AdaHessianCallback":
        # Lightning is published under two names, and each accepts only its own Callback.
        if cls is AdaHessianCallback and (twin := sys.modules.get("pytorch_lightning")):
            return object.__new__(_also_derived_from(twin.Callback))
        return object.__new__(cls)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # No hook surrounds forward and backward. The change also outlasts the Tuner's removal of
        # all callbacks, and a Trainer keeps its callbacks for life, so it is never undone.
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        if getattr(loop.run, "func", None) is not _run_batch:
            loop.run = partial(_run_batch, loop)


@cache
def _also_derived_from(base: type) -> type[AdaHessianCallback]:
    members = {"__reduce__": lambda _: (AdaHessianCallback, ())}  # Spawned ranks get a pickle.
    return type(AdaHessianCallback.__name__, (AdaHessianCallback, base), members)


def _run_batch(loop: Any, optimizer: Any, batch_idx: int, kwargs: dict[str, Any]) -> Any:
    run = partial(type(loop).run, loop, optimizer, batch_idx, kwargs)
    if (adahessian := find_adahessian(optimizer)) is None:
        return run()
    _check(loop.trainer, kwargs)
    closure = loop._make_closure(kwargs, optimizer, batch_idx)
    if closure._backward_fn is None:  # Weight averaging's last epoch only updates batch norm.
        adahessian.zero_grad()
    else:
        closure._step_fn = _Batch(loop.trainer, adahessian, closure, kwargs)
        closure._backward_fn = closure._zero_grad_fn = None
    with (
        replaced(loop, "_make_closure", lambda *_: closure),
        adahessian.register_step_pre_hook(_call_closure_once),
    ):
        return run()


def _check(trainer: Any, kwargs: dict[str, Any]) -> None:
    for kind in type(trainer.strategy).__mro__:
        if kind.__name__ in _REFUSED_STRATEGIES:
            refuse(f"{_REFUSED_STRATEGIES[kind.__name__]} ({kind.__name__})")
    if "batch" not in kwargs:
        raise RuntimeError(
            "AdaHessian repeats training_step on one batch, so that cannot draw from "
            "dataloader_iter. Define training_step(self, batch, batch_idx)."
        )


def _call_closure_once(
    _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The closure accumulates and then clips, so it must run before the step and not inside it."""
    optimizer, *positional = args
    if closure := kwargs.pop("closure", positional[0] if positional else None):
        closure()
    return (optimizer,), kwargs


class _NoLoss(Exception):
    """`training_step` has returned None, to skip its batch."""


class _Batch:
    """Stands in for the three parts of Lightning's closure."""

    def __init__(self, trainer: Any, optimizer: AdaHessian, closure: Any, batch: object) -> None:
        self._trainer = trainer
        self._optimizer = optimizer
        self._batch = batch
        self._forward: Callable[[], Any] = closure._step_fn
        self._backward: Callable[[Any], None] = closure._backward_fn
        self._zero_grad: Callable[[], None] | None = closure._zero_grad_fn

    def __call__(self) -> Any:
        trainer = self._trainer
        if self._zero_grad is not None:
            self._zero_grad()
        passes = self._passes()
        # post_backward calls on_after_backward, which may read or edit the summed gradients.
        with passes.deferring(
            (trainer._results, "log"), (trainer.precision_plugin, "post_backward")
        ):
            try:
                passes.accumulate(self._optimizer, trainer.strategy.model, self._one_pass)
            except _NoLoss:
                passes.run(self._skip)
        return self._result

    def _passes(self) -> Passes:
        passes, model = Passes(), self._trainer.lightning_module
        passes.snapshot.keep_batch(self._batch)
        passes.snapshot.keep_attributes(model)
        for module in model.modules():
            if isinstance(module, (Metric, MetricCollection)):
                passes.snapshot.keep_attributes(module, largest=math.inf)
        for callback in self._trainer.callbacks:
            if type(callback).on_before_backward.__qualname__ != "Callback.on_before_backward":
                passes.snapshot.keep_attributes(callback)
        return passes

    def _one_pass(self) -> Any:
        self._result = self._forward()
        if (loss := self._result.closure_loss) is None:
            raise _NoLoss
        self._backward(loss)
        return loss

    def _skip(self) -> None:
        """Every pass has been undone, so one more leaves what a skipped batch should."""
        self._result = self._forward()
        if self._result.closure_loss is not None:
            warnings.warn(
                "AdaHessian: training_step returned None at the perturbed parameters only. The "
                "batch has no curvature, and is skipped. If this is frequent, lower delta.",
                stacklevel=1,
            )
            self._result.closure_loss = self._result.loss = None
