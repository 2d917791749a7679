"""The L-BFGS optimizer class."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from .._distributed import checkpoint
from .._distributed.shards import is_sharded
from .._lbfgs_solver import Solver
from .._optimizer import Closure, FusedOptimizer, Group, State, all_params
from .._options import Option, one_of
from .._tensors import first_positions, is_capturing
from .._trainers import CLOSURE_HINT, check_for_search
from . import graph, limits, options, portable, state
from .result import Result
from .run import Callback, Captured, Run
from .stale_gradients import are_gradients, is_suspicious, require_fresh_gradients, weak_gradients
from .team import Team, team_of


class LBFGS(FusedOptimizer):
    """Limited-memory BFGS (Liu and Nocedal, 1989), in place of `torch.optim.LBFGS`.

    All groups are solved as one problem, so they may differ only in `bounds` and `l1`.

    Args:
        lr: The first step of each line search, or without one, the step.
        max_iter: Iterations for each call of `step`.
        max_eval: Evaluations for each call of `step`. None leaves a line search unlimited.
        tolerance_grad: Stop when no entry of the gradient is larger.
        tolerance_change: Stop when a step or a change of the loss is smaller. Left at None, the
            tolerances do not depend on the loss's scale, and follow the dtype.
        line_search_fn: "strong_wolfe", or None for torch's fixed steps.
        bounds: (lower, upper), each None, a number or a tensor that broadcasts to each parameter of
            the group. The closure is never called outside them.
        l1: Adds l1·Σ|θ| to the loss, and gives exact zeros. A number, or a tensor like a bound.
        history_dtype: A narrower dtype for the history saves memory and time, and costs iterations.
        cuda_graph: Capture the closure anew in each step, and replay it. "reuse" keeps the graph
            for as long as the closure is the same object.
        callback: Gets a `Result` at each accepted iterate, and returns True to stop.
        process_group: Under DDP, the model's group, over which the loss is averaged. None if each
            rank has a problem of its own. "auto" serves one process and FSDP2, and else raises.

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

    _shared: ClassVar[dict[str, Option]] = options.SEARCH | {
        "history_dtype": one_of(None, torch.float64, torch.float32, torch.bfloat16, torch.float16),
        "cuda_graph": one_of(True, False, "reuse"),
    }
    _shared_options = tuple(_shared)
    _options = _shared | dict.fromkeys(
        ("bounds", "l1"), Option("checked by `limits`", lambda _: True)
    )

    result: Result | None = None
    """Of the last step, or None if there was none or it raised."""
    process_group: Any = "auto"
    _stepping = False
    _captured: Captured | None = None
    _recorder: graph.Recorder | None = None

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
        bounds: Any = None,
        l1: float | Tensor = 0.0,
        history_dtype: torch.dtype | None = None,
        cuda_graph: bool | Literal["reuse"] = False,
        callback: Callback | None = None,
        process_group: Any = "auto",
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
            "bounds": bounds,
            "l1": l1,
            "history_dtype": history_dtype,
            "cuda_graph": cuda_graph,
        }
        super().__init__(params, defaults)
        self.callback = callback
        self.process_group = process_group
        team_of(self._params(), process_group)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("callback", "result", "process_group")}
        return super().__getstate__() | own

    def _admit_groups(self, first: int) -> None:
        super()._admit_groups(first)
        limits.of_groups(self.param_groups[first:], first)

    def state_dict(self) -> dict[str, Any]:
        params = self._params()
        if state.is_outgrown(self.state.get(params[0], {}), params):
            self.reset()  # As the next step would. No optimizer could load this history.
        saved = super().state_dict()
        if is_sharded(params[0]) or checkpoint.is_calling():
            entries = portable.entries(self.state[params[0]], params, self.param_groups[0])
            keys = dict(
                zip(all_params(self.param_groups), all_params(saved["param_groups"]), strict=True)
            )
            saved["state"] = {keys[param]: entry for param, entry in entries.items()}
            portable.announce(self.state, params)
        for group in saved["param_groups"]:
            group.update(limits.storable(group))
        return saved

    def _params(self) -> list[Tensor]:
        params = all_params(self.param_groups)
        return [params[position] for position in first_positions(params)]

    def reset(self) -> None:
        """Drops the history and frees its memory, as after a change of the problem."""
        if self._stepping:
            raise RuntimeError(
                "LBFGS: reset() cannot be called during a step. Let the callback return True first."
            )
        for entry in filter(None, map(self.state.get, self._params())):
            for name in entry.keys() - state.COUNTS:
                del entry[name]
        self._captured = self._recorder = None

    @_disable_dynamo
    @torch.enable_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Runs up to `max_iter` iterations, and returns the closure's first loss.

        The closure zeroes the gradients, runs forward and backward, and returns the loss. Whatever
        happens, the parameters end at the last accepted point.
        """
        if closure is None and checkpoint.has_no_rate(self.param_groups):
            portable.announce(self.state, self._params())  # Distributed checkpoint asks for state.
            return None
        if not callable(closure):
            raise TypeError(
                f"LBFGS: step needs a closure that evaluates the loss, got {closure!r}. "
                + CLOSURE_HINT
            )
        check_for_search("LBFGS", closure)
        self._opt_called = True
        self._check_groups(self.param_groups)
        group, params = self.param_groups[0], self._params()
        team = team_of(params, self.process_group)
        self._check_setting(params, group, team)
        settings, fitted = options.settings_of(group), limits.of_groups(self.param_groups)
        entry = self.state[params[0]]
        new_pairs = min(settings.max_iter, settings.max_eval or settings.max_iter)
        solver = state.prepare(entry, params, group, new_pairs, team)
        if fitted:
            self._impose(fitted, solver, params)
        run = Run("LBFGS", solver, params, settings, self.callback)
        standing = weak_gradients(params)
        self.result = None
        try:
            self._stepping = True
            with self._recording(group, params[0].device) as recorder:
                loss = run.enter(closure, audited=entry["func_evals"] == 0)
                entered = weak_gradients(params)
                if run.running and recorder is not None:
                    graph.renew_accumulators(loss)
                    earlier = self._captured if group["cuda_graph"] == "reuse" else None
                    self._captured = run.capture(closure, recorder, earlier)
                    run.finish(closure, self._captured)
                else:
                    run.finish(closure)
        except BaseException:
            run.abort()
            raise
        finally:
            self._stepping = False
            torch.clear_autocast_cache()
            # Autograd hears nothing of what a replay has written, or of a write to a shard.
            if group["cuda_graph"] or team is not None:
                torch.autograd.graph.increment_version(params)
            if run.report is not None:
                entry["func_evals"] += int(run.report.evaluations) + run.extra_calls
                entry["n_iter"] += int(run.report.searches)
        result = run.result()
        # Only a closure that never replaces `.grad` can have left gradients that are not its own.
        reused = are_gradients(entered if result.evaluations > 1 else standing, params)
        if (
            reused
            and is_suspicious(result)
            and result.evaluations + run.extra_calls < (settings.max_eval or math.inf)
        ):
            entry["func_evals"] += 1
            require_fresh_gradients(closure, params)
        self.result = result
        return loss

    def _check_setting(self, params: list[Tensor], group: Group, team: Team | None) -> None:
        if group["cuda_graph"] and team is not None:
            raise ValueError("LBFGS: cuda_graph cannot be used under DDP or FSDP2")
        if len(devices := {param.device for param in params}) > 1:
            raise ValueError(f"LBFGS: all parameters must be on one device, got {devices}")
        if group["cuda_graph"] and not params[0].is_cuda:
            raise ValueError(f"LBFGS: cuda_graph needs CUDA parameters, got {params[0].device}")
        if is_capturing():
            raise RuntimeError(
                "LBFGS: a step cannot be captured from outside. Pass cuda_graph=True."
            )

    def _impose(
        self, fitted: dict[Tensor, limits.Limits], solver: Solver, params: list[Tensor]
    ) -> None:
        # A graph that is reused reads them from where they lay when it was captured.
        reusable = None if self._captured is None else self._captured.limits
        solver.limits = limits.flatten(fitted, params, solver.direction, reusable)
        for param, own in fitted.items():
            own.project(param)

    def _recording(
        self, group: Group, device: torch.device
    ) -> AbstractContextManager[graph.Recorder | None]:
        if not group["cuda_graph"]:
            return nullcontext()
        if self._recorder is None or self._recorder.device != device:
            self._recorder, self._captured = graph.Recorder(device), None
        return self._recorder.on_own_stream()

    def _adopt(self, saved: State, groups: list[Group]) -> Callable[[], None]:
        params = self._params()
        limits.of_groups(groups)
        entry = saved.get(params[0])
        if portable.is_portable(saved):
            entry = portable.loaded(saved, params, groups[0])
        elif entry and is_sharded(params[0]):
            raise ValueError(
                "LBFGS: the parameters are sharded, but the checkpoint is one process's. Save it "
                "with torch.distributed.checkpoint.state_dict.get_optimizer_state_dict."
            )
        elif entry:
            entry = state.loaded(entry, params, groups[0])
        for param in params:  # Other keys are the user's.
            saved.pop(param, None)
        if entry:
            saved[params[0]] = entry
        return lambda: None
