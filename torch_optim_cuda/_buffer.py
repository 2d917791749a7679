"""Views of a flat buffer that are saved and copied without the rest of it.

Left alone, `pickle` writes a whole storage for each view, so a checkpoint would grow with the
square of the number of parameters. A subclass could say this too, but users expect plain tensors.
"""

import weakref
from typing import Any

import torch
from torch import Tensor


def _alone(view: Tensor) -> Tensor:
    """The same memory, in a storage that holds nothing else."""
    if view.is_meta or view.numel() == 0:
        return view.clone()
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    begin = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[begin : begin + span * view.itemsize]
    alone = torch.empty(0, dtype=view.dtype, device=view.device)
    return alone.set_(storage, 0, view.shape, view.stride())


def kept_apart(view: Tensor) -> Tensor:
    # A strong reference would keep the buffer until the next garbage collection.
    own: Any = weakref.ref(view)
    vars(view).update(
        __reduce_ex__=lambda protocol: _alone(own()).__reduce_ex__(protocol),
        __deepcopy__=lambda _: own().clone(),
    )
    return view
