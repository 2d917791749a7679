"""The L-BFGS optimizer class."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from .._lbfgs_solver import Settings
from .._optimizer import Closure, FusedOptimizer, Group, State, all_params
from .._options import FINITE, FLAG, NON_NEGATIVE, Option, at_least, either, integer, one_of
from .._tensors import first_positions, is_capturing
from . import graph, state
from .result import Result
from .run import Callback, Captured, Run
from .stale_gradients import are_gradients, is_suspicious, require_fresh_gradients, weak_gradients


class LBFGS(FusedOptimizer):
    """Limited-memory BFGS (Liu and Nocedal, 1989), in place of `torch.optim.LBFGS`.

    All groups are solved as one problem, so they must have the same options.

    Args:
        lr: The first step of each line search, or without one, the step.
        max_iter: Iterations for each call of `step`.
        max_eval: Evaluations for each call of `step`. None leaves a line search unlimited.
        tolerance_grad: Stop when no entry of the gradient is larger.
        tolerance_change: Stop when a step or a change of the loss is smaller. Left at None, the
            tolerances do not depend on the loss's scale, and follow the dtype.
        line_search_fn: "strong_wolfe", or None for torch's fixed steps.
        history_dtype: A narrower dtype for the history saves memory and time, and costs iterations.
        cuda_graph: Capture the closure anew in each step, and replay it. "reuse" keeps the graph
            for as long as the closure is the same object.
        callback: Gets a `Result` at each accepted iterate, and returns True to stop.

    >>> x = torch.nn.Parameter(torch.tensor([-1.2, 1.0]))
    >>> optimizer = LBFGS([x], max_iter=100)
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    ...     loss.backward()
    ...     return loss
    >>> first_loss = optimizer.step(closure)
    >>> optimizer.result.converged, [round(value, 4) for value in x.tolist()]
    (True, [1.0, 1.0])
    """

    _options: ClassVar[dict[str, Option]] = {
        "lr": NON_NEGATIVE,
        "max_iter": at_least(0),
        "max_eval": either(at_least(1), None),
        # Scripts pass -1 to turn a tolerance off.
        "tolerance_grad": either(FINITE, None),
        "tolerance_change": either(FINITE, None),
        "history_size": integer(1, 2**20),
        "line_search_fn": one_of("strong_wolfe", None),
        "maximize": FLAG,
        "history_dtype": one_of(None, torch.float64, torch.float32, torch.bfloat16, torch.float16),
        "cuda_graph": one_of(True, False, "reuse"),
    }
    _shared_options = tuple(_options)

    result: Result | None = None
    """Of the last step, or None if there was none or it raised."""
    _captured: Captured | None = None
    _stream: torch.cuda.Stream | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = "strong_wolfe",
        *,
        maximize: bool = False,
        history_dtype: torch.dtype | None = None,
        cuda_graph: bool | Literal["reuse"] = False,
        callback: Callback | None = None,
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"LBFGS: callback must be callable, got {callback!r}")
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "maximize": maximize,
            "history_dtype": history_dtype,
            "cuda_graph": cuda_graph,
        }
        super().__init__(params, defaults)
        self.callback = callback

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"callback": self.callback, "result": self.result}

    def _params(self) -> list[Tensor]:
        params = all_params(self.param_groups)
        return [params[position] for position in first_positions(params)]

    def reset(self) -> None:
        """Drops the history and frees its memory, as after a change of the problem."""
        for entry in self.state.values():
            for name in entry.keys() - state.COUNTS:
                del entry[name]
        self._captured = None

    @_disable_dynamo
    @torch.enable_grad()
    def step(self, closure: Closure) -> Any:  # type: ignore[override]
        """Runs up to `max_iter` iterations, and returns the closure's first loss.

        The closure zeroes the gradients, runs forward and backward, and returns the loss. Whatever
        happens, the parameters end at the last accepted point.
        """
        if not callable(closure):
            raise TypeError(f"LBFGS: step needs a closure that evaluates the loss, got {closure!r}")
        self._opt_called = True
        self._check_groups(self.param_groups)
        group, params = self.param_groups[0], self._params()
        self._check_setting(params, group)
        settings = _settings(group)
        entry = self.state[params[0]]
        new_pairs = min(settings.max_iter, settings.max_eval or settings.max_iter)
        run = Run(state.prepare(entry, params, group, new_pairs), params, settings, self.callback)
        standing = weak_gradients(params)
        self.result = None
        try:
            with self._stream_for(group, params[0].device):
                loss = run.enter(closure)
                entered = weak_gradients(params)
                if run.running and group["cuda_graph"]:
                    graph.renew_accumulators(loss)
                    reuse = group["cuda_graph"] == "reuse"
                    self._captured = run.capture(closure, self._captured, reuse=reuse)
                    run.finish(closure, self._captured)
                else:
                    run.finish(closure)
        except BaseException:
            run.abort()
            raise
        finally:
            torch.clear_autocast_cache()
            if group["cuda_graph"]:  # A replay does not tell autograd what it has written.
                torch.autograd.graph.increment_version(params)
            if run.report is not None:
                entry["func_evals"] += int(run.report.evaluations)
                entry["n_iter"] += int(run.report.searches)
        result = run.result()
        # Only a closure that never replaces `.grad` can have left gradients that are not its own.
        reused = are_gradients(entered if result.evaluations > 1 else standing, params)
        if (
            reused
            and is_suspicious(result)
            and result.evaluations < (settings.max_eval or math.inf)
        ):
            entry["func_evals"] += 1
            require_fresh_gradients(closure, params)
        self.result = result
        return loss

    def _check_setting(self, params: list[Tensor], group: Group) -> None:
        if len(devices := {param.device for param in params}) > 1:
            raise ValueError(f"LBFGS: all parameters must be on one device, got {devices}")
        if group["cuda_graph"] and not params[0].is_cuda:
            raise ValueError(f"LBFGS: cuda_graph needs CUDA parameters, got {params[0].device}")
        if is_capturing():
            raise RuntimeError(
                "LBFGS: a step cannot be captured from outside. Pass cuda_graph=True."
            )

    def _stream_for(self, group: Group, device: torch.device) -> AbstractContextManager[None]:
        if not group["cuda_graph"]:
            return nullcontext()
        if self._stream is None or self._stream.device != device:
            self._stream, self._captured = torch.cuda.Stream(device), None
        return graph.on_side_stream(self._stream)

    def _adopt(self, saved: State, groups: list[Group]) -> Callable[[], None]:
        params = self._params()
        if saved.get(params[0]):
            saved[params[0]] = state.loaded(saved[params[0]], params, groups[0])
        return lambda: None


def _settings(group: Group) -> Settings:
    line_search = group["line_search_fn"] is not None
    # torch takes any number for a count, such as 1e3 or infinity.
    max_iter = int(min(group["max_iter"], 2**53))
    max_eval = group["max_eval"] and int(min(group["max_eval"], 2**53))
    if max_eval is None and not line_search:
        max_eval = max(max_iter * 5 // 4, 2)  # torch's limit, with room to look at the last point.
    tolerances = (group[name] for name in ("tolerance_grad", "tolerance_change"))
    tolerance_grad, tolerance_change = (
        None if t is None else max(float(t), 0.0) for t in tolerances
    )
    return Settings(
        float(group["lr"]),
        max_iter,
        max_eval,
        tolerance_grad,
        tolerance_change,
        line_search,
        group["maximize"],
    )
