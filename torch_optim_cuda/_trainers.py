"""Refuses the closures with which a training library would make a step silently wrong.

Lightning and Accelerate do not tell an optimizer of their settings, and are not imported here.
"""

import sys
from functools import partial
from typing import Any

from ._frames import stepping
from ._optimizer import Closure

_CALLBACK = "Trainer(callbacks=[toc.integrations.lightning.AdaHessianCallback()])"
_ACCUMULATE = "optimizer.optimizer.accumulate(closure), then optimizer.step()"
CURVATURE_HINT = (
    f"In Lightning, use {_CALLBACK}.\n"
    "In Transformers, use toc.integrations.transformers.Trainer or AdaHessianMixin.\n"
    f"In Accelerate, call {_ACCUMULATE}."
)
CLOSURE_HINT = (
    "The Transformers Trainer passes none, and neither does a GradScaler, as in Lightning's "
    '"16-mixed".'
)


def _from_lightning(closure: Closure) -> tuple[Any, Any]:
    """The LightningModule and the closure that Lightning has wrapped in its hooks, or Nones."""
    if isinstance(closure, partial) and getattr(closure.func, "__name__", "") == "_wrap_closure":
        return closure.args[0], closure.args[-1]
    return None, None


def only_runs_hooks(closure: Closure) -> bool:
    """Lightning turns a manual `step()` into a step with such a closure."""
    return getattr(_from_lightning(closure)[1], "__name__", "") == "do_nothing_closure"


def check_for_curvature(owner: str, closure: Closure) -> None:
    module, _ = _from_lightning(closure)
    if getattr(module, "automatic_optimization", False):
        raise RuntimeError(
            f"{owner}: Lightning's closure cannot be repeated as it is, since it also logs, "
            f"accumulates and clips. Use {_CALLBACK}."
        )
    _check_accelerate(owner, f"Call {_ACCUMULATE}.")


def check_for_search(owner: str, closure: Closure) -> None:
    module, _ = _from_lightning(closure)
    if getattr(module, "automatic_optimization", False):
        if module.trainer.accumulate_grad_batches > 1:
            raise RuntimeError(
                f"{owner}: with accumulate_grad_batches, Lightning's closure evaluates only the "
                "last batch. Set it to 1, or sum over the batches in a closure of your own."
            )
        if module.trainer.gradient_clip_val:
            raise RuntimeError(
                f"{owner}: a clipped gradient is not that of the loss, and would mislead the "
                "search. Remove the Trainer's gradient_clip_val."
            )
    _check_accelerate(owner, "Turn that off, and sum over any micro-batches inside the closure.")


def _check_accelerate(owner: str, remedy: str) -> None:
    library = sys.modules.get("accelerate.optimizer")
    if library is None or (wrapper := stepping(library.AcceleratedOptimizer)) is None:
        return
    if wrapper.gradient_state.num_steps > 1:
        raise RuntimeError(
            f"{owner}: with gradient_accumulation_steps, Accelerate drops the closures of all "
            f"micro-batches but the last. {remedy}"
        )
    if wrapper.scaler is not None:
        raise RuntimeError(
            f'{owner}: with mixed_precision="fp16", Accelerate unscales the gradients before the '
            f"closure has computed them. {remedy}"
        )
