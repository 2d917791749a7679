"""Keeps an optimizer's packed state in step with `optimizer.state` and `param_groups`."""

import gc
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._buffer import Buffer
from ._distributed.shards import local, sharding_of, wrapped
from ._optimizer import Group, State, all_params
from ._pack import COMPENSATION, Pack, StateNames, form_of
from ._tensors import first_positions, require_state_can_start


class Placed(NamedTuple):
    pack: Pack
    positions: list[int]
    """Of the pack's parameters, among all of the optimizer's."""
    group_at: list[int]
    """The group of each. If all have the same, it stands once."""


def once_if_alike(group_at: list[int]) -> list[int]:
    return group_at[:1] if len(set(group_at)) == 1 else group_at


def check_entry(
    owner: str, names: StateNames, entry: Mapping[str, Any], param: Tensor, position: int
) -> None:
    """Checks state that comes from a checkpoint or that the user has edited."""
    for name in (*names.counters, *names.moments, COMPENSATION):
        if name not in entry:
            if name in (COMPENSATION, *names.optional):
                continue
            raise ValueError(
                f"{owner}: the state of parameter {position} has no {name!r}, only "
                f"{list(entry)}. Is it from another optimizer?"
            )
        value = entry[name]
        where = f"{owner}: state {name!r} of parameter {position}"
        if name in names.counters:
            if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)):
                raise ValueError(f"{where} must be one number, got {value!r}")
        elif not isinstance(value, Tensor) or value.is_complex() != param.is_complex():
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{where} is {found}, but the parameter has dtype {param.dtype}")
        elif value.shape != param.shape:
            raise ValueError(
                f"{where} has shape {list(value.shape)}, but the parameter has shape "
                f"{list(param.shape)}. Is it from another model?"
            )


class Store:
    """The packs of one optimizer. A parameter joins one when it first has a gradient."""

    def __init__(self, owner: str, names: StateNames) -> None:
        self.owner = owner
        self.names = names
        self.placed: list[Placed] = []
        self.positions: set[int] = set()
        """Of the parameters that have state."""
        self._packed: list[Tensor] = []  # Without DTensors, whose shards each step reads anew.
        self._empty: list[Tensor] = []  # Of those, the ones whose address shows no cast.
        self.has_shards = False
        self._stateless: list[Tensor] = []
        self._buffers: dict[int, Buffer] = {}  # By their storages.
        self._objects: list[object] = []
        self._numbers: list[int] | None = None

    def _names_for(self, group: Group, entry: dict[str, Any] | None) -> StateNames:
        return self.names

    def _observe(self, state: State, groups: list[Group]) -> tuple[list[object], list[Any]]:
        """What any edit by the user would change. This runs every step, so it avoids Python loops.

        `get_referents` lists the values of all state dicts in one call. Assigning to a state
        tensor's `.data` keeps the object, but releases its hold on the buffer. Counting the
        holders costs far less than asking each view for its address.
        """
        params = all_params(groups)
        numbers: list[Any] = [len(group["params"]) for group in groups]
        numbers += map(torch._C._storage_Use_Count, self._buffers)
        numbers += map(Tensor.data_ptr, self._packed)
        numbers += map(form_of, self._empty)
        return [*params, *state, *gc.get_referents(*state.values())], numbers

    def is_current(self, state: State, groups: list[Group]) -> bool:
        objects, numbers = self._observe(state, groups)
        return (
            numbers == self._numbers
            and len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and not [param for param in self._stateless if param.grad is not None]
        )

    def refresh(self, state: State, groups: list[Group], *, start: bool = True) -> None:
        """Packs whatever state is not packed, and points `state` at the result.

        With `start`, a parameter that has a gradient and no state gets zero state.
        """
        params = all_params(groups)
        group_at = [index for index, group in enumerate(groups) for _ in group["params"]]
        names = [
            self._names_for(groups[at], state.get(p))
            for at, p in zip(group_at, params, strict=True)
        ]
        unplaced = {id(params[position]): position for position in first_positions(params)}

        # Intact packs stay where they are: a captured graph may hold their addresses.
        intact = []
        for pack, _, _ in self.placed:
            positions = [unplaced[id(param)] for param in pack.params if id(param) in unplaced]
            fits = all(names[i] == pack.names for i in positions)
            if len(positions) == len(pack.params) and fits and pack.is_intact(state):
                intact.append((pack, positions))
                for param in pack.params:
                    del unplaced[id(param)]

        stateless = []
        waiting = defaultdict(list)
        for position in unplaced.values():
            param = params[position]
            if state.get(param):
                check_entry(self.owner, names[position], state[param], param, position)
            elif param.grad is None or not start:
                stateless.append(param)
                continue
            apart = position if names[position].alone else None
            kind = names[position], param.device, param.dtype, sharding_of(param), apart
            waiting[kind].append(position)
        fresh = [
            (self._pack(names[positions[0]], [params[i] for i in positions], state), positions)
            for positions in waiting.values()
        ]

        # Nothing has changed up to here, so an error above loses nothing.
        for pack, _ in fresh:
            for param, entry in zip(pack.params, pack.entries, strict=True):
                for name in (COMPENSATION, *pack.names.optional):
                    state[param].pop(name, None)
                state[param].update(entry)
        # The op checks the first call's arguments before it writes. Python must check the others'.
        self.placed = [
            Placed(pack, positions, once_if_alike([group_at[i] for i in positions]))
            for pack, positions in sorted(intact + fresh, key=lambda item: -len(item[1]))
        ]
        packs = [pack for pack, _, _ in self.placed]
        self.positions = {i for placed in self.placed for i in placed.positions}
        self._packed = [param for pack in packs if not pack.sharded for param in pack.params]
        self._empty = [param for param in self._packed if param.numel() == 0]
        self.has_shards = any(pack.sharded for pack in packs)
        self._stateless = stateless
        self._buffers = {own.storage._cdata: own for pack in packs for own in pack.memory}
        self._objects, self._numbers = self._observe(state, groups)

    def savable(self, state: Mapping[Any, Any]) -> dict[Any, Any]:
        """The same state in the same memory, with no tensor that shows a whole buffer."""

        def apart(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                return value
            buffer = self._buffers.get(local(value).untyped_storage()._cdata)
            return value if buffer is None else wrapped(buffer.part(local(value)), value)

        return {
            key: {name: apart(value) for name, value in entry.items()}
            if isinstance(entry, dict)  # Hooks add others.
            else entry
            for key, entry in state.items()
        }

    def _pack(self, names: StateNames, params: list[Tensor], state: State) -> Pack:
        require_state_can_start(self.owner)
        # State made under inference mode could not be loaded into or edited outside it.
        with torch.inference_mode(False):
            return Pack(names, params, [state.get(param, {}) for param in params])
