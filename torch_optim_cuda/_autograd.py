"""Reads the graph that a loss has left behind."""

from collections.abc import Iterator
from typing import Any


def graph_nodes(loss: object) -> Iterator[Any]:
    """Each autograd node once. A loss that is detached, or no tensor, has none."""
    waiting: list[Any] = [getattr(loss, "grad_fn", None)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            yield node
