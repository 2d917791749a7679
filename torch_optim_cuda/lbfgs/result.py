"""How an L-BFGS run stands, or why it has stopped."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# In the order of Status in csrc/rules/lbfgs/machine.h. The last one is Python's own.
STATUSES = (
    "running",
    "small_gradient",
    "small_step",
    "small_change",
    "precision_limit",
    "max_iter",
    "max_eval",
    "line_search_failed",
    "non_finite_start",
    "stopped_by_callback",
)
CONVERGED = frozenset({"small_gradient", "small_step", "small_change", "precision_limit"})


@dataclass(frozen=True, repr=False)
class Result:
    """For a batch, each field is a tensor with an entry for each problem, and `status` a list."""

    x: Any
    """From `minimize`, the point. From `LBFGS`, the list of the parameters themselves."""
    loss: Any
    """With the L1 penalty."""
    grad_norm: Any
    """The largest absolute entry of the gradient, less what a bound or the penalty holds back."""
    iterations: Any
    evaluations: Any
    converged: Any
    status: Any

    def __repr__(self) -> str:
        if isinstance(self.status, str):
            outcome = f"converged={self.converged}, status={self.status!r}"
        else:
            counts = ", ".join(f"{n} {name}" for name, n in Counter(self.status).most_common())
            outcome = (
                f"converged={int(self.converged.sum())} of {len(self.status)}, status=({counts})"
            )
        formats = {"loss": ".6g", "grad_norm": ".2g", "iterations": "d", "evaluations": "d"}
        figures = (f"{name}={_span(getattr(self, name), spec)}" for name, spec in formats.items())
        return f"Result({outcome}, {', '.join(figures)})"


def _span(value: Any, spec: str) -> str:
    if not isinstance(value, Tensor):
        return format(value, spec)
    known = value[~value.isnan()]
    return f"{known.min().item():{spec}} to {known.max().item():{spec}}" if len(known) else "nan"
