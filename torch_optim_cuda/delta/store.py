"""The previous gradient of each parameter, as a dense tensor or as the factors that it came in."""

from itertools import product, zip_longest
from typing import Any

import torch
from torch import Tensor

from .._optimizer import Group, State, all_params
from .._pack import StateNames
from .._store import Store
from .._tensors import STATE_DTYPE
from .gradient import Factors, most_rows

Entry = dict[str, Any]
PREVIOUS, ROWS = "previous_grad", "previous_rows"
FACTORS = ("previous_output_grads", "previous_inputs")
DENSE = StateNames(counters=(), moments=(PREVIOUS,))
_FACTORED = StateNames(counters=(ROWS,), moments=(), alone=True)


def is_factored(entry: Entry | None) -> bool:
    return entry is not None and ROWS in entry


def keep_as_factors(entry: Entry, param: Tensor, factors: Factors | None = None) -> None:
    """Their room is fixed, so that a captured graph stays right when the batch size changes."""
    with torch.inference_mode(False):
        rooms = [param.detach().new_zeros(most_rows(*param.shape), size) for size in param.shape]
    for room, part in zip(rooms, factors or (), strict=False):
        room[: len(part)] = part
    entry.pop(PREVIOUS, None)
    entry.update(zip(FACTORS, rooms, strict=True), **{ROWS: len(factors.inputs) if factors else 0})


def keep_dense(entry: Entry) -> None:
    if PREVIOUS not in entry:  # The user's own comes first.
        parts = (entry[name][: int(entry[ROWS])] for name in FACTORS)
        entry[PREVIOUS] = Factors(*(part.to(STATE_DTYPE[part.dtype]) for part in parts)).product()
    for name in (ROWS, *FACTORS):
        del entry[name]


class DeltaStore(Store):
    def _names_for(self, group: Group, entry: Entry | None) -> StateNames:
        return _FACTORED if is_factored(entry) else DENSE

    def refresh(self, state: State, groups: list[Group], *, start: bool = True) -> None:
        """Without `start` the state is a checkpoint's, and is copied."""
        params = dict(enumerate(all_params(groups)))
        factored = {at: param for at, param in params.items() if is_factored(state.get(param))}
        for position, param in factored.items():
            self._check(state[param], param, position, loaded=not start)
        with torch.inference_mode(False):
            for param, name in product(factored.values(), FACTORS):
                moved = state[param][name].detach().to(param.device, param.dtype, copy=not start)
                state[param][name] = moved.contiguous()
        super().refresh(state, groups, start=start)

    def _check(self, entry: Entry, param: Tensor, position: int, *, loaded: bool) -> None:
        room = most_rows(*param.shape) if param.dim() == 2 else -1
        for name, size in zip_longest(FACTORS, param.shape[:2]):
            value = entry.get(name)
            if not isinstance(value, Tensor) or value.shape != (room, size):
                found = (
                    f"has shape {list(value.shape)}"
                    if isinstance(value, Tensor)
                    else f"is {value!r}"
                )
                raise ValueError(
                    f"{self.owner}: state {name!r} of parameter {position} {found}, which does not "
                    f"fit its shape {list(param.shape)}. Is it from another model?"
                )
        if loaded and torch.as_tensor(entry[ROWS]).flatten().tolist() not in [
            [n] for n in range(room + 1)
        ]:
            raise ValueError(
                f"{self.owner}: state {ROWS!r} of parameter {position} must be a whole number from "
                f"0 to {room}, got {entry[ROWS]!r}"
            )
