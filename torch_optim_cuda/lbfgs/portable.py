"""L-BFGS's state in the form that distributed checkpoint needs.

Each parameter's entry has its own columns of the vectors and of the history, shaped and sharded
like it. The history has `history_size` slots, filled or not, so no shape depends on the run. The
first entry also has what the parameters share. Frozen ones have none, since torch drops it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._distributed.shards import local, part, savable, whole, wrapped
from .._optimizer import Group, State
from . import state as flat
from .state import COUNTS, Entry

_OWN = ("own_vectors", "own_history")
_SHARED = (*COUNTS, "capacity", "machine", "gram", "scales")


def announce(state: State, params: Sequence[Tensor]) -> None:
    """From a flattened checkpoint torch takes only the keys that it finds in `state`."""
    for number, (param, _) in enumerate(_trained(params)):
        for name in _OWN + (_SHARED if number == 0 else ()):
            state[param].setdefault(name, 0 if name in COUNTS else None)


def _entries_in(state: State) -> Iterator[Entry]:
    return (entry for entry in state.values() if isinstance(entry, dict))  # Hooks add others.


def is_portable(state: State) -> bool:
    return any(entry.get(_OWN[0]) is not None for entry in _entries_in(state))


def _trained(params: Sequence[Tensor]) -> Iterator[tuple[Tensor, slice]]:
    return ((param, columns) for param, columns in flat.columns_of(params) if param.requires_grad)


def _shaped(columns: Tensor, param: Tensor) -> Tensor:
    """A view. The two parts of a complex number become a dimension before the parameter's."""
    leading, shape = columns.shape[:-1], local(param).shape
    if param.is_complex():
        return columns.view(*leading, *shape, 2).movedim(-1, len(leading))
    return columns.view(*leading, *shape)


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def entries(entry: Entry, params: Sequence[Tensor], group: Group) -> dict[Tensor, Entry]:
    """Views of the flat `entry`, if its history is one full part, and else copies."""
    solver = flat.current(entry, params) or flat.create(params, 1, group)
    tensors, slots = solver.tensors, max(group["history_size"], solver.capacity)
    result: dict[Tensor, Entry] = {}
    for param, columns in _trained(params):
        parts = [_shaped(part[..., columns], param) for part in tensors["history"]]
        history = parts[0] if len(parts) == 1 else torch.cat(parts)
        own = (
            _shaped(tensors["vectors"][:, columns], param),
            _padded(history, (slots, *history.shape[1:])),
        )
        result[param] = {
            name: savable(wrapped(value, param)) for name, value in zip(_OWN, own, strict=True)
        }
    if result:
        numbers = {name: entry.get(name, 0) for name in COUNTS} | {"capacity": solver.capacity}
        next(iter(result.values())).update(
            # Where the entry's key is an integer, torch loads a plain number under another key.
            {name: torch.tensor(number, device="cpu") for name, number in numbers.items()},
            machine=tensors["machine"],
            gram=_padded(tensors["gram"], (2, slots, slots)),
            scales=_padded(tensors["scales"], (slots, 2)),
        )
    return result


def loaded(saved: State, params: Sequence[Tensor], group: Group) -> Entry:
    """A checked copy, as the flat entry."""
    shared: Entry = next((e for e in _entries_in(saved) if e.get("capacity") is not None), {})
    if missing := [name for name in _SHARED if shared.get(name) is None]:
        raise ValueError(f"LBFGS: the checkpoint's state has no {missing[0]!r}")
    capacity = int(shared["capacity"])
    solver = flat.create(params, capacity, group)
    tensors = solver.tensors
    for name in ("machine", "gram", "scales"):
        _copy(tensors[name], whole(shared[name]), name, leading=tensors[name].dim())
    for position, (param, columns) in enumerate(flat.columns_of(params)):
        entry = saved.get(param, {})
        if not param.requires_grad and entry.get(_OWN[0]) is None:
            continue
        for name, target in zip(_OWN, (tensors["vectors"], tensors["history"][0]), strict=True):
            value = entry.get(name)
            if (
                not isinstance(value, Tensor)
                or value.shape[value.dim() - param.dim() :] != param.shape
            ):
                raise ValueError(
                    f"LBFGS: the checkpoint has no {name!r} for parameter {position}, of shape "
                    f"{list(param.shape)}. Is it from another model?"
                )
            _copy(_shaped(target[..., columns], param), part(value, param), name, leading=1)
    return {name: int(shared[name]) for name in COUNTS} | tensors


def _copy(target: Tensor, source: Any, name: str, *, leading: int) -> None:
    """Leaves out the padding in the first dimensions."""
    filled = source[tuple(map(slice, target.shape[:leading]))]
    if filled.shape != target.shape:
        raise ValueError(
            f"LBFGS: the checkpoint's {name!r} does not fit shape {list(target.shape)}"
        )
    target.copy_(filled)
