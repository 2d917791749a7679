"""The delta rule's optimizer class."""

from operator import is_
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from .. import functional
from .._batch import Batch
from .._distributed import checkpoint
from .._elementwise import ElementwiseOptimizer
from .._optimizer import Closure, all_params, evaluate
from .._options import FLAG, NON_NEGATIVE, RATE, Option, one_of
from .._pack import COMPENSATION
from .._tensors import check_gradient, is_capturing
from . import owners, store
from .gradient import FactoredGradient, Factors, factors_of, require_replayable


class DeltaRule(ElementwiseOptimizer):
    """Gradient descent with the previous change added once more. With c the negative gradient:

        θ ← θ + lr·(c + momentum·c_previous)

    Unlike torch's momentum, this forgets a gradient after two steps. A large weight of a
    `DeltaLinear` is updated straight from the factors of its gradient, unless `factored` is False.
    With "always", so is a smaller one, which pays in a CUDA graph.

    >>> weight = torch.nn.Parameter(torch.zeros(1, 2))
    >>> optimizer = DeltaRule([weight])
    >>> (0.5 * (0.5 - (weight @ torch.tensor([1.0, 2.0])).tanh()) ** 2).backward()
    >>> optimizer.step()
    >>> weight.tolist()
    [[0.25, 0.5]]
    """

    _options: ClassVar[dict[str, Option]] = {
        "lr": RATE,
        "momentum": NON_NEGATIVE,
        "maximize": FLAG,
        "factored": one_of(True, False, "always"),
    }
    _shared_options = ("factored",)
    _state_names = store.DENSE
    _store_type = store.DeltaStore

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.5,
        momentum: float = 1.0,
        *,
        maximize: bool = False,
        factored: bool | Literal["always"] = True,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "maximize": maximize, "factored": factored}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim()

    def _admit_groups(self, first: int) -> None:
        super()._admit_groups(first)
        self._claim()

    def _claim(self) -> None:
        self._claimed = all_params(self.param_groups)
        self._large = {id(param): param for param in self._claimed if owners.is_large(param)}
        owners.register(self, self._large)

    def _wants_factors(self, weight: Tensor) -> bool:
        return id(weight) in self._large and bool(self.param_groups[0]["factored"])

    def step(self, closure: Closure | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = evaluate(closure)
        if not torch.compiler.is_compiling():
            self._step_eagerly()
        elif any(map(self._has_factors, all_params(self.param_groups))):
            self._step_untraced()
        else:
            self._update(_apply_dense)
        return loss

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if checkpoint.is_calling():  # It will load into a new optimizer, whose state is dense.
            for key, entry in saved["state"].items():
                if store.is_factored(entry):
                    saved["state"][key] = dict(entry)
                    store.keep_dense(saved["state"][key])
        return saved

    def _has_factors(self, param: Tensor) -> bool:
        return type(param.grad) is FactoredGradient or store.is_factored(self.state.get(param))

    def _step_eagerly(self) -> None:
        """First gives each large weight's state the form of its gradient."""
        params = all_params(self.param_groups)
        if len(params) != len(self._claimed) or not all(map(is_, params, self._claimed)):
            self._claim()
        to_dense, to_start, returning = [], [], []
        for param in self._large.values():
            if (grad := param.grad) is None:
                continue
            entry = self.state.get(param)
            factors = factors_of(grad) if param.is_contiguous() else None
            if factors is not None:
                require_replayable(grad)
            if store.is_factored(entry):
                if factors is None or store.PREVIOUS in self.state[param]:
                    to_dense.append(param)
            elif factors is not None and entry:
                returning.append((param, factors))
            elif factors is not None:
                to_start.append(param)
        if to_dense or to_start or returning:
            self._require_valid_eager_step()
        for param in to_dense:
            store.keep_dense(self.state[param])
        for param in to_start:
            store.keep_as_factors(self.state[param], param)
        self._update(self._apply)
        # A dense previous gradient takes one dense step, which leaves this one in its place.
        for param, factors in returning:
            store.keep_as_factors(self.state[param], param, factors)
        if returning:
            self._refresh(None)

    _step_untraced = _disable_dynamo(_step_eagerly)

    def _require_valid_eager_step(self) -> None:
        if is_capturing():
            raise RuntimeError(
                f"{self._name}: state cannot change its form while a CUDA graph is captured. Run "
                "one step with the same batch size before the capture."
            )
        self._check_groups(self.param_groups, wait=False)
        for position, param in enumerate(self._claimed):
            if param.grad is not None:
                check_gradient(self._name, param, position)

    def _apply(self, batch: Batch) -> None:
        if store.ROWS not in batch.state:
            _apply_dense(batch)
            return
        (param,), (grad,), group = batch.params, batch.grads, batch.group
        entry, factors = self.state[param], factors_of(grad)
        assert isinstance(factors, Factors)
        functional.factored_delta_rule(
            param,
            *factors,
            entry[store.FACTORS[0]],
            entry[store.FACTORS[1]],
            entry[store.ROWS],
            lr=group["lr"],
            momentum=group["momentum"],
            maximize=group["maximize"],
            compensation=entry.get(COMPENSATION),
        )


def _apply_dense(batch: Batch) -> None:
    group = batch.group
    functional.delta_rule(
        batch.params,
        batch.grads,
        batch.state[store.PREVIOUS],
        lr=batch.rate("lr"),
        momentum=group["momentum"],
        maximize=group["maximize"],
        compensations=batch.state[COMPENSATION],
        packed=batch.packed,
    )
