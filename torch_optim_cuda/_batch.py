"""The work of one op call: the parameters of one pack that have a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._distributed.shards import grads_of, to_write
from ._optimizer import Group, PerParam
from ._pack import Pack, form_of
from ._store import Placed
from .functional import Packed


class Batch(NamedTuple):
    group: Group
    positions: list[int]
    params: list[Tensor]
    grads: list[Any]
    state: dict[str, list[Tensor]]
    packed: Packed
    sharded: Sequence[Tensor] = ()
    """The DTensors, where `params` and `grads` are their shards."""
    pack: Pack | None = None
    crosses_shards: bool = False

    def own(self, hessians: PerParam) -> list[Any]:
        """Of one tensor for each of the optimizer's parameters, those for the op."""
        values = [hessians[position] for position in self.positions]
        memory = self.pack.sharded if self.pack else None
        return memory.hessians(values, self.sharded) if memory else values

    def fits(self, tensors: list[Any]) -> bool:
        """A quick test that there is nothing to object to. False need not mean that there is."""
        assert self.pack is not None
        forms, rows = self.pack.forms, self.packed.rows
        try:
            return list(map(form_of, tensors)) == ([forms[row] for row in rows] if rows else forms)
        except AttributeError:
            return False

    def select(self, chosen: list[int]) -> "Batch":
        rows, sharded = self.packed.rows, self.sharded and [self.sharded[i] for i in chosen]
        return self._replace(
            positions=[self.positions[i] for i in chosen],
            params=to_write(sharded) if sharded else [self.params[i] for i in chosen],
            grads=[self.grads[i] for i in chosen],
            packed=Packed(self.packed.layout, [rows[i] for i in chosen] if rows else chosen),
            sharded=sharded,
        )


def batch_of(placed: Placed, groups: list[Group]) -> Batch:
    pack, group, positions = placed
    grads = grads_of(pack.params) if pack.sharded else [param.grad for param in pack.params]
    batch = Batch(
        groups[group],
        positions,
        to_write(pack.params) if pack.sharded else pack.params,
        grads,
        pack.buffers,
        Packed(pack.layout),
        pack.params if pack.sharded else (),
        pack,
    )
    if [grad for grad in grads if grad is None]:
        batch = batch.select([row for row, grad in enumerate(grads) if grad is not None])
    if pack.sharded:
        batch.grads[:] = pack.sharded.grads(batch.grads, batch.sharded)
    return batch


def split_crossing(batch: Batch, value: Any, crosses: Callable[[Tensor, Any], bool]) -> list[Batch]:
    """Sets apart the parameters whose step needs other ranks, given an option's value."""
    memory = batch.pack.sharded if batch.pack else None
    if memory is None or value is None:
        return [batch]
    key = value, tuple(batch.packed.rows)
    if key not in memory.crossing:
        memory.crossing.clear()
        memory.crossing[key] = [crosses(param, value) for param in batch.sharded]
    if not any(flags := memory.crossing[key]):
        return [batch]
    within, across = ([i for i, flag in enumerate(flags) if flag == side] for side in (0, 1))
    return [batch.select(within), batch.select(across)._replace(crosses_shards=True)]
