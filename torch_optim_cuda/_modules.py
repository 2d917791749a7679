"""Finds the modules that a closure runs."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ._optimizer import Closure

# torch warns that a global hook also fires for a compiled module's wrapper, which is what we want.
_COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"
_running = threading.local()
_HOOK_KEY = -1
_hook_lock = threading.Lock()
_hook_users: list[None] = []


def _notice_module(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for observe in getattr(_running, "observers", ()):
            observe(module)


@contextmanager
def _global_hook() -> Iterator[None]:
    """torch's own registration takes a new key each time, which would recompile every model."""
    hooks: Any = nn.modules.module._global_forward_pre_hooks
    with _hook_lock:
        _hook_users.append(None)
        hooks[_HOOK_KEY] = _notice_module
    try:
        yield
    finally:
        with _hook_lock:
            _hook_users.pop()
            if not _hook_users:
                del hooks[_HOOK_KEY]


def _named_modules(closure: Closure) -> list[nn.Module]:
    """The modules that the closure's code names. Hooks miss those that run compiled."""
    found = [getattr(closure, "__self__", None)]
    if isinstance(closure, partial):
        found += [*closure.args, *closure.keywords.values(), *_named_modules(closure.func)]
    if code := getattr(closure, "__code__", None):
        found += map(closure.__globals__.get, code.co_names)
        for cell in closure.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # A variable that the closure has yet to assign.
                continue
        for owner in tuple(found):  # As in self.model or trainer.model.
            attributes = getattr(owner, "__dict__", None)
            if type(attributes) is dict:
                found += map(attributes.get, code.co_names)
    return [value for value in found if isinstance(value, nn.Module)]


@contextmanager
def noticing(closure: Closure, observe: Callable[[nn.Module], None]) -> Iterator[None]:
    """Shows `observe` the modules that the closure names, and each that this thread calls."""
    if not any(entry[1] and entry[1].pattern == _COMPILE_WARNING for entry in warnings.filters):
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
    for module in _named_modules(closure):
        observe(module)
    outer = getattr(_running, "observers", ())
    _running.observers = (*outer, observe)
    try:
        with _global_hook():
            yield
    finally:
        _running.observers = outer
