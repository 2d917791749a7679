"""Saves the global random generators, so that a closure can draw the same numbers again."""

import copy
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Saved(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    state: Any


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return all(_same(value, second[name]) for name, value in first.items())
    equal = first == second
    return equal if isinstance(equal, bool) else bool(equal.all())


class RandomState:
    """Of torch on the CPU and on the parameters' GPUs, of Python, and of NumPy if it is loaded."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            devices = {*map(Tensor.get_device, params), torch.cuda.current_device()} - {-1}
            generators += [torch.cuda.default_generators[index] for index in devices]
        accessors: list[tuple[Any, Any]] = [(item.get_state, item.set_state) for item in generators]
        accessors.append((random.getstate, random.setstate))
        if numpy_random := sys.modules.get("numpy.random"):
            accessors.append(
                (partial(numpy_random.get_state, legacy=False), numpy_random.set_state)
            )
        self._saved = [_Saved(get, put, get()) for get, put in accessors]

    def forget_unused(self) -> None:
        """Makes `restore` cheap, by dropping the generators that have not been drawn from."""
        self._saved = [saved for saved in self._saved if not _same(saved.state, saved.get())]

    def now(self) -> "RandomState":
        """The present state of the same generators."""
        other = copy.copy(self)
        other._saved = [saved._replace(state=saved.get()) for saved in self._saved]
        return other

    def restore(self) -> None:
        for saved in self._saved:
            saved.set(saved.state)
