"""The decay logs in Adadelta's state. Only a table that has taken an exact sparse step has one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import functional
from ._tensors import is_capturing

DECAY_LOG = "decay_log"

Entry = dict[str, Any]


def has_log(entry: object) -> bool:
    return isinstance(entry, dict) and DECAY_LOG in entry


def without_log(entry: Entry) -> Entry:
    return {name: value for name, value in entry.items() if name != DECAY_LOG}


def start_log(owner: str, entry: Entry) -> None:
    if is_capturing():
        raise RuntimeError(
            f"{owner}: state cannot be created while a CUDA graph is captured, because every "
            "replay would reset it. Run one step with a sparse gradient before the capture."
        )
    # A log made under inference mode could not be edited outside it.
    with torch.inference_mode(False):
        entry[DECAY_LOG] = functional.new_decay_log(entry["square_avg"])


def fit_log(owner: str, entry: Entry) -> None:
    """Has the log follow accumulators that the user has moved or resized."""
    log: Tensor = entry[DECAY_LOG]
    table = entry["square_avg"]
    if log.shape == (len(table) + 1,) and log.dtype == torch.float64:
        entry[DECAY_LOG] = log.to(table.device)
    elif log.any():
        raise ValueError(
            f"{owner}: the state of a table of {len(table)} rows has a {DECAY_LOG!r} of shape "
            f"{list(log.shape)} and dtype {log.dtype}, so the decay that its rows have missed is "
            "unknown. Call optimizer.settle() before you resize or cast the state."
        )
    else:
        start_log(owner, entry)


def settle(entries: Iterable[Entry]) -> None:
    for entry in entries:
        functional.settle_adadelta([entry["square_avg"]], [entry["acc_delta"]], [entry[DECAY_LOG]])
