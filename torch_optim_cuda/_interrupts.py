"""Holds Ctrl-C back around a finite difference, which must not leave the weights perturbed."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._frames import frames

_pressed: list[None] = []


def uninterrupted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Raises KeyboardInterrupt only after the call, or at a second press.

    A handler that the program has installed is left alone.
    """
    if (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        or threading.current_thread() is not threading.main_thread()
    ):
        return function(*args, **kwargs)
    try:
        signal.signal(signal.SIGINT, _on_interrupt)
        return function(*args, **kwargs)
    finally:
        if signal.getsignal(signal.SIGINT) is _on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if _pressed:
            _pressed.clear()
            raise KeyboardInterrupt


def interruptible(closure: Callable[[], Any]) -> Any:
    """Lets Ctrl-C through to the user's code, where a step is ready for any exception."""
    return closure()


def _on_interrupt(_: int, __: FrameType | None) -> None:
    marks = uninterrupted.__code__, interruptible.__code__
    innermost = next((frame.f_code for frame in frames() if frame.f_code in marks), None)
    if innermost is not uninterrupted.__code__ or _pressed:
        _pressed.clear()
        raise KeyboardInterrupt
    _pressed.append(None)
