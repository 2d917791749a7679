"""What an optimizer's options may be. Every comparison is written so that NaN fails it."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, SupportsFloat

from torch import Tensor


class Option(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def _number(expected: str, in_range: Callable[[float], bool]) -> Option:
    def accepts(value: Any) -> bool:
        if type(value) in (float, int):  # The test against a protocol takes microseconds.
            return in_range(value)
        if isinstance(value, Tensor):
            return value.numel() == 1 and not value.is_complex() and in_range(value.item())
        return isinstance(value, SupportsFloat) and in_range(float(value))

    return Option(expected, accepts)


def integer(least: int, below: float = math.inf) -> Option:
    limit = "" if below == math.inf else f" and below {below}"
    return Option(
        f"an integer of at least {least}{limit}",
        lambda value: (
            isinstance(value, Integral)
            and not isinstance(value, bool)
            and least <= int(value) < below
        ),
    )


def at_least(least: float) -> Option:
    return _number(f"a number of at least {least}", lambda x: x >= least)


def above(bound: float) -> Option:
    return _number(f"a finite number above {bound}", lambda x: bound < x < math.inf)


def either(option: Option, *values: str | None) -> Option:
    return Option(
        " or ".join([*map(repr, values), option.expected]),
        lambda value: value in values or option.accepts(value),
    )


def one_of(*values: object) -> Option:
    return Option(" or ".join(map(repr, values)), lambda value: value in values)


def pair(option: Option) -> Option:
    return Option(
        f"a pair, each {option.expected}",
        lambda value: (
            isinstance(value, (tuple, list)) and len(value) == 2 and all(map(option.accepts, value))
        ),
    )


FLAG = one_of(True, False)
FINITE = _number("a finite number", math.isfinite)
NON_NEGATIVE = _number("a finite number of at least 0", lambda x: 0 <= x < math.inf)
# A schedule that ends at zero can land just below it by rounding. The ops take that for zero.
RATE = _number(NON_NEGATIVE.expected, lambda x: -1e-12 < x < math.inf)
POSITIVE = above(0)
LIMIT = either(_number("a number above 0", lambda x: x > 0), None)
FRACTION = _number("a number from 0 to 1", lambda x: 0 <= x <= 1)
DECAY = _number("a number of at least 0 and below 1", lambda x: 0 <= x < 1)
SEED = integer(0, 2**64)


def check_options(
    owner: str, options: Mapping[str, Option], values: Mapping[str, Any], *, wait: bool = True
) -> None:
    """Without `wait`, tensors on a GPU pass unread, since reading would synchronise."""
    for name, option in options.items():
        value = values[name]
        if not wait and getattr(value, "is_cuda", False):
            continue
        if not option.accepts(value):
            raise ValueError(f"{owner}: {name} must be {option.expected}, got {value!r}")
