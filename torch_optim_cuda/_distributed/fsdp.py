"""What FSDP2 does to the parameters of a closure that runs it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .shards import is_sharded


class Sharders:
    """The modules of one closure that `fully_shard` has taken over."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self.found: list[Any] = []
        self._mapped = 0
        self._stand_ins: dict[int, Tensor] = {}

    def add(self, module: Any) -> None:
        # After a forward pass alone it keeps gathered weights, and would not see ours move.
        module.reshard()
        self.found.append(module)

    def reshard(self) -> None:
        """A closure may leave weights gathered, and those would not follow the shards' move."""
        for sharder in self.found:
            sharder.reshard()

    @property
    def witnesses(self) -> Sequence[Tensor]:
        """A pass must leave one of these a gradient. Those outside FSDP2 get one without sync."""
        sharded = self.found and [p for p in self._params if is_sharded(p) and p.requires_grad]
        return sharded or self._params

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


def _bound_parameters(module: nn.Module) -> Iterator[Tensor]:
    return (param for _, param in module.named_parameters(remove_duplicate=False))
