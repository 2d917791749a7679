"""The state of several parameters in flat buffers, one for each kind of state."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._buffer import Buffer
from ._distributed.shards import Parts, is_sharded, local, part, wrapped
from ._tensors import STATE_DTYPE

COMPENSATION = "compensation"
# Slots begin at multiples of this many elements, so that no two share a 128-byte cache line.
_ALIGNMENT = 32


class StateNames(NamedTuple):
    counters: tuple[str, ...]
    """One float32 number for each parameter."""
    moments: tuple[str, ...]
    """Tensors of the parameter's shape."""
    optional: tuple[str, ...] = ()
    """Moments that a group may start or stop needing. Each starts from zero."""
    alone: bool = False
    """Whether each parameter has a pack to itself."""


class Sharded(NamedTuple):
    """What a pack of DTensors remembers from step to step."""

    grads: Parts
    hessians: Parts
    crossing: dict[Any, set[int]]
    """For each value of an option, the rows whose step then needs other ranks."""


# All in which a gradient must agree with its parameter.
form_of = attrgetter("shape", "dtype", "device", "layout")


def _signature(param: Tensor) -> tuple[Any, ...]:
    shard = local(param)
    return id(param), shard.shape, shard.stride(), shard.dtype, shard.device


class Pack:
    """Holds the state of parameters that have one device, one dtype and one way of sharding.

    `entries` has each parameter's state as views of the buffers, for `optimizer.state`. It starts
    as a copy of `initial`, and as zero where that has nothing.
    """

    def __init__(
        self, names: StateNames, params: list[Tensor], initial: Sequence[Mapping[str, Any]]
    ) -> None:
        self.names = names
        self.params = params
        self.sharded = Sharded(Parts(), Parts(), {}) if is_sharded(params[0]) else None
        self.forms = [form_of(local(param)) for param in params]
        self.checked_options: dict[int, dict[str, Any]] = defaultdict(dict)  # By group.
        self._signatures = [_signature(param) for param in params]
        dtype, device = STATE_DTYPE[params[0].dtype], params[0].device
        moments = names.moments + ((COMPENSATION,) if dtype != params[0].dtype else ())

        slots, size = [], 0
        for param in map(local, params):
            # State follows its parameter's order in memory, without any gaps that it has.
            slots.append((param.shape, torch.empty_like(param, device="meta").stride(), size))
            size += -(-param.numel() // _ALIGNMENT) * _ALIGNMENT
        rows = [[offset, len(shape), *shape, *strides] for shape, strides, offset in slots]
        width = max(map(len, rows))
        self.layout = torch.tensor([row + [0] * (width - len(row)) for row in rows], device="cpu")

        memory = {name: Buffer(len(params), torch.float32, device) for name in names.counters}
        memory |= {name: Buffer(size, dtype, device) for name in moments}
        self.memory = list(memory.values())
        self.buffers = {name: [own.flat] for name, own in memory.items()}
        self.buffers.setdefault(COMPENSATION, [])
        self.entries = [
            {name: memory[name].flat[row] for name in names.counters}
            | {name: wrapped(memory[name].flat.as_strided(*slot), param) for name in moments}
            for row, (param, slot) in enumerate(zip(params, slots, strict=True))
        ]

        with torch.no_grad():
            for entry, values in zip(self.entries, initial, strict=True):
                for name in entry.keys() & values.keys():
                    view, value = local(entry[name]), part(values[name], entry[name])
                    view.copy_(torch.as_tensor(value).reshape(view.shape))
        self._places = self._current_places()

    def _current_places(self) -> list[tuple[int, int]]:
        """Not addresses, since `share_memory_` moves a buffer together with its views."""
        views = [local(view) for entry in self.entries for view in entry.values()]
        return [(view.untyped_storage()._cdata, int(view.storage_offset())) for view in views]

    def is_intact(self, state: Mapping[Tensor, Mapping[str, Any]]) -> bool:
        """Whether the parameters are as they were, and `state` still shows the buffers."""
        return (
            self._signatures == [_signature(param) for param in self.params]
            and self._places == self._current_places()
            and all(
                state.get(param, {}).get(name) is view
                for param, entry in zip(self.params, self.entries, strict=True)
                for name, view in entry.items()
            )
        )
