"""The processes that share one problem, and so must take the same decisions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .shards import sharding_of


def world_size() -> int:
    """0 outside torch.distributed."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


class Ranks:
    """All of them must make the same calls. Without groups, this rank is alone."""

    def __init__(self, groups: Iterable[Any] = (), device: torch.device | str = "cpu") -> None:
        self.groups = [group for group in dict.fromkeys(groups) if group.size() > 1]
        """The dimensions of a mesh. A collective runs over each in turn."""
        self.device = device
        self.count = math.prod(group.size() for group in self.groups)

    @classmethod
    def of(cls, params: Iterable[Tensor]) -> "Ranks":
        """Those that hold the shards of these parameters."""
        shardings = filter(None, map(sharding_of, params)) if world_size() > 1 else ()
        meshes = list(dict.fromkeys(mesh for mesh, _ in shardings))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        return cls(groups, meshes[0].device_type if meshes else "cpu")

    def sum(self, tensor: Tensor) -> Tensor:
        """May overwrite `tensor`."""
        return self._reduce(tensor, dist.ReduceOp.SUM) if self.groups else tensor

    def exchange(self, summed: list[Tensor], own: list[Tensor]) -> tuple[Tensor, Tensor]:
        """In one all-reduce: the sum of some vectors, joined, and each rank's own as a row."""
        index, width = 0, sum(map(Tensor.numel, own))
        for group in self.groups:
            index = index * group.size() + group.rank()
        before, after = (summed[0].new_zeros(n * width) for n in (index, self.count - 1 - index))
        message = self.sum(torch.cat([*summed, before, *own, after]))
        sums, shared = message.tensor_split([message.numel() - self.count * width])
        return sums, shared.view(self.count, width)

    def totals(self, values: Sequence[float]) -> list[float]:
        return self._of_numbers(values, dist.ReduceOp.SUM) if self.groups else list(values)

    def least(self, values: Sequence[int]) -> list[int]:
        found = self._of_numbers(values, dist.ReduceOp.MIN) if self.groups else values
        return list(map(int, found))

    def any(self, flag: object) -> bool:
        return self.totals([bool(flag)])[0] > 0

    def _of_numbers(self, values: Sequence[float], op: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        return self._reduce(tensor, op).tolist()

    def _reduce(self, tensor: Tensor, op: Any) -> Tensor:
        total = tensor.to(self.device)
        for group in self.groups:
            dist.all_reduce(total, op, group)
        return total.to(tensor.device)
