"""Curvature from ordinary backward passes: Hz ≈ (∇L(θ + δz) − ∇L(θ)) / δ."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._clipping import can_try, clips
from .._distributed.ranks import Ranks, world_size
from .._distributed.shards import grads_of, local
from .._distributed.wrappers import Wrappers
from .._optimizer import Closure, evaluate
from .._tensors import check_gradient, is_capturing
from . import audit
from .probe import FULL_PRECISION, Probe
from .replay import Replay, replaying

Grads = list[Tensor | None]


class Measurement(NamedTuple):
    probe: Probe
    loss: Any
    grads: Grads
    perturbed: Grads
    """The last sample's gradients, which the update kernel can subtract by itself."""
    earlier: Grads
    """The other samples' share of the signed estimate."""
    wrappers: Wrappers

    def add_to(self, sums: Grads) -> Grads:
        """Adds the signed estimate to `sums`, and returns it."""
        for position, share in enumerate(self.earlier):
            if share is not None:
                total = sums[position]
                sums[position] = share if total is None else total.add_(share)
        self.probe.add(sums, self.probe.n_samples - 1, measured=self.perturbed, grads=self.grads)
        return sums


def automatic_delta(params: list[Tensor]) -> float:
    """A δ that gives the whole perturbation δz about the same length in models of any size.

    A short step counts every ReLU kink and rounding error that it meets as curvature, and a long
    one leaves the region that the Hessian describes. docs/benchmarks.md has the measurements.
    """
    least, most, length = 1e-3, 1e-2, 3.0
    trained = [param for param in params if param.requires_grad]
    if all(param.dtype in (torch.float64, torch.complex128) for param in trained):
        return least  # Such models are as a rule smooth, and their users want digits.
    count = sum(param.numel() for param in trained)
    return min(max(length / math.sqrt(max(count, 1)), least), most)


def _first_gradient(probe: Probe) -> tuple[int, int] | None:
    grads = (param.grad for param in probe.params if param.grad is not None)
    return next(((id(grad), grad._version) for grad in grads), None)


def _identity(closure: Closure) -> int:
    """What stays the same when a training loop defines its closure anew for each batch."""
    if isinstance(closure, partial):
        return _identity(closure.func)
    return hash(getattr(closure, "__code__", type(closure)))


class _Passes(NamedTuple):
    """What all passes of one measurement share."""

    closure: Closure
    probe: Probe
    wrappers: Wrappers
    audited: bool


