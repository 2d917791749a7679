"""A flat buffer of state, whose parts can be saved without the rest of it.

`pickle` writes a whole storage for each view, so a checkpoint of views would grow with the square
of the number of parameters.
"""

import torch
from torch import Tensor, UntypedStorage


def _on_own_storage(view: Tensor, source: UntypedStorage) -> Tensor:
    """The same memory, which `source` holds, through a storage that spans nothing else."""
    if source.device.type == "meta":
        return view
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    begin = int(view.storage_offset())
    end = begin + span if view.numel() else begin
    storage = source[begin * view.itemsize : end * view.itemsize]
    own = torch.empty(0, dtype=view.dtype, device=view.device)
    return own.set_(storage, 0, view.shape, view.stride())


class Buffer:
    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        zeros = torch.zeros(size, dtype=dtype, device=device)
        # Out of the user's reach, since `share_memory_` would free it under the saved parts.
        self._origin = zeros.untyped_storage()
        self.flat = _on_own_storage(zeros, self._origin)
        self.storage = self.flat.untyped_storage()

    def part(self, view: Tensor) -> Tensor:
        has_moved = self.storage.device.type == "cpu" and self.storage.is_shared()
        return _on_own_storage(view, self.storage if has_moved else self._origin)
