from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .. import _ops

SparseDecay = Literal["exact", "lazy"]
CLOCK_ENTRIES = 2  # Of a decay log, after those of the rows.

_step = _ops.in_place("sparse_adadelta_")
_settle = _ops.in_place("settle_adadelta_")
_check_lookups = torch.ops.torch_optim_cuda.check_lookups.default


def sparse_adadelta(
    params: Sequence[Tensor],
    indices: Sequence[Tensor],
    grads: Sequence[Tensor],
    square_avgs: Sequence[Tensor],
    acc_deltas: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    decay_logs: Sequence[Tensor] = (),
    *,
    counts: Sequence[Tensor] = (),
    lr: float | Tensor = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    maximize: bool = False,
    sparse_decay: SparseDecay = "exact",
    compensations: Sequence[Tensor] = (),
) -> None:
    """One step of `Adadelta` on the rows of each table that its indices name.

    For a table in `params`, `indices` has an int32 or int64 vector, in which -1 is padding.
    `grads` has one row for each index, and `counts`, if given, an integer that divides that row.
    Rows with the same index are then summed.

    An "exact" step needs a `new_decay_log` for each table, which records the decay that untouched
    rows have missed. Call `settle_adadelta` before anything else uses the accumulators. A "lazy"
    step takes no logs, and leaves untouched rows as they are.

    An index out of range, or a count below 1, changes nothing. On the CPU it raises at once. On
    CUDA, the next sparse step or `check_lookups` raises, once the GPU has come that far.

    >>> table = torch.ones(3, 2)
    >>> state = [torch.zeros(3, 2)], [torch.zeros(3, 2)], [torch.zeros(())], [new_decay_log(table)]
    >>> sparse_adadelta([table], [torch.tensor([2, -1, 2])], [torch.ones(3, 2)], *state)
    >>> table[:, 0]
    tensor([1.0000, 1.0000, 0.9968])
    """
    if sparse_decay not in ("exact", "lazy"):
        raise ValueError(
            f"sparse_adadelta: sparse_decay must be 'exact' or 'lazy', got {sparse_decay!r}"
        )
    _step(
        params,
        indices,
        grads,
        counts,
        square_avgs,
        acc_deltas,
        compensations,
        state_steps,
        decay_logs,
        *_ops.scheduled(lr, params),
        rho,
        eps,
        weight_decay,
        maximize,
        sparse_decay == "lazy",
    )


def new_decay_log(table: Tensor) -> Tensor:
    """The log of a table whose accumulators are up to date: a float64 zero a row, and two more."""
    return table.new_zeros(len(table) + CLOCK_ENTRIES, dtype=torch.float64)


def settle_adadelta(
    square_avgs: Sequence[Tensor], acc_deltas: Sequence[Tensor], decay_logs: Sequence[Tensor]
) -> None:
    """Applies the decay that rows have missed, so that the accumulators are the dense ones."""
    _settle(square_avgs, acc_deltas, decay_logs)


def check_lookups(params: Sequence[Tensor], indices: Sequence[Tensor]) -> None:
    """Raises what `sparse_adadelta` would for these indices, without a step.

    On CUDA that is the fault of an earlier step which the GPU has finished. Replays of a CUDA graph
    cannot raise, so call this now and then between them.
    """
    if params:
        _check_lookups(params, indices)
