"""A run on a batch of independent problems, which share their evaluations and nothing else."""

import math
from typing import Any

import torch
from torch import Tensor

from .._lbfgs_solver import Loss, Report
from .evaluation import losses_of
from .result import CONVERGED, STATUSES, Result, Statuses
from .run import Run


def empty_result(x0: Tensor) -> Result:
    numbers = x0.new_empty(0, dtype=torch.float64)
    counts = numbers.long()
    return Result(
        x0.detach().clone(),
        numbers,
        numbers,
        counts,
        counts,
        counts.bool(),
        Statuses(counts, STATUSES),
    )


class BatchRun(Run):
    """Its one parameter has a row for each problem."""

    def unfinished(self) -> int:
        return int((self._solver.field("status") == 0).sum())

    def result(self) -> Result:
        fields = self._solver.tensors["machine"][:, : Report._fields.index("searches")].T
        status, loss, grad_norm, iterations, evaluations = fields.clone(
            memory_format=torch.contiguous_format
        )
        unknown = status == STATUSES.index("non_finite_start")
        return Result(
            self._accepted_points(),
            loss.masked_fill_(unknown, math.nan),
            grad_norm.masked_fill_(unknown, math.nan),
            iterations.long(),
            evaluations.long(),
            (status > 0) & (status <= len(CONVERGED)),
            Statuses(status, [self._status or STATUSES[0], *STATUSES[1:]]),
        )

    def _accepted_points(self) -> Tensor:
        """While some problems have accepted their trial, others are in the middle of a search."""
        points = self._params[0].detach().clone()
        if self._callback is not None:
            self._solver.copy_accepted([points])
        return points

    def _loss_of(self, returned: Any) -> Loss:
        return losses_of(returned, self._device)

    def _require_finite_start(self, report: Report, loss: Any) -> None:
        """A problem that cannot start gets a status, and the others go on."""

    def _iterations(self, report: Report) -> float:
        return float(self._solver.field("iterations").sum())
