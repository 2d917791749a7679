"""Gives a trainer's step to `AdaHessian.accumulate`, so that only its last pass leaves a trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from ..adahessian import AdaHessian
from ._snapshot import Snapshot


def find_adahessian(optimizer: object) -> AdaHessian | None:
    """Unwraps before it tests, since Lightning's wrapper derives from its optimizer's class."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, AdaHessian) else None


def refuse(strategy: str) -> NoReturn:
    raise RuntimeError(
        f"AdaHessian cannot measure curvature under {strategy}. Use one device, or one process "
        "for each device with DDP or FSDP2."
    )


@contextmanager
def replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class Passes:
    """Of one micro-batch. The last is at the true parameters, but cannot be told in advance."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        """What each pass starts from."""
        self._calls: list[Callable[[], Any]] = []

    @contextmanager
    def deferring(self, *methods: tuple[object, str]) -> Iterator[None]:
        """Holds back the calls of these methods, and makes those of the last pass at the end."""
        with ExitStack() as stack:
            for owner, name in methods:
                record = partial(self._record, getattr(owner, name))
                stack.enter_context(replaced(owner, name, record))
            yield
        for call in self._calls:
            call()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._calls.append(partial(method, *args, **kwargs))

    def accumulate(self, optimizer: AdaHessian, model: nn.Module, step: Callable[[], Any]) -> Any:
        # The optimizer rewinds the modules that a closure names, even if they run compiled.
        return optimizer.accumulate(partial(lambda _: self.run(step), model))

    def run(self, step: Callable[[], Any]) -> Any:
        """One more pass, which replaces the earlier ones."""
        self._calls.clear()
        with self.snapshot.from_the_start():
            return step()
