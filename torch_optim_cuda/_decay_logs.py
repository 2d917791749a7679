"""The decay logs in Adadelta's state. Only a table that has taken an exact sparse step has one."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from . import functional
from ._optimizer import State
from ._tensors import require_state_can_start
from .functional._sparse_adadelta import CLOCK_ENTRIES

_LOG = "decay_log"

Entry = dict[str, Any]


def _has_log(entry: object) -> TypeGuard[Entry]:
    return isinstance(entry, dict) and _LOG in entry


def drop_logs(state_dict: dict[str, Any]) -> None:
    """Replaces entries rather than edit them, since they are the optimizer's own."""
    for key, entry in state_dict["state"].items():
        if _has_log(entry):
            state_dict["state"][key] = {name: entry[name] for name in entry if name != _LOG}


def copy_logs(state: State) -> None:
    """A checkpoint that was put together from `optimizer.state` has logs, and must keep its own."""
    for entry in filter(_has_log, state.values()):
        entry[_LOG] = entry[_LOG].clone()


class DecayLogs:
    """A log lies in `optimizer.state`, so it goes wherever the accumulators are copied or moved."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._entries: dict[int, Entry] = {}

    def find(self, state: State, params: Sequence[Tensor]) -> bool:
        """Notes the position of each parameter that has a log, and says whether any has."""
        entries = enumerate(map(state.get, params))
        self._entries = {position: entry for position, entry in entries if _has_log(entry)}
        for position, entry in self._entries.items():
            self._fit(position, entry)
        return bool(self._entries)

    def of(self, entry: Entry) -> Tensor:
        log: Tensor = entry[_LOG] if _LOG in entry else self._start(entry)
        return log

    def settle(self, positions: Sequence[int] | None = None) -> None:
        """Of the logs that were found, all or those of some parameters."""
        found = self._entries.keys()
        for position in found if positions is None else found & positions:
            entry = self._entries[position]
            functional.settle_adadelta([entry["square_avg"]], [entry["acc_delta"]], [entry[_LOG]])

    def _start(self, entry: Entry) -> Tensor:
        require_state_can_start(self._owner, "one step with a sparse gradient")
        # A log made under inference mode could not be edited outside it.
        with torch.inference_mode(False):
            log = entry[_LOG] = functional.new_decay_log(entry["square_avg"])
        return log

    def _fit(self, position: int, entry: Entry) -> None:
        """Has the log follow accumulators that the user has moved or resized."""
        log, table = entry[_LOG], entry["square_avg"]
        if log.shape == (len(table) + CLOCK_ENTRIES,) and log.dtype == torch.float64:
            entry[_LOG] = log.to(table.device)
        elif log.any():
            raise ValueError(
                f"{self._owner}: parameter {position} has {len(table)} rows, but its {_LOG!r} has "
                f"shape {list(log.shape)} and dtype {log.dtype}, so the decay that the rows have "
                "missed is unknown. Call optimizer.settle() before you resize or cast the state."
            )
        else:
            self._start(entry)
