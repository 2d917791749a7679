"""Supplies AdaHessian with curvature: when it is due, from which source, and with which probe."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parameter import is_lazy

from .._distributed.by_hand import HandAveraging
from .._distributed.ddp import ddps_of, lending_zeros
from .._distributed.ranks import Ranks
from .._distributed.shards import is_sharded, local
from .._distributed.wrappers import Wrappers
from .._optimizer import Closure, Group, PerParam, all_params, evaluate
from .._tensors import STATE_DTYPE, is_capturing
from .._trainers import CURVATURE_HINT
from .exact import exact_curvature, require_second_derivatives
from .finite_difference import FiniteDifference, Grads, automatic_delta
from .probe import Probe

# The estimator's keys in a checkpoint's first group.
PROGRESS = ("probes_drawn", "steps_in_cycle")
_SHORT_CYCLES = (3 - 5**0.5) / 2


class Curvature(NamedTuple):
    values: PerParam | None
    """One for each parameter, or None on a step that does not measure."""
    probed: bool = False
    """Whether a probe was spent on it."""
    unsubtracted: Probe | None = None
    """Given if `values` are still the perturbed gradients, for the kernel to subtract."""
    missed: Sequence[int] = ()
    """The positions of trainable parameters that the probe did not reach."""


class _Accumulated:
    """The curvature of the micro-batches so far. It lasts as long as their gradients do."""

    def __init__(self, params: list[Tensor], sums: Grads | None, wrappers: Wrappers) -> None:
        self.sums = sums
        self.unsynced = wrappers.ddp.skipped_sync
        """Whether some ran under DDP's `no_sync`, and have yet to be averaged over the ranks."""
        self._grads = [(p, p.grad, p.grad._version) for p in params if p.grad is not None]
        self.awaited = (
            [p for p, _, _ in self._grads] if self.unsynced and wrappers.ddp.find_unused else []
        )
        """The parameters that DDP will look for in its next all-reduce."""

    def has_gradients(self) -> bool:
        return any(param.grad is grad for param, grad, _ in self._grads)

    def was_zeroed(self) -> bool:
        """By the model's `zero_grad`, as after a step that a scaler skipped."""
        kept = [p.grad is grad and grad._version == version for p, grad, version in self._grads]
        if kept and all(kept):
            return False
        grads = [param.grad for param, _, _ in self._grads if param.grad is not None]
        return not (grads and Ranks.of(grads).any(any(local(grad).any() for grad in grads)))


def _probed(values: Grads, params: list[Tensor], unsubtracted: Probe | None = None) -> Curvature:
    """Gives zero curvature to a gradient that has none."""
    missed = [i for i, value in enumerate(values) if value is None and params[i].requires_grad]
    completed = [
        torch.zeros_like(param) if value is None and param.grad is not None else value
        for param, value in zip(params, values, strict=True)
    ]
    return Curvature(completed, True, unsubtracted, missed)


