"""Lets a closure run several times from the same random state and the same module buffers."""

import random
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._optimizer import Closure

# torch warns that a global hook also fires for a compiled module's wrapper, which is what we want.
_COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"
_running = threading.local()


def _notice_module(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling() and (replay := getattr(_running, "replay", None)):
        replay.watch(module)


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
    return [value for value in found if isinstance(value, nn.Module)]


def _save_random_state(params: list[Tensor]) -> list[Callable[[], object]]:
    restorers: list[Callable[[], object]] = [
        partial(torch.set_rng_state, torch.get_rng_state()),
        partial(random.setstate, random.getstate()),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        restorers.append(partial(numpy_random.set_state, numpy_random.get_state(legacy=False)))
    if torch.cuda.is_initialized():
        for index in {param.get_device() for param in params} - {-1} | {
            torch.cuda.current_device()
        }:
            generator = torch.cuda.default_generators[index]
            restorers.append(partial(generator.set_state, generator.get_state()))
    return restorers


def _can_change(buffer: Tensor) -> bool:
    if is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_inference() or buffer.is_meta:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


class Replay:
    """Remembers the world as it was before the closure changed it."""

    def __init__(self, params: list[Tensor]) -> None:
        self._random_state = _save_random_state(params)
        self._seen = set(map(id, params))
        self._bindings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._copies: list[tuple[list[Tensor], list[Tensor]]] = []
        self._other_grads: list[tuple[Tensor, Tensor | None]] = []

    def watch(self, item: Tensor | nn.Module) -> None:
        if id(item) in self._seen:
            return
        buffers: list[Tensor | None] = [item] if isinstance(item, Tensor) else []
        waiting: list[nn.Module | None] = [] if isinstance(item, Tensor) else [item]
        while waiting:
            module = waiting.pop()
            if module is None or not self._is_new(module):
                continue
            waiting += module._modules.values()
            if module._buffers:
                self._bindings.append((module._buffers, dict(module._buffers.items())))
                buffers += module._buffers.values()
            for param in module._parameters.values():
                # Another optimizer's parameter must not collect the gradient of an extra pass.
                if param is not None and self._is_new(param) and param.requires_grad:
                    self._other_grads.append((param, param.grad))
                    param.grad = None if param.grad is None else param.grad.detach().clone()
        self._copy([b for b in buffers if b is not None and self._is_new(b) and _can_change(b)])

    def _is_new(self, item: object) -> bool:
        new = id(item) not in self._seen
        self._seen.add(id(item))
        return new

    def _copy(self, buffers: list[Tensor]) -> None:
        alike = defaultdict(list)
        for buffer in buffers:
            # Through .data, so that the rewind does not invalidate a graph that saved the buffer.
            alike[buffer.device, buffer.dtype].append(buffer.data)
        for originals in alike.values():
            copies = list(map(torch.empty_like, originals))
            torch._foreach_copy_(copies, originals)
            self._copies.append((originals, copies))

    def rewind(self) -> None:
        for restore in self._random_state:
            restore()
        for buffers, bound in self._bindings:
            for name, buffer in bound.items():
                buffers[name] = buffer
        for originals, copies in self._copies:
            torch._foreach_copy_(originals, copies)
        for param, grad in self._other_grads:
            param.grad = None if grad is None else grad.detach().clone()


@contextmanager
def replaying(
    closure: Closure, params: list[Tensor], buffers: Iterable[Tensor | nn.Module]
) -> Iterator[Replay]:
    """Watches every module that this thread runs, and rewinds if the block raises."""
    if not any(entry[1] and entry[1].pattern == _COMPILE_WARNING for entry in warnings.filters):
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
    replay = Replay(params)
    # Setting the generator's state makes cuDNN's RNNs reseed their dropout, so every pass needs it.
    replay.rewind()
    for item in (*buffers, *_named_modules(closure)):
        replay.watch(item)
    outer, _running.replay = getattr(_running, "replay", None), replay
    try:
        with nn.modules.module.register_module_forward_pre_hook(_notice_module):
            yield replay
    except BaseException:
        replay.rewind()
        raise
    finally:
        _running.replay = outer
