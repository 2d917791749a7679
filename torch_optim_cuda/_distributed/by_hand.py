"""Notices gradients that the program itself averages over the ranks, without DDP or FSDP2."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._autograd import first_hook
from .ranks import world_size


def _collectives() -> int:
    """How many this rank has started."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    counting = (g for g, (backend, _) in groups.items() if "gloo" in backend or "nccl" in backend)
    return sum(group._get_sequence_number_for_group() for group in counting)


def _signs(grad: Tensor) -> Tensor:
    return grad.detach().to_dense().real.sign().to(torch.int8)


def _note(delivered: dict[int, tuple[Tensor, int]], param: Any) -> None:
    if param.grad is not None:
        delivered[id(param)] = _signs(param.grad), _collectives()


class HandAveraging:
    """Watches from one step to the next, and sends nothing, since a rank may be working alone.

    The mark is a collective after backward, together with a gradient that has changed sign
    somewhere. Clipping and unscaling change no sign, and a logged loss changes no gradient.
    """

    def __init__(self) -> None:
        self._delivered: dict[int, tuple[Tensor, int]] = {}
        self._unhook: Any = None
        self._cleared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return HandAveraging, ()  # A copy's parameters have no hooks.

    def is_noticed(self, params: Sequence[Tensor]) -> bool:
        if self._cleared or world_size() < 2:
            return False
        if self._unhook is None:
            hooks, note = ExitStack(), partial(_note, self._delivered)
            for param in (param for param in params if param.requires_grad):
                hooks.enter_context(first_hook(param, note, accumulated=True))
            self._unhook = weakref.finalize(self, hooks.close)
            return False
        now = _collectives()
        for param in params:
            if param.grad is not None and id(param) in self._delivered:
                signs, then = self._delivered[id(param)]
                if now != then and (signs * _signs(param.grad) < 0).any():
                    return True
        self._cleared = True
        self._delivered.clear()
        self._unhook()
        return False