class FiniteDifference:
    """Measures closures, and remembers what their audits have shown.

    The pass at θ comes last, so whatever the closure leaves behind, `.grad` included, is from θ.
    Ranks that run the closure together agree on what an audit shows, so as to stay in step.
    """

    def __init__(self, owner: str, buffers: Iterable[Tensor | nn.Module]) -> None:
        self._owner = owner
        self._buffers = [buffers] if isinstance(buffers, (Tensor, nn.Module)) else list(buffers)
        for item in self._buffers:
            if not isinstance(item, (Tensor, nn.Module)):
                raise TypeError(f"{owner}: buffers must hold tensors or modules, got {item!r}")
        self._measurements: Counter[int] = Counter()
        self._repeatable: set[int] = set()
        self._precisions: list[int] = []
        self._reuses_gradient_memory = False
        self._left: tuple[int, int] | None = None

    def take_gradients(self, params: list[Tensor]) -> Grads:
        """Moves the gradients out of `.grad`, where the next pass would overwrite them."""
        grads: Grads = []
        for param, grad in zip(params, grads_of(params), strict=True):
            param.grad = None
            if grad is not None and grad.requires_grad:
                grad = grad.detach()
            grads.append(
                grad.clone() if grad is not None and self._reuses_gradient_memory else grad
            )
        return grads

    def run_once(self, closure: Closure, params: list[Tensor]) -> tuple[Any, Wrappers]:
        """For a micro-batch that needs no curvature."""
        with (wrappers := Wrappers(self._owner, params)).noticing(closure, self._buffers):
            loss = evaluate(closure)
        self._reuses_gradient_memory |= wrappers.ddp.have_bucket_views
        return loss, wrappers

    def measure(
        self, closure: Closure, probe: Probe, *, keep_standing: bool = False
    ) -> Measurement:
        """Leaves the gradient at θ in `.grad`. If it raises, the gradients are None.

        With `keep_standing`, gradients that stand in `.grad` are the closure's to zero. If it would
        add to them instead, that is an error, since they have no curvature.
        """
        key = _identity(closure)
        count = self._measurements[key] + 1
        audited = count.bit_count() == 1 and not is_capturing()
        self._precisions += [FULL_PRECISION] * (len(probe.params) - len(self._precisions))
        probe.precisions = self._precisions
        standing = audited and keep_standing and self._has_new_gradients(probe)
        wrappers = Wrappers(self._owner, probe.params)
        passes = _Passes(closure, probe, wrappers, audited)
        try:
            with (
                wrappers.noticing(closure, self._buffers),
                replaying(closure, probe.params, self._buffers) as replay,
            ):
                while (result := self._attempt(passes, replay, standing)) is None:
                    replay.rewind()
        except BaseException:
            self.take_gradients(probe.params)
            raise
        self._measurements[key] = count
        self._left = _first_gradient(probe)
        return result

    def _has_new_gradients(self, probe: Probe) -> bool:
        grads = (param.grad for param in probe.params if param.grad is not None)
        return _first_gradient(probe) != self._left and any(local(grad).any() for grad in grads)

    def _attempt(self, passes: _Passes, replay: Replay, standing: bool) -> Measurement | None:
        """None if it has learnt something about the closure that calls for a new start."""
        closure, probe, wrappers, audited = passes
        params = probe.params
        earlier: Grads = [None] * len(params)
        for sample in range(probe.n_samples):
            with probe.perturbed(sample):
                perturbed_loss, watched = self._run(passes, standing)
            if watched and wrappers.fsdp.has_unmapped:  # Their gradients went unwatched.
                return None
            if watched and wrappers.ranks.any(not watched.zeroes):
                raise RuntimeError(
                    f"{self._owner}: the closure adds to gradients of earlier backward() calls, "
                    "which have no curvature. Pass every micro-batch to accumulate(closure), or "
                    "zero the gradients."
                )
            if watched and sample == 0 and self._learn_precisions(watched, wrappers.ranks):
                return None
            del watched
            perturbed = self.take_gradients(params)
            replay.rewind()
            if sample + 1 < probe.n_samples:
                # Each side of the difference is added when it is at hand, which saves a buffer.
                probe.add(earlier, sample, measured=perturbed)
                perturbed.clear()

        if audited:
            self._require_unclipped(passes, replay)
        loss, _ = self._run(passes)
        grads: Grads = [None] * len(params)
        left = grads_of(params)
        for position in probe.positions:
            grad, other = left[position], perturbed[position]
            grads[position] = grad
            if grad is None:
                perturbed[position] = earlier[position] = None
            elif other is None:  # The perturbation routed around this parameter.
                perturbed[position] = torch.zeros_like(grad)
            elif local(other).data_ptr() == local(grad).data_ptr() != 0:
                # Graphed models write every gradient to the same memory.
                self._reuses_gradient_memory = True
                return None
        for sample in range(probe.n_samples - 1):
            probe.add(earlier, sample, grads=grads)

        measurement = Measurement(probe, loss, grads, perturbed, earlier, wrappers)
        if not audited:
            return measurement
        if not probe.is_shared_by(wrappers.ranks):
            raise RuntimeError(
                f"{self._owner}: the ranks have drawn different probes, so their gradients cannot "
                "be averaged. Give all the same seed, and the same checkpoint."
            )
        nan_there, nan_here = wrappers.ranks.totals([*map(audit.is_nan, (perturbed_loss, loss))])
        if nan_there and not nan_here:
            raise RuntimeError(
                f"{self._owner}: the loss is NaN at the perturbed parameters, so the step of "
                f"{max(probe.deltas):.2g} has left its domain. Pass a smaller delta."
            )
        if _identity(closure) in self._repeatable:
            return measurement
        return self._require_repeatable(closure, replay, measurement, perturbed_loss)

    def _run(self, passes: _Passes, standing: bool = False) -> tuple[Any, audit.WatchedPass | None]:
        closure, probe, wrappers, audited = passes
        for param in probe.params:
            param.grad = None
        watched = None
        if audited:
            watched = audit.WatchedPass(
                probe, closure, wrappers.fsdp.stand_in, test_zeroing=standing
            )
        loss = watched.loss if watched else evaluate(closure)
        wrappers.fsdp.end_pass()
        # DDP moves its buckets after the first pass, so equal addresses would show this too late.
        self._reuses_gradient_memory |= wrappers.ddp.have_bucket_views
        if all(param.grad is None for param in probe.params):
            raise RuntimeError(
                f"{self._owner}: the closure left no gradient. It must call backward() on a loss "
                "that depends on the parameters, and under FSDP2 with gradient sync on."
            )
        if watched is not None:
            wrappers.ddp.require_same_parameters()
            self._check_gradients(watched, probe, wrappers.ranks)
        return loss, watched

    def _check_gradients(self, watched: audit.WatchedPass, probe: Probe, ranks: Ranks) -> None:
        with_grad = [(i, param) for i, param in enumerate(probe.params) if param.grad is not None]
        for position, param in with_grad:
            check_gradient(self._owner, param, position)
            if not param.requires_grad:
                raise RuntimeError(
                    f"{self._owner}: the closure gave parameter {position} a gradient, but only "
                    "parameters with requires_grad=True are perturbed. Set it."
                )
        own, count = watched.changed_gradient(), len(probe.params)
        if (changed := ranks.least([count if own is None else own])[0]) < count:
            raise RuntimeError(
                f"{self._owner}: the closure changed the gradient of parameter {changed} after "
                "backward() or in a hook, as clipping does, and that would falsify the curvature. "
                "Call accumulate(closure), then clip, then step()."
            )

    def _require_unclipped(self, passes: _Passes, replay: Replay) -> None:
        """A post-accumulate hook may average the gradient, so an edit there is not yet a fault."""

        def again() -> None:
            self._run(passes._replace(audited=False))
            replay.rewind()

        params, ranks = passes.probe.params, passes.wrappers.ranks
        if not (can_try(params) and ranks.any(any(p._post_accumulate_grad_hooks for p in params))):
            return
        again()
        if clips(again, params, ranks):
            raise RuntimeError(
                f"{self._owner}: a hook clips the gradient, and that would falsify the curvature. "
                "Call accumulate(closure), then clip, then step()."
            )

    def _learn_precisions(self, watched: audit.WatchedPass, ranks: Ranks) -> bool:
        before = list(self._precisions)
        for position, bits in enumerate(ranks.least(watched.precisions())):
            self._precisions[position] = min(bits, before[position])
        return self._precisions != before

    def _require_repeatable(
        self, closure: Closure, replay: Replay, measurement: Measurement, perturbed_loss: Any
    ) -> Measurement:
        """Runs the closure at θ once more, unless its two losses show that there is no need."""
        probe, loss, grads, perturbed, _, wrappers = measurement
        # A rank's loss does not go with gradients that ranks have averaged, and the closure may do
        # that by itself, so with several ranks the number of passes must not depend on the data.
        if world_size() < 2 and audit.losses_agree(probe, (loss, perturbed_loss), perturbed, grads):
            return measurement
        first = self.take_gradients(probe.params)
        replay.rewind()
        loss = evaluate(closure)
        second = [param.grad for param in probe.params]
        if not audit.gradients_repeat(first, second, perturbed, wrappers.ranks):
            raise RuntimeError(
                f"{self._owner}: two calls of the closure at the same parameters gave different "
                "gradients, so it draws a new batch or uses a random generator of its own. Draw "
                "the batch outside the closure."
            )
        self._repeatable.add(_identity(closure))
        # The first result stands, so that an audit leaves no trace in the training run.
        for position in probe.positions:
            probe.params[position].grad = first[position]
        return measurement._replace(loss=loss, grads=first)
