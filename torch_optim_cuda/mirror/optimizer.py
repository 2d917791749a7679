"""The optimizer class."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from .. import functional
from .._batch import Batch
from .._distributed.shards import cuts, local, part, whole
from .._elementwise import ElementwiseOptimizer
from .._optimizer import Closure, Group, PerParam, State, all_params, evaluate
from .._options import FLAG, FRACTION, NON_NEGATIVE, RATE, Option, above
from .._pack import COMPENSATION
from ..functional._packed import UNPACKED
from . import custom, maps
from .domain import check_starts
from .store import STATE_NAMES, MirrorStore, starts_of

# Stands for a pair of functions in a checkpoint, which must hold no code.
_CUSTOM = "custom"


class MirrorDescent(ElementwiseOptimizer):
    """Gradient descent in the dual space of a mirror map (Nemirovski and Yudin, 1983).

        b ← momentum·b + g + weight_decay·x
        x ← ∇φ*(∇φ(x) − lr·b)

    Args:
        mirror_map: One of these, or a pair of functions (∇φ, ∇φ*).
            "negative_entropy"  x·exp(−lr·b), for x ≥ 0
            "euclidean"         x − lr·b
            "log_barrier"       x / (1 + lr·b·x), for x > 0
            "reverse_kl"        x / (1 + lr·b), for x > 0
            "signed_entropy"    x·exp(−lr·b·sign x)
            "p_norm"            φ = |x|ᵖ / p
            "elastic_net"       φ = x² / 2 + l1·|x|, which gives exact zeros
        simplex_dim: The weights are at least 0 and sum to 1 along this dimension. For the first
            four maps.
        floor: After the step, each row of n weights becomes (1 − floor)·x + floor / n.

    >>> weights = torch.nn.Parameter(torch.full((2,), 0.5))
    >>> optimizer = MirrorDescent([weights], lr=1.0, simplex_dim=0)
    >>> (weights @ torch.tensor([1.0, 3.0]).log()).backward()
    >>> optimizer.step()
    >>> [round(weight, 5) for weight in weights.tolist()]
    [0.75, 0.25]
    """

    _options: ClassVar[dict[str, Option]] = {
        "lr": RATE,
        "mirror_map": maps.MIRROR_MAP,
        "simplex_dim": maps.DIMENSION,
        "momentum": FRACTION,
        "weight_decay": NON_NEGATIVE,
        "floor": FRACTION,
        "maximize": FLAG,
        "p": above(1),
        "l1": NON_NEGATIVE,
    }
    _state_names = STATE_NAMES
    _store_type = MirrorStore
    _coupling_option = "simplex_dim"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        mirror_map: str | maps.FunctionPair = "negative_entropy",
        *,
        simplex_dim: int | None = None,
        momentum: float = 0,
        weight_decay: float = 0,
        floor: float = 0.0,
        maximize: bool = False,
        p: float = 2.0,
        l1: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "mirror_map": mirror_map,
            "simplex_dim": simplex_dim,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "floor": floor,
            "maximize": maximize,
            "p": p,
            "l1": l1,
        }
        super().__init__(params, defaults)

    def _admit_groups(self, first: int) -> None:
        super()._admit_groups(first)
        maps.check_own_options_are_used(self._name, self.param_groups)
        earlier = len(all_params(self.param_groups[:first]))
        starts = starts_of(self.param_groups, self.state)[earlier:]
        # A frozen parameter is checked if it ever gets a gradient.
        frozen = [isinstance(s.param, nn.Parameter) and not s.param.requires_grad for s in starts]
        check_starts(self._name, [s for s, skip in zip(starts, frozen, strict=True) if not skip])

    def _check_groups(self, groups: Sequence[Group], *, wait: bool = True) -> None:
        super()._check_groups(groups, wait=wait)
        for group in groups:
            maps.check_combination(self._name, group)

    def _check_batch(self, batch: Batch, hessians: PerParam | None) -> None:
        super()._check_batch(batch, hessians)
        maps.check_combination(self._name, batch.group)

    def step(self, closure: Closure | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's loss."""
        loss = evaluate(closure)
        if self._only_creates_state():
            return loss
        batches = self._prepare(None)
        for batch in batches:
            if maps.is_custom(batch.group):
                self._step_with_custom_maps(batches)
                break
        else:
            self._apply_to(batches, self._apply, None)
        return loss

    @torch.no_grad()
    def _step_with_custom_maps(self, batches: list[Batch]) -> None:
        self._check_batch(batches[0], None)
        fused, writes = [], []
        for batch in batches:
            if maps.is_custom(batch.group):
                for param in batch.sharded or batch.params:
                    writes += custom.propose(self._name, batch.group, param, self.state[param])
            else:
                fused.append(batch)
        self._apply_to(fused, self._apply, None)
        for target, value in writes:
            _write(target, value)

    def _crosses_shards(self, param: Tensor, value: Any) -> bool:
        return any(dim == value % param.dim() for dim, _ in cuts(param))

    def _apply(self, batch: Batch) -> None:
        if not batch.crosses_shards:
            _apply(batch)
            return
        # Each rank steps the whole parameter, one at a time, and keeps its own part.
        for row, param in enumerate(batch.sharded):
            entry = self.state[param]
            gathered = {name: [whole(entry[name])] if name in entry else [] for name in batch.state}
            weights = [whole(param)]
            own = batch.select([row])._replace(state=gathered, packed=UNPACKED)
            _apply(own._replace(params=weights, grads=[whole(param.grad)]))
            _write(param, weights[0])
            for name in entry.keys() & gathered:
                _write(entry[name], gathered[name][0])

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if maps.is_custom(group):
                group["mirror_map"] = _CUSTOM
        return saved

    def _saved_groups(self, saved: Sequence[Group]) -> list[Group]:
        restored = [dict(group) for group in saved]
        for index, (group, own) in enumerate(zip(restored, self.param_groups, strict=False)):
            if unknown := [name for name in ("nesterov", "dampening") if group.get(name)]:
                raise ValueError(
                    f"{self._name}: group {index} of the checkpoint sets {unknown[0]}, which this "
                    "optimizer does not have. Is it from another optimizer?"
                )
            if group.get("mirror_map") == _CUSTOM:
                if not maps.is_custom(own):
                    raise ValueError(
                        f"{self._name}: group {index} of the checkpoint had a pair of functions as "
                        "its mirror_map. A checkpoint holds no code, so construct the optimizer "
                        "with that pair."
                    )
                group["mirror_map"] = own["mirror_map"]
        return super()._saved_groups(restored)

    def _adopt(self, state: State, groups: list[Group]) -> Callable[[], None]:
        # All state here is optional, so a foreign checkpoint shows only by what else it holds.
        known = {"step", COMPENSATION, *STATE_NAMES.optional}  # Wrappers may count steps.
        for position, param in enumerate(all_params(self.param_groups)):
            if foreign := state.get(param, {}).keys() - known:
                raise ValueError(
                    f"{self._name}: the state of parameter {position} has {sorted(foreign)}. Is "
                    "it from another optimizer?"
                )
        return super()._adopt(state, groups)


def _write(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        local(target).copy_(part(value, target))
    if local(target) is not target:
        torch.autograd.graph.increment_version(target)


def _apply(batch: Batch) -> None:
    group, state = batch.group, batch.state
    functional.mirror_descent(
        batch.params,
        batch.grads,
        state.get(custom.MOMENTUM, ()),
        state.get(maps.MAPS[group["mirror_map"]].remainder or "", ()),
        lr=batch.rate("lr"),
        mirror_map=group["mirror_map"],
        simplex_dim=group["simplex_dim"],
        momentum=group["momentum"],
        weight_decay=batch.rate("weight_decay"),
        floor=group["floor"],
        p=group["p"],
        l1=group["l1"],
        maximize=group["maximize"],
        compensations=state[COMPENSATION],
        packed=batch.packed,
    )
