"""How an L-BFGS run stands, or why it has stopped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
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
CONVERGED = STATUSES[1:5]


class Statuses(Sequence[str]):
    """Reads like a list of names, which would take longer to build than some solves take.

    Like a tensor, it can be indexed with a mask, and compared with a name to give one.
    """

    def __init__(self, codes: Tensor, names: Sequence[str]) -> None:
        self._codes, self._names = codes, names

    @cached_property
    def _list(self) -> list[str]:
        return [self._names[code] for code in self._codes.long().tolist()]

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Tensor) and index.dim() > 0:
            return Statuses(self._codes[index.to(self._codes.device)], self._names)
        return self._list[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._list)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool((self == name).any())

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return self._codes == (self._names.index(other) if other in self._names else -1)
        return self._list == (other._list if isinstance(other, Statuses) else other)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __repr__(self) -> str:
        return repr(self._list)


@dataclass(frozen=True, repr=False)
class Result:
    """For a batch, each field is a tensor over the problems, and `status` a sequence."""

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
