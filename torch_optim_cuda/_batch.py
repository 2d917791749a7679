"""The work of one op call: the parameters of one pack that have a gradient."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._distributed.shards import grads_of, to_write
from ._optimizer import Group, PerParam
from ._pack import Pack, form_of
from ._store import Placed, once_if_alike
from .functional import Packed


class Batch(NamedTuple):
    groups: list[Group]
    """All of the optimizer's."""
    group_at: list[int]
    """As in `Placed`. For an op call, these groups differ at most in their `rate`s."""
    positions: list[int]
    params: list[Tensor]
    grads: list[Any]
    state: dict[str, list[Tensor]]
    packed: Packed
    sharded: Sequence[Tensor]
    """The DTensors, where `params` and `grads` are their shards."""
    pack: Pack
    crosses_shards: bool = False

    @property
    def group(self) -> Group:
        return self.groups[self.group_at[0]]

    def rate(self, name: str) -> Any:
        """The value of `lr` or `weight_decay`, or for several groups a list of each parameter's."""
        groups, group_at = self.groups, self.group_at
        return [groups[at][name] for at in group_at] if len(group_at) > 1 else self.group[name]

    def own(self, hessians: PerParam) -> list[Any]:
        """Of one tensor for each of the optimizer's parameters, those for the op."""
        values = [hessians[position] for position in self.positions]
        memory = self.pack.sharded
        return memory.hessians(values, self.sharded) if memory else values

    def fits(self, tensors: list[Any]) -> bool:
        """A quick test that there is nothing to object to. False need not mean that there is."""
        forms, rows = self.pack.forms, self.packed.rows
        try:
            return list(map(form_of, tensors)) == ([forms[row] for row in rows] if rows else forms)
        except AttributeError:
            return False

    def select(self, chosen: list[int]) -> "Batch":
        rows, sharded = self.packed.rows, self.sharded and [self.sharded[i] for i in chosen]
        group_at = self.group_at
        if len(group_at) > 1:
            group_at = once_if_alike([group_at[i] for i in chosen])
        return self._replace(
            group_at=group_at,
            positions=[self.positions[i] for i in chosen],
            params=to_write(sharded) if sharded else [self.params[i] for i in chosen],
            grads=[self.grads[i] for i in chosen],
            packed=Packed(self.packed.layout, [rows[i] for i in chosen] if rows else chosen),
            sharded=sharded,
        )

    def split(self, kind_of: Callable[[Group], Hashable] | None = None) -> list["Batch"]:
        """One batch for each kind of group, or else for each group."""
        if len(self.group_at) == 1:
            return [self]
        kinds = {at: kind_of(self.groups[at]) if kind_of else at for at in set(self.group_at)}
        if len(set(kinds.values())) == 1:
            return [self]
        rows: dict[Hashable, list[int]] = {}
        for row, at in enumerate(self.group_at):
            rows.setdefault(kinds[at], []).append(row)
        return [self.select(chosen) for chosen in rows.values()]


def batch_of(placed: Placed, groups: list[Group]) -> Batch:
    pack, positions, group_at = placed
    grads = grads_of(pack.params) if pack.sharded else [param.grad for param in pack.params]
    batch = Batch(
        groups,
        group_at,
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
    if (memory := batch.pack.sharded) is None or value is None:
        return [batch]
    if value not in memory.crossing:
        memory.crossing[value] = {i for i, p in enumerate(batch.pack.params) if crosses(p, value)}
    if not (crossing := memory.crossing[value]):
        return [batch]
    flags = [row in crossing for row in batch.packed.rows or range(len(batch.params))]
    within, across = ([i for i, flag in enumerate(flags) if flag == side] for side in (0, 1))
    return [batch.select(within), batch.select(across)._replace(crosses_shards=True)]
