"""AdaHessian, with curvature from finite differences, from autograd or from the caller."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import ParamsT

from . import _loss_scale, _trainers, functional
from ._batch import Batch
from ._elementwise import ElementwiseOptimizer
from ._interrupts import uninterrupted
from ._optimizer import Closure, Group, PerParam, State, all_params, evaluate
from ._options import (
    DECAY,
    FLAG,
    LIMIT,
    NON_NEGATIVE,
    POSITIVE,
    RATE,
    SEED,
    Option,
    check_options,
    either,
    integer,
    pair,
)
from ._pack import COMPENSATION, StateNames
from .curvature import blocks
from .curvature.estimator import PROGRESS, Curvature, Estimator


class AdaHessian(ElementwiseOptimizer):
    """Adam with the Hessian's diagonal in place of the squared gradient (Yao et al., 2021).

        D = |z·Hz| for a random ±1 vector z, averaged over blocks
        m ← β₁·m + (1 − β₁)·g          v ← β₂·v + (1 − β₂)·D²
        u = m̂ / (v̂^(hessian_power / 2) + ε), clamped to ±max_update·max(1, |θ|)
        θ ← (1 − lr·weight_decay)·θ − lr·u

    Args:
        delta: The step of the finite difference Hz ≈ (∇L(θ + δz) − ∇L(θ)) / δ. None chooses
            it from the size of the model.
        n_samples: Probes for each measurement. Each costs one more call of the closure.
        update_each: Measure the curvature on the first step and then on every so many.
        average: "kernel" averages D over all dimensions after the second, an integer over that
            many consecutive elements, and None not at all.
        max_update: The clamp, or None. Without it a flat direction takes a step of g / ε.
        seed: Of the probes, which leave torch's random stream alone.
        buffers: Tensors, or modules with buffers, that the closure changes inside a compiled
            function or outside any module. They then advance once for each step.
        grad_scaler: The GradScaler that scales the loss. `step(closure)` needs it.

    >>> weight = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = AdaHessian([weight], lr=0.5)
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = weight.square().sum()
    ...     loss.backward()
    ...     return loss
    >>> loss = optimizer.step(closure)
    >>> round(weight[0].item(), 3)
    0.5
    """

    is_second_order = True  # timm's training loop then calls backward(create_graph=True).

    _calling_scaler: GradScaler | None = None
    _options: ClassVar[dict[str, Option]] = {
        "lr": RATE,
        "betas": pair(DECAY),
        "eps": NON_NEGATIVE,
        "weight_decay": NON_NEGATIVE,
        "hessian_power": NON_NEGATIVE,
        "delta": either(POSITIVE, None),
        "n_samples": integer(1),
        "update_each": integer(1),
        "average": either(integer(1), "kernel", None),
        "max_update": LIMIT,
        "bias_correction": FLAG,
        "seed": SEED,
        "maximize": FLAG,
    }
    _shared_options = ("n_samples", "update_each", "seed")  # One probe perturbs all groups.
    _state_names = StateNames(
        counters=("step", "hessian_step"), moments=("exp_avg", "exp_hessian_diag_sq")
    )
    _coupling_option = "average"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.15,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-4,
        weight_decay: float = 0,
        hessian_power: float = 1.0,
        *,
        delta: float | None = None,
        n_samples: int = 1,
        update_each: int = 1,
        average: Literal["kernel"] | int | None = "kernel",
        max_update: float | None = 1.0,
        bias_correction: bool = True,
        seed: int = 0,
        maximize: bool = False,
        buffers: Iterable[Tensor | nn.Module] = (),
        grad_scaler: GradScaler | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "hessian_power": hessian_power,
            "delta": delta,
            "n_samples": n_samples,
            "update_each": update_each,
            "average": average,
            "max_update": max_update,
            "bias_correction": bias_correction,
            "seed": seed,
            "maximize": maximize,
        }
        super().__init__(params, defaults)
        self.grad_scaler = grad_scaler
        self._estimator = Estimator(self._name, buffers)
        self.param_groups[0].update(self._estimator.progress())

    @property
    def needs_curvature(self) -> bool:
        """Whether the next step measures: `backward(create_graph=optimizer.needs_curvature)`."""
        return self._estimator.is_due(self.param_groups)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler.step asks this just before it steps. A scaler that we were not given would
        # otherwise go unnoticed, and its scale would stay in the curvature.
        self._calling_scaler = _loss_scale.calling_scaler()
        return False

    def _active_scaler(self) -> GradScaler | None:
        scaler = self.grad_scaler
        if self._calling_scaler is not None:
            if _loss_scale.has_unscaled(self._calling_scaler, self):
                scaler = self._calling_scaler
            self._calling_scaler = None
        return scaler if scaler is not None and scaler.is_enabled() else None

    @_disable_dynamo
    def accumulate(self, closure: Closure) -> Any:
        """Adds one micro-batch to `.grad` and to the curvature, and returns its loss.

        Clip or unscale the gradients afterwards, then call `step()`.
        """
        self._check_groups(self.param_groups, wait=False)
        return uninterrupted(self._estimator.accumulate, closure, self.param_groups)

    def step(self, closure: Closure | None = None, *, hessian: PerParam | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss.

        The curvature is `hessian`, one tensor for each parameter, if given. Otherwise a closure
        measures it by finite differences. Without either, it comes from `accumulate`, or from the
        graph that `backward(create_graph=True)` has left.
        """
        if closure is None and hessian is None and self._only_creates_state():
            return None
        if closure is not None and not torch.compiler.is_compiling():
            return uninterrupted(self._step, closure, hessian)
        return self._step(closure, hessian)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also discards the curvature that `accumulate` has added up."""
        super().zero_grad(set_to_none)
        self._estimator.discard()

    def _step(self, closure: Closure | None, hessian: PerParam | None) -> Any:
        scaler = self._active_scaler()
        scaled = scaler is not None
        if hessian is not None:
            loss, curvature = evaluate(closure), self._given(hessian)
        elif closure is not None:
            loss, curvature = self._measure(closure, scaled)
        else:
            loss, curvature = None, self._estimator.collect(self.param_groups, scaled)
        if scaler is not None and not self._unscale(scaler, curvature, closure is not None):
            self._estimator.discard()
            return loss
        self._update(lambda batch: _apply(batch, curvature), curvature.values)
        self._estimator.advance(self.param_groups, curvature, self._store.positions)
        return loss

    def _crosses_shards(self, param: Tensor, value: Any) -> bool:
        return blocks.cross_shards(param, value)

    def _given(self, hessian: PerParam) -> Curvature:
        values = [hessian] if isinstance(hessian, Tensor) else list(hessian)
        count = sum([len(group["params"]) for group in self.param_groups])
        if len(values) != count:
            raise ValueError(
                f"{self._name}: hessian must have one tensor for each of the {count} parameters, "
                f"but has length {len(values)}"
            )
        return Curvature(values)

    @_disable_dynamo
    def _measure(self, closure: Closure, scaled: bool) -> tuple[Any, Curvature]:
        self._check_groups(self.param_groups, wait=False)
        if _trainers.only_runs_hooks(closure):
            return evaluate(closure), self._estimator.collect(self.param_groups, scaled)
        _trainers.check_for_curvature(self._name, closure)
        return self._estimator.measure(closure, self.param_groups, scaled)

    @_disable_dynamo
    def _unscale(self, scaler: GradScaler, curvature: Curvature, fresh: bool) -> bool:
        """Removes the loss scale. False if anything overflowed, and the step must be skipped."""
        values = [value for value in curvature.values or () if value is not None]
        return _loss_scale.unscale(self, scaler, values if curvature.probed else [], fresh=fresh)

    def __getstate__(self) -> dict[str, Any]:
        own = {"grad_scaler": self.grad_scaler, "_estimator": self._estimator}
        return super().__getstate__() | own

    def state_dict(self) -> dict[str, Any]:
        # The probes' position travels in the groups: distributed checkpoint wants every key of
        # `state` to be a parameter, and in its flat form restores only keys that the groups have.
        self.param_groups[0].update(self._estimator.progress())
        return super().state_dict()

    def _adopt(self, state: State, groups: list[Group]) -> Callable[[], None]:
        progress = {name: groups[0].setdefault(name, 0) for name in PROGRESS}
        check_options(self._name, dict.fromkeys(PROGRESS, integer(0, 2**63)), progress)
        for param in all_params(self.param_groups):
            if "step" in state.get(param, ()):
                # Other libraries keep one count, because they measure on every step.
                state[param].setdefault("hessian_step", state[param]["step"])
        install = super()._adopt(state, groups)

        def finish() -> None:
            install()
            self._estimator.resume(**progress)

        return finish


def _apply(batch: Batch, curvature: Curvature) -> None:
    group, state = batch.group, batch.state
    probe, average = curvature.unsubtracted, group["average"]
    values = None if curvature.values is None else batch.own(curvature.values)
    if values is not None and batch.crosses_shards:
        if probe is not None:
            values = probe.differences(batch.positions, values, batch.grads)
        pairs = zip(values, batch.sharded, strict=True)
        values = [blocks.means(value, param, average) for value, param in pairs]
        probe = average = None
    functional.adahessian(
        batch.params,
        batch.grads,
        values,
        state["exp_avg"],
        state["exp_hessian_diag_sq"],
        state["step"],
        state["hessian_step"],
        lr=batch.rate("lr"),
        betas=group["betas"],
        eps=group["eps"],
        weight_decay=batch.rate("weight_decay"),
        hessian_power=group["hessian_power"],
        average=average,
        max_update=group["max_update"],
        bias_correction=group["bias_correction"],
        maximize=group["maximize"],
        skip_non_finite=curvature.probed,
        delta=probe.deltas[batch.positions[0]] if probe else None,
        precisions=[probe.precisions[i] for i in batch.positions] if probe else (),
        compensations=state[COMPENSATION],
        packed=batch.packed,
    )
