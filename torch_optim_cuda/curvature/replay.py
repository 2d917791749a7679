"""Lets a closure run several times from the same random state and the same module buffers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._distributed.shards import local
from .._frames import frames
from .._modules import noticing
from .._optimizer import Closure
from .._random_state import RandomState
from .._tensors import STATE_DTYPE

# It mirrors the state of DDP's reducer, which cannot be rewound.
_NOT_REWOUND = "_static_graph_delay_allreduce_enqueued"
# In elements. A larger one is as a rule a data set or a table, too dear to copy for each step.
_LARGEST_ATTRIBUTE = 2**16
_ATTRIBUTE_DTYPES = {*STATE_DTYPE, torch.int64, torch.int32, torch.bool}


def _can_change(buffer: Tensor) -> bool:
    if is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_inference() or buffer.is_meta:
        return False
    if buffer.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(buffer):
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


class Replay:
    """Remembers the world as it was before the closure changed it."""

    def __init__(self, params: list[Tensor]) -> None:
        self._random_state = RandomState(params)
        self._trained = [param for param in params if param.requires_grad]
        self._seen = set(map(id, self._trained))
        self._memories: list[tuple[Tensor, Tensor]] = []
        self._attributes: list[tuple[Tensor, int, Tensor]] = []
        self._bindings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._copies: list[tuple[list[Tensor], list[Tensor]]] = []
        self._other_grads: list[tuple[Tensor, Tensor | None]] = []

    def watch(self, item: Tensor | nn.Module) -> None:
        if id(item) in self._seen:
            return
        buffers: list[Tensor | None] = []
        waiting: list[nn.Module | None] = []
        if isinstance(item, nn.Module):
            waiting.append(item)
        elif item.requires_grad:
            self._keep_gradient(item)
        else:
            buffers.append(item)
        # functional_call lends a module other tensors, which must not be bound to it again later.
        rebind = not any(frame.f_code.co_name == "_functional_call" for frame in frames())
        while waiting:
            module = waiting.pop()
            if module is None or not self._is_new(module):
                continue
            waiting += module._modules.values()
            buffers += module._buffers.values()
            if rebind and "_initialize_hook" not in vars(module):  # A lazy one must keep its sizes.
                # Plain attributes too: one may say how far a buffer has been filled.
                for names in (vars(module), module._buffers):
                    self._bindings.append((names, dict(names.items())))
            for param in module._parameters.values():
                if param is not None and param.requires_grad:
                    self._keep_gradient(param)
                elif type(param) is nn.Parameter and _can_change(param):
                    self._memories.append((param, param.data))
            for value in vars(module).values():
                if type(value) is Tensor:
                    self._keep_attribute(value)
        self._copy([b for b in buffers if b is not None and self._needs_copy(b)])

    def _keep_gradient(self, param: Tensor) -> None:
        """Another optimizer's parameter must not collect the gradient of an extra pass."""
        if self._is_new(param) and param.is_leaf:
            self._other_grads.append((param, param.grad))
            param.grad = None if param.grad is None else param.grad.detach().clone()

    def _keep_attribute(self, tensor: Tensor) -> None:
        small = tensor.numel() <= _LARGEST_ATTRIBUTE and not tensor.requires_grad
        if small and tensor.dtype in _ATTRIBUTE_DTYPES and self._needs_copy(tensor):
            self._memories.append((tensor, tensor.data))
            self._attributes.append((tensor, tensor._version, tensor.clone()))

    def _needs_copy(self, tensor: Tensor) -> bool:
        """Not if it is a view of trained weights, which may be perturbed at this moment."""
        if not (self._is_new(tensor) and _can_change(tensor)):
            return False
        own = local(tensor)
        return not any(
            -own.nbytes < own.data_ptr() - weight.data_ptr() < weight.nbytes
            for weight in self._trained_by_storage.get(own.untyped_storage(), ())
        )

    @cached_property
    def _trained_by_storage(self) -> dict[torch.UntypedStorage, list[Tensor]]:
        found = defaultdict(list)
        for weight in map(local, self._trained):
            found[weight.untyped_storage()].append(weight)
        return found

    def _is_new(self, item: object) -> bool:
        new = id(item) not in self._seen
        self._seen.add(id(item))
        return new

    def _copy(self, buffers: list[Tensor]) -> None:
        alike = defaultdict(list)
        for buffer in map(local, buffers):
            # Through .data, so that the rewind does not invalidate a graph that saved the buffer.
            self._memories.append((buffer, memory := buffer.data))
            alike[buffer.device, buffer.dtype].append(memory)
        for originals in alike.values():
            copies = list(map(torch.empty_like, originals))
            torch._foreach_copy_(copies, originals)
            self._copies.append((originals, copies))

    def rewind(self) -> None:
        self._random_state.restore()
        for names, bound in self._bindings:
            for name in [name for name in names.keys() if name not in bound]:  # noqa: SIM118
                del names[name]
            for name, value in bound.items():
                if name != _NOT_REWOUND:
                    names[name] = value
        for tensor, memory in self._memories:  # After an assignment to .data, or a resize.
            if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
                tensor.data = memory
        for tensor, version, copy in self._attributes:
            if tensor._version != version:
                tensor.data.copy_(copy)
        for originals, copies in self._copies:
            torch._foreach_copy_(originals, copies)
        for param, grad in self._other_grads:
            param.grad = None if grad is None else grad.detach().clone()


@contextmanager
def replaying(
    closure: Closure, params: list[Tensor], buffers: Iterable[Tensor | nn.Module]
) -> Iterator[Replay]:
    """Watches every module that this thread runs, and rewinds if the block raises."""
    replay = Replay(params)
    # Setting the generator's state makes cuDNN's RNNs reseed their dropout, so every pass needs it.
    replay.rewind()
    for item in buffers:
        replay.watch(item)
    try:
        with noticing(closure, replay.watch):
            yield replay
    except BaseException:
        replay.rewind()
        raise
