"""Who is calling, for the few cases in which torch does not say."""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames() -> Iterator[FrameType]:
    """From the caller's outwards."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame
