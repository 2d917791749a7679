"""What FSDP2 does to the parameters of a closure that runs it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .shards import is_sharded


class Sharders:
    """The modules of one closure that `fully_shard` has taken over."""

    def __init__(self, owner: str, params: Sequence[Tensor]) -> None:
        self._owner, self._params = owner, params
        self.found: list[Any] = []
        self._groups: list[Any] = []
        self._stale = False
        self._mapped = 0
        self._stand_ins: dict[int, Tensor] = {}

    def add(self, module: Any) -> None:
        # After a forward pass alone it keeps gathered weights, and would not see ours move.
        module.reshard()
        self.found.append(module)
        groups = _groups_of(module)
        self._groups += groups
        self._stale |= self._drop_unreduced(groups)

    def end_pass(self) -> None:
        """A closure may leave weights gathered, and those would not follow the shards' move."""
        for sharder in self.found:
            sharder.reshard()
        if self._drop_unreduced(self._groups) or self._stale:
            raise RuntimeError(
                f"{self._owner}: FSDP2 held gradients back, from the closure's last backward() or "
                "from one before the closure, since gradient sync was off for some module. Call "
                "set_requires_gradient_sync(True) on the whole model before each of these."
            )

    def _drop_unreduced(self, groups: list[Any]) -> bool:
        """Whether there were any. `zero_grad` cannot reach them, so they would spoil a retry."""
        holding = list(filter(_holds_gradients, groups))
        own = set(map(id, self._params)) if holding else ()
        holding = [g for g in holding if any(id(p.sharded_param) in own for p in g.fsdp_params)]
        for group in holding:
            group._partial_reduce_output = None
            for param in group.fsdp_params:
                param.unsharded_accumulated_grad = None
                if hasattr(param, "_unsharded_param"):
                    param._unsharded_param.grad = None
        return bool(holding)

    @property
    def has_unmapped(self) -> bool:
        return self._mapped < len(self.found)

    def stand_in(self, param: Tensor) -> Tensor:
        """The tensor that the model sees, and that autograd delivers a gradient to."""
        for sharder in self.found[self._mapped :]:
            shards = list(_bound_parameters(sharder))
            sharder.unshard()
            for shard, gathered in zip(shards, _bound_parameters(sharder), strict=True):
                if gathered is not shard and is_sharded(shard):
                    self._stand_ins[id(shard)] = gathered
            sharder.reshard()
        self._mapped = len(self.found)
        return self._stand_ins.get(id(param), param)


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has at most one.
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def _holds_gradients(group: Any) -> bool:
    """The flags would not say, since a closure may set them back before it returns."""
    return group._partial_reduce_output is not None or any(
        param.unsharded_accumulated_grad is not None
        or (hasattr(param, "_unsharded_param") and param._unsharded_param.grad is not None)
        for param in group.fsdp_params
    )


def _bound_parameters(module: nn.Module) -> Iterator[Tensor]:
    return (param for _, param in module.named_parameters(remove_duplicate=False))
