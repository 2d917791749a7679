"""Looks into a backward pass, and at the graph that a loss has left behind."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def graph_nodes(loss: object) -> Iterator[Any]:
    """A loss that is detached, or no tensor, has none."""
    return nodes_from(getattr(loss, "grad_fn", None))


def nodes_from(*roots: Any) -> Iterator[Any]:
    """Each autograd node once."""
    waiting = list(roots)
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node


def first_hook(
    param: Tensor, hook: Callable[[Tensor], Any], *, accumulated: bool = False
) -> RemovableHandle:
    """Ahead of the user's hooks. With `accumulated`, a post-accumulate hook."""
    register: Any = param.register_post_accumulate_grad_hook if accumulated else param.register_hook
    handle: RemovableHandle = register(hook)
    hooks: Any = handle.hooks_dict_ref()
    # The engine reads the plain dict's order, which `move_to_end` leaves alone.
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook. Queued twice, so as to run after DDP or FSDP2 has averaged the gradients."""
    if not torch.compiler.is_compiling():  # Compiled autograd takes no callbacks.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(callback))
