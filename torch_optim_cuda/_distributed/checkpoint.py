"""torch.distributed.checkpoint reads into the tensors of a `state_dict` that it is handed.

So it needs keys and shapes that do not depend on how far a run has come.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._frames import frames
from .ranks import Ranks
from .shards import local


def is_calling() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
        for frame in frames()
    )


def has_no_rate(groups: Sequence[dict[str, Any]]) -> bool:
    return all(group["lr"] == 0 for group in groups)


def asks_for_state(groups: Sequence[dict[str, Any]], params: Sequence[Tensor]) -> bool:
    """Whether a first step is the one, with no rate and zero gradients, that only creates state."""
    grads = (local(param.grad) for param in params if param.grad is not None)
    return has_no_rate(groups) and not Ranks.of(params).any(any(map(Tensor.any, grads)))
