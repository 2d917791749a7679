from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Packed(NamedTuple):
    """Where each parameter's state lies in the flat buffers."""

    layout: Tensor | None
    """An int64 matrix on the CPU. Each row is a slot's offset, rank, sizes and strides."""
    rows: Sequence[int] = ()
    """The row, and the index of the step counter, for each parameter. Empty for 0, 1, 2, ..."""


UNPACKED = Packed(None)
