"""AdaHessian, with curvature from finite differences, from autograd or from the caller."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from . import _loss_scale, functional
from ._optimizer import Batch, Closure, FusedOptimizer, PerParam, evaluate
from ._options import (
    DECAY,
    FLAG,
    LEARNING_RATE,
    LIMIT,
    NON_NEGATIVE,
    POSITIVE,
    SEED,
    Option,
    check_options,
    either,
    integer,
    pair,
)
from ._pack import COMPENSATION, StateNames
from ._store import Group, all_params
from .curvature.estimator import PROGRESS, Curvature, Estimator

# One probe perturbs all groups together, so they must agree on these.
_SHARED_OPTIONS = ("n_samples", "update_each", "seed")


class AdaHessian(FusedOptimizer):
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
        grad_scaler: The GradScaler that scales the loss, if any.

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

    _options: ClassVar[dict[str, Option]] = {
        "lr": LEARNING_RATE,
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
    _state_names = StateNames(
        counters=("step", "hessian_step"), moments=("exp_avg", "exp_hessian_diag_sq")
    )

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
        grad_scaler: torch.amp.GradScaler | None = None,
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

    @property
    def needs_curvature(self) -> bool:
        """Whether the next step measures: `backward(create_graph=optimizer.needs_curvature)`."""
        return self._estimator.is_due(self.param_groups)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # A scaler that we were not given must tell us its scale, or the curvature would keep it.
        return self.grad_scaler is None

    @_disable_dynamo
    def accumulate(self, closure: Closure) -> Any:
        """Adds one micro-batch to `.grad` and to the curvature, and returns its loss.

        Clip or unscale the gradients afterwards, then call `step()`.
        """
        self._check_groups(self.param_groups, wait=False)
        return self._estimator.accumulate(closure, self.param_groups)

    def step(self, closure: Closure | None = None, *, hessian: PerParam | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss.

        The curvature is `hessian`, one tensor for each parameter, if given. Otherwise a closure
        measures it by finite differences. Without either, it comes from `accumulate`, or from the
        graph that `backward(create_graph=True)` has left.
        """
        fresh = closure is not None
        if hessian is not None:
            loss, curvature = evaluate(closure), self._given(hessian)
        elif closure is not None:
            loss, curvature = self._measure(closure)
        else:
            loss, curvature = None, self._estimator.collect(self.param_groups, self._is_scaled())
        if self._is_scaled() and not self._unscale(curvature, fresh):
            self._estimator.discard()
            return loss
        self._update(lambda batch: _apply(batch, curvature), curvature.values)
        self._estimator.advance(self.param_groups, curvature)
        return loss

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
    def _measure(self, closure: Closure) -> tuple[Any, Curvature]:
        self._check_groups(self.param_groups, wait=False)
        return self._estimator.measure(closure, self.param_groups, self._is_scaled())

    def _is_scaled(self) -> bool:
        if self.grad_scaler is None:
            return hasattr(self, "found_inf")
        return self.grad_scaler.is_enabled()

    @_disable_dynamo
    def _unscale(self, curvature: Curvature, fresh: bool) -> bool:
        """Removes the loss scale. False if anything overflowed, and the step must be skipped."""
        params = set(all_params(self.param_groups))
        grads = [param.grad for param in params if param.grad is not None]
        scale = _loss_scale.unscale_gradients(self, self.grad_scaler, grads, fresh=fresh)
        values = [value for value in curvature.values or () if value is not None]
        if curvature.probed:
            _loss_scale.divide(values, scale)
        return _loss_scale.all_finite(grads + values)

    def _check_groups(self, groups: Sequence[Group], *, wait: bool = True) -> None:
        super()._check_groups(groups, wait=wait)
        for name in _SHARED_OPTIONS:
            if len(values := {group[name] for group in groups}) > 1:
                raise ValueError(
                    f"{self._name}: {name} must be the same in every group, got {sorted(values)}"
                )

    def __getstate__(self) -> dict[str, Any]:
        own = {"grad_scaler": self.grad_scaler, "_estimator": self._estimator}
        return super().__getstate__() | own

    def state_dict(self) -> dict[str, Any]:
        # The probes' position travels in the groups: distributed checkpoint wants every key of
        # `state` to be a parameter. It stays there only while torch collects them.
        self.param_groups[0].update(self._estimator.progress())
        try:
            return super().state_dict()
        finally:
            for name in PROGRESS:
                del self.param_groups[0][name]

    def _saved_groups(self, saved: Sequence[Group]) -> list[Group]:
        groups = super()._saved_groups(saved)
        groups[0] = dict.fromkeys(PROGRESS, 0) | groups[0]
        check_options(self._name, dict.fromkeys(PROGRESS, integer(0, 2**63)), groups[0])
        return groups

    def _saved_entry(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        # Other libraries keep one count, because they average the curvature on every step.
        return ({"hessian_step": entry["step"]} if "step" in entry else {}) | dict(entry)

    def _loaded(self) -> None:
        self._estimator.resume(*(self.param_groups[0].pop(name) for name in PROGRESS))


def _apply(batch: Batch, curvature: Curvature) -> None:
    group, state = batch.group, batch.state
    values: Any = curvature.values
    probe = curvature.unsubtracted
    functional.adahessian(
        batch.params,
        batch.grads,
        None if values is None else [values[position] for position in batch.positions],
        state["exp_avg"],
        state["exp_hessian_diag_sq"],
        state["step"],
        state["hessian_step"],
        lr=group["lr"],
        betas=group["betas"],
        eps=group["eps"],
        weight_decay=group["weight_decay"],
        hessian_power=group["hessian_power"],
        average=group["average"],
        max_update=group["max_update"],
        bias_correction=group["bias_correction"],
        maximize=group["maximize"],
        delta=probe.deltas[batch.positions[0]] if probe else None,
        precisions=[probe.precisions[i] for i in batch.positions] if probe else (),
        compensations=state[COMPENSATION],
        packed=batch.packed,
    )
