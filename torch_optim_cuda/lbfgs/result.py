"""How an L-BFGS run stands, or why it has stopped."""

from dataclasses import dataclass, field
from typing import Any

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


@dataclass(frozen=True)
class Result:
    x: Any = field(repr=False)
    """The parameters themselves, not copies."""
    loss: float
    grad_norm: float
    """The largest absolute entry of the gradient."""
    iterations: int
    evaluations: int
    converged: bool
    status: str
