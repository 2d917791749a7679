"""One call of `LBFGS.step` or `minimize`: the loop that feeds evaluations to the state machine."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._clipping import EditWatch, can_try, clips
from .._distributed.ranks import Ranks
from .._distributed.shards import Parts, local, whole
from .._distributed.wrappers import Wrappers
from .._lbfgs_solver import Loss, Phase, Report, Settings, Solver
from .._optimizer import Closure
from .._random_state import RandomState
from . import graph
from .evaluation import gradients_of, loss_of
from .result import CONVERGED, STATUSES, Result
from .team import Team

Callback = Callable[[Result], Any]
_AUDIT_CALLS = 3


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    closure: Closure
    key: tuple[Any, ...]
    """Everything else that the graph has baked in and that we can see."""
    memory: list[Any]
    """Keeps alive what the graph uses outside its own pool."""
    grads: list[Tensor | None]
    limits: Tensor | None


class Run:
    def __init__(
        self,
        owner: str,
        solver: Solver,
        params: list[Tensor],
        settings: Settings,
        callback: Callback | None,
    ) -> None:
        self._team = cast(Team | None, solver.team)
        self._shards = list(map(local, params)) if self._team else params
        self._parts = Parts()
        self._solver, self._params, self._settings = solver, params, settings
        self._owner, self._callback = owner, callback
        self._device = params[0].device
        self.extra_calls = 0
        """Of the closure, which the machine has not seen."""
        # A line search needs one function, so dropout must draw the same masks throughout a step.
        self._random_state = RandomState(params) if settings.line_search else None
        self._after_callback: RandomState | None = None
        self._status: str | None = None
        self.report: Report | None = None
        self.watch: Callable[[Report], None] = lambda _: None
        """Sees each report, and unlike a callback does not make a graph wait."""

    @property
    def running(self) -> bool:
        return self.report is not None and self.report.status == 0 and self._status is None

    def result(self) -> Result:
        assert self.report is not None
        report = self.report
        status = self._status or STATUSES[int(report.status)]
        loss = -report.loss if self._settings.maximize else report.loss
        counts = int(report.iterations), int(report.evaluations)
        return Result(self._params, loss, report.grad_norm, *counts, status in CONVERGED, status)

    def _loss_of(self, returned: Any) -> Loss:
        return loss_of(returned, self._device)

    def _require_finite_start(self, report: Report, loss: Any) -> None:
        if STATUSES[int(report.status)] == "non_finite_start":
            raise RuntimeError(
                f"{self._owner}: the loss, its gradient or a parameter is NaN or infinite at the "
                f"starting point (the loss {'on this rank ' if self._team else ''}is "
                f"{float(local(torch.as_tensor(loss)).detach())})"
            )

    def _iterations(self, report: Report) -> float:
        return report.iterations

    def _note(self, report: Report) -> Report:
        self.report = report
        self.watch(report)
        return report

    def _call(self, closure: Closure) -> Any:
        # Inside an enclosing autocast region the 16-bit copies of the weights are cached.
        torch.clear_autocast_cache()
        if self._team is None:
            return closure()
        with Wrappers(self._owner, self._params).noticing(closure):
            return closure()

    def _call_unclipped(self, closure: Closure, start: RandomState) -> Any:
        def again() -> Any:
            start.restore()
            return self._call(closure)

        ranks = self._team.ranks if self._team else Ranks()
        watch = EditWatch(partial(self._call, closure), self._params, ranks)
        budget = self._settings.max_eval
        if not watch.edited or (budget is not None and budget < 4 * _AUDIT_CALLS):
            return watch.loss
        self.extra_calls = _AUDIT_CALLS
        self._settings = self._settings._replace(max_eval=budget and budget - _AUDIT_CALLS)
        if clips(again, self._params, ranks):
            raise RuntimeError(
                f"{self._owner}: the closure clips the gradient, after backward() or "
                "in a hook, and that would mislead the line search. Remove the clipping: the "
                "search itself shortens a step that is too long."
            )
        return again()

    def _advance(self, returned: Any, phase: Phase, *, move: bool, wait: bool = True) -> None:
        if self._team is not None and self._team.sharded:
            loss = self._loss_of(whole(returned))
            grads = self._parts(gradients_of(self._params), self._params)
        else:
            loss, grads = self._loss_of(returned), gradients_of(self._params)
        self._solver.advance(self._shards, grads, loss, phase, self._settings, move=move, wait=wait)

    def enter(self, closure: Closure, *, audited: bool = False) -> Any:
        """The first evaluation. Until it has succeeded, the parameters are not touched."""
        if self._team is not None:
            self._team.enter(self._params, self._callback is not None)
        # Fixed steps, which have no random state, clip as torch's do.
        if audited and self._random_state is not None and can_try(self._params):
            loss = self._call_unclipped(closure, self._random_state)
        else:
            loss = self._call(closure)
        self._advance(loss, Phase.ENTRY, move=False)
        if self._team is not None and self._team.has_callback:
            # A rank without a callback must still hear the others' verdict.
            self._callback = self._callback or (lambda _: False)
        report = self._solver.report()
        self._require_finite_start(report, loss)
        self._note(report)
        self._solver.move(self._shards)
        if self._random_state is not None and self.running:
            self._random_state.forget_unused()
        return loss

    def finish(self, closure: Closure, captured: Captured | None = None) -> None:
        moves = self._callback is None  # A callback must see the accepted point first.

        def evaluate() -> None:
            if self._random_state is not None:
                self._random_state.restore()
            if captured is None:
                self._advance(self._call(closure), Phase.TRIAL, move=moves)
            else:
                captured.graph.replay()

        assert self.report is not None
        if captured is not None and moves:
            for report in graph.replay_until_done(
                evaluate, self._solver, self.report, self._settings
            ):
                self._note(report)
        iterations = 0.0
        while self.running:
            evaluate()
            report = self._note(self._solver.report())
            if self._callback is not None:
                before, iterations = iterations, self._iterations(report)
                if iterations <= before or self._moves_after(self._callback):
                    self._solver.move(self._shards)
        self._resume_random_stream()

    def _moves_after(self, callback: Callback) -> bool:
        """Where the step ends, what the callback has written to the parameters stays."""
        versions = self._versions()
        stops = self._wants_to_stop(callback)
        edited = versions != self._versions() and not self._solver.stands_at_accepted(self._shards)
        if self._team is not None:
            stops, edited = map(bool, self._team.ranks.totals([stops, edited]))
        if stops and self.running:
            self._status = "stopped_by_callback"
            self._solver.set_fields(step=0)
            return False
        if edited and self.running:
            raise RuntimeError(
                f"{self._owner}: the callback has changed the parameters in the middle of a step. "
                "Return True to end the step with them, or keep them in a range with `bounds`."
            )
        return not (stops or edited)

    def _versions(self) -> list[int]:
        return [param._version for param in self._params if param.requires_grad]

    def _wants_to_stop(self, callback: Callback) -> bool:
        self._resume_random_stream()
        try:
            return bool(callback(self.result()))
        except StopIteration:
            return True
        finally:
            self._after_callback = self._random_state and self._random_state.now()

    def _resume_random_stream(self) -> None:
        """The closure repeats its draws, but the callback and what follows the step must not."""
        if self._after_callback is not None:
            self._after_callback.restore()

    def capture(
        self, closure: Closure, recorder: graph.Recorder, earlier: Captured | None = None
    ) -> Captured:
        """Returns `earlier` instead, if nothing that we can see has changed."""
        tensors, limits = self._solver.tensors, self._solver.limits
        memory = [*self._params, *tensors["history"], *([] if limits is None else [limits])]
        memory += [tensors[name] for name in ("vectors", "machine", "gram", "scales")]
        layouts = [(tensor.data_ptr(), tensor.stride(), tensor.dtype) for tensor in memory]
        key = self._settings, self._callback is None, layouts
        if earlier is not None and (earlier.closure, earlier.key) == (closure, key):
            for param, grad in zip(self._params, earlier.grads, strict=True):
                param.grad = grad
            return earlier

        def work() -> None:
            loss = self._call(closure)
            self._advance(loss, Phase.TRIAL, move=self._callback is None, wait=False)
            if not (isinstance(loss, Tensor) and loss.is_cuda):
                raise RuntimeError("it must return the loss as a CUDA tensor")

        memory += [param.grad for param in self._params]
        recorded = recorder.capture(self._owner, work)
        grads = [param.grad for param in self._params]
        return Captured(recorded, closure, key, memory, grads, limits)

    def abort(self) -> None:
        """After an exception: the parameters go back to the last accepted point."""
        if self.report is not None:
            self._solver.retreat(self._shards)
            self.report = self._solver.report()
        elif self._solver.stands_at_unseen_point(self._shards):
            self._solver.retreat(self._shards)
