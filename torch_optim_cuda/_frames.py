"""Who is calling, for the few cases in which torch does not say."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")


def frames() -> Iterator[FrameType]:
    """From the caller's outwards."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def stepping(kind: type[_T]) -> _T | None:
    """The object of this kind whose `step` method is running."""
    for frame in frames():
        if frame.f_code.co_name == "step" and isinstance(found := frame.f_locals.get("self"), kind):
            return found
    return None
