"""Undoes the bookkeeping of a training step: what it appends, counts, or changes in its batch."""

import operator
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

# Entries or elements. A larger attribute is as a rule a data set, too dear to copy for each batch.
LARGEST_ATTRIBUTE = 1024

# The optimizer itself rewinds a module's parameters and buffers.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _content(container: Any) -> list[Any]:
    """A dict's is its keys and values in turn."""
    return list(chain(*container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, content: list[Any]) -> None:
    # Most have not changed, and some refuse to be written to.
    now = _content(container)
    if len(now) == len(content) and all(map(operator.is_, now, content)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(content[::2], content[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def _truncate(items: list[Any], length: int) -> None:
    del items[length:]


@torch.no_grad()
def _copy_back(tensor: Tensor, copy: Tensor) -> None:
    tensor.copy_(copy)


class Snapshot:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []
        self._seen: set[int] = set()
        self._unchanged: dict[int, tuple[Tensor, Tensor]] = {}

    def keep_batch(self, item: object) -> None:
        """All of it, to any depth."""
        if not self._keep(item) or isinstance(item, type):
            return
        if isinstance(item, UserDict) or (is_dataclass(item) and hasattr(item, "__dict__")):
            self.keep_batch(vars(item))
        elif is_dataclass(item):  # With slots. It may be frozen too.
            for name in (field.name for field in fields(item) if hasattr(item, field.name)):
                self._undo.append(partial(object.__setattr__, item, name, getattr(item, name)))
                self.keep_batch(getattr(item, name))
        if isinstance(item, (dict, list, tuple)):
            for part in item.values() if isinstance(item, dict) else item:
                self.keep_batch(part)

    def keep_attributes(self, owner: object, largest: float = LARGEST_ATTRIBUTE) -> None:
        self._keep(vars(owner))
        for name, value in vars(owner).items():
            if name not in _MODULE_INTERNALS:
                self._keep_attribute(value, largest)

    def _keep_attribute(self, value: object, largest: float) -> None:
        if isinstance(value, Tensor):
            if value.numel() <= largest:
                self._keep(value)
        elif isinstance(value, list) and len(value) > largest:
            self._undo.append(partial(_truncate, value, len(value)))
        elif isinstance(value, (list, deque)):
            self._keep(value)
        elif isinstance(value, (dict, set)) and len(value) <= largest and self._keep(value):
            for part in value.values() if isinstance(value, dict) else ():
                self._keep_attribute(part, largest)

    def _keep(self, item: object) -> bool:
        """The item's own content, without that of its parts. False if it was kept before."""
        if id(item) in self._seen:
            return False
        self._seen.add(id(item))
        if isinstance(item, Tensor):
            if not item.requires_grad and not item.is_inference():
                self._unchanged[id(item)] = item, item.clone()
        elif isinstance(item, (dict, list, deque, set)):
            self._undo.append(partial(_refill, item, _content(item)))
        return True

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """Undoes what earlier blocks have done."""
        for undo in self._undo:
            undo()
        versions = {key: tensor._version for key, (tensor, _) in self._unchanged.items()}
        try:
            yield
        finally:
            # A change between blocks must stay: a kept state_dict moves with the parameters.
            for key, version in versions.items():
                if self._unchanged[key][0]._version != version:
                    self._undo.append(partial(_copy_back, *self._unchanged.pop(key)))