class Estimator:
    _may_be_exact = False
    _sees_wrappers = False

    def __init__(self, owner: str, buffers: Iterable[Tensor | nn.Module]) -> None:
        self._owner = owner
        self._finite_difference = FiniteDifference(owner, buffers)
        self._hand_averaging = HandAveraging()
        self.resume(0, 0)

    def resume(self, probes_drawn: int, steps_in_cycle: int) -> None:
        # Tensors, because a compiled step would drop an increment of a Python number.
        with torch.inference_mode(False):
            self._draw = torch.tensor(probes_drawn, device="cpu")
            self._steps_in_cycle = torch.tensor(steps_in_cycle, device="cpu")
        self._accumulated: _Accumulated | None = None

    def progress(self) -> dict[str, int]:
        return dict(zip(PROGRESS, (int(self._draw), int(self._steps_in_cycle)), strict=True))

    def is_due(self, groups: list[Group]) -> bool:
        period: int = groups[0]["update_each"]
        if period == 1:
            return True
        if is_capturing():
            raise RuntimeError(
                f"{self._owner}: a CUDA graph repeats one kind of step, so it needs update_each=1"
            )
        return int(self._steps_in_cycle) % period == 0

    def _probe(self, groups: list[Group]) -> Probe:
        params = all_params(groups)
        if any(map(is_lazy, params)):
            raise RuntimeError(f"{self._owner}: run a lazy module once before the first step")
        # Beside the parameters, where the replay of a CUDA graph can advance it.
        self._draw = self._draw.to(params[0].device)
        automatic = automatic_delta(params)
        deltas = [group["delta"] or automatic for group in groups for _ in group["params"]]
        return Probe(params, deltas, groups[0]["seed"], self._draw, groups[0]["n_samples"])

    def _continues_accumulation(self) -> bool:
        if self._accumulated is not None and self._accumulated.was_zeroed():
            self._accumulated = None
        if self._accumulated is not None and not self._accumulated.has_gradients():
            raise RuntimeError(
                f"{self._owner}: the gradients that accumulate(closure) left have been replaced, "
                "so their curvature may not belong to them. Edit gradients in place, or start "
                "anew with optimizer.zero_grad()."
            )
        return self._accumulated is not None

    def accumulate(self, closure: Closure, groups: list[Group]) -> Any:
        params = all_params(groups)
        self._continues_accumulation()
        earlier = self._accumulated
        sums = earlier.sums if earlier else None
        due = self.is_due(groups)
        held = self._finite_difference.take_gradients(params)
        try:
            with lending_zeros(closure, earlier.awaited if earlier else ()):
                if due:
                    measurement = self._finite_difference.measure(closure, self._probe(groups))
                    loss, sums = measurement.loss, measurement.add_to(sums or [None] * len(params))
                    wrappers = measurement.wrappers
                else:
                    loss, wrappers = self._finite_difference.run_once(closure, params)
            if not (self._sees_wrappers or wrappers.fsdp.found):
                wrappers.ddp.require_none_hidden()
                self._sees_wrappers = True
        except BaseException:
            self._finite_difference.take_gradients(params)
            raise
        finally:
            _add_to_gradients(params, held)
            self._accumulated = earlier  # A closure's zero_grad is for its own micro-batch.
        # DDP has averaged at most this micro-batch, as the others were held apart.
        if earlier and earlier.unsynced:
            _average(wrappers, params, sums)
        self._accumulated = _Accumulated(params, sums, wrappers)
        return loss

    def measure(self, closure: Closure, groups: list[Group], scaled: bool) -> tuple[Any, Curvature]:
        """After `accumulate`, the closure is the last micro-batch."""
        if self._continues_accumulation():
            return self.accumulate(closure, groups), self.collect(groups, scaled)
        if not self.is_due(groups):
            return evaluate(closure), Curvature(None)
        probe = self._probe(groups)
        measurement = self._finite_difference.measure(closure, probe, keep_standing=True)
        if probe.n_samples == 1 and not scaled:
            values, unsubtracted = measurement.perturbed, probe
        else:
            values, unsubtracted = measurement.add_to([None] * len(probe.params)), None
        return measurement.loss, _probed(values, probe.params, unsubtracted)

    def collect(self, groups: list[Group], scaled: bool) -> Curvature:
        """The curvature that `accumulate` or `backward(create_graph=True)` has prepared."""
        if self._accumulated is None or not self._accumulated.has_gradients():
            return self._from_graph(groups, scaled)
        if self._accumulated.sums is None:
            return Curvature(None)
        return _probed(self._accumulated.sums, all_params(groups))

    @_disable_dynamo
    def _from_graph(self, groups: list[Group], scaled: bool) -> Curvature:
        params = all_params(groups)
        with_grad = [(param, param.grad) for param in params if param.grad is not None]
        if not with_grad:
            return Curvature(None)
        if not self.is_due(groups):
            for param, grad in with_grad:
                if grad.requires_grad:
                    param.grad = grad.detach()
            return Curvature(None)
        if not self._may_be_exact and (any(map(is_sharded, params)) or ddps_of(params)):
            raise RuntimeError(
                f"{self._owner}: step() needs finite differences under DDP and FSDP2, which cannot "
                "give exact curvature from backward(create_graph=True). Call step(closure) or "
                "accumulate(closure).\n" + CURVATURE_HINT
            )
        self._may_be_exact = True
        if not any(grad.requires_grad for _, grad in with_grad):
            raise RuntimeError(
                f"{self._owner}: step() has no source of curvature. Call it in one of three ways:\n"
                "  optimizer.step(closure), or optimizer.accumulate(closure); optimizer.step()\n"
                "  loss.backward(create_graph=True); optimizer.step()\n"
                "  loss.backward(); optimizer.step(hessian=[one tensor for each parameter])\n"
                "After accumulate, gradients that have been replaced have lost their curvature.\n"
                "Reentrant checkpoints and once_differentiable functions keep no graph.\n"
                + CURVATURE_HINT
            )
        if self._hand_averaging.is_noticed(params):
            raise RuntimeError(
                f"{self._owner}: the gradients were averaged over the ranks after "
                "backward(create_graph=True), but exact curvature would stay each rank's own. Call "
                "step(closure), and average with DDP or in a post-accumulate-grad hook."
            )
        require_second_derivatives(self._owner, params)
        values = exact_curvature(self._probe(groups), scaled=scaled)
        return _probed(values, params)

    def discard(self) -> None:
        self._accumulated = None

    def advance(self, groups: list[Group], curvature: Curvature, trained: set[int]) -> None:
        """Counts a step. `trained` has the positions of the parameters that have ever taken one."""
        self._accumulated = None
        if curvature.probed:
            self._draw.add_(1)
        if (period := groups[0]["update_each"]) == 1:
            return
        self._steps_in_cycle.add_(1)
        if [position for position in curvature.missed if position in trained]:
            # Heads that take turns could miss every measurement. So some cycles are a step
            # shorter, in a pattern that never repeats.
            cycle = (self._steps_in_cycle // period).double()
            self._steps_in_cycle.add_((cycle * _SHORT_CYCLES).frac() < _SHORT_CYCLES)


def _average(wrappers: Wrappers, params: list[Tensor], sums: Grads | None) -> None:
    grads = [param.grad for param in params]
    wrappers.ddp.average(grads, [param.dtype for param in params])
    for param, grad in zip(params, grads, strict=True):
        if grad is not None:
            param.grad = grad
    if sums is not None:
        wrappers.ddp.average(sums, [STATE_DTYPE[param.dtype] for param in params])


@torch.no_grad()
def _add_to_gradients(params: list[Tensor], held: Grads) -> None:
    # One call cannot take both DTensors and plain tensors.
    lists: dict[bool, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for param, total in zip(params, held, strict=True):
        if total is not None:
            if param.grad is not None:
                totals, terms = lists[is_sharded(total)]
                totals.append(total)
                terms.append(param.grad)
            param.grad = total
    for totals, terms in lists.values():
        torch._foreach_add_(totals, terms)
