"""Averaging blocks that lie on several ranks. The update kernel averages all others by itself."""

import math
from typing import Literal

import torch
from torch import Tensor

from .._distributed.ranks import Ranks
from .._distributed.shards import box, cuts, row_major_strides, shard_count
from .._tensors import STATE_DTYPE

Average = Literal["kernel"] | int


def _length(param: Tensor, average: Average) -> int:
    length = math.prod(param.shape[2:]) if isinstance(average, str) else average
    return max(min(length, param.numel()), 1)


def cross_shards(param: Tensor, average: Average) -> bool:
    length, pieces = _length(param, average), cuts(param)
    if not pieces or param.numel() == 0:
        return False
    dim, count = max(pieces)
    # Every run of consecutive elements that a rank holds begins at a multiple of this.
    run = math.prod(param.shape[dim + 1 :])
    if len(pieces) == 1:
        chunk = -(-param.shape[dim] // count)
        run *= chunk if dim == 0 else math.gcd(chunk, param.shape[dim])
    return run % length != 0


def means(shard: Tensor, param: Tensor, average: Average) -> Tensor:
    """For each element of the shard, the mean size of its block. It costs one all-reduce."""
    length, device = _length(param, average), shard.device
    positions = torch.zeros((), dtype=torch.int64, device=device)
    for part, stride in zip(box(param), row_major_strides(param.shape), strict=True):
        positions = positions[..., None] + stride * torch.arange(
            part.start, part.stop, device=device
        )
    edges = torch.arange(0, param.numel() + length, length, device=device).clamp_(max=param.numel())

    shard = shard.to(STATE_DTYPE[shard.dtype])
    sizes = torch.view_as_real(shard).abs().mean(-1) if shard.is_complex() else shard.abs()
    sums = sizes.new_zeros(len(edges) - 1)
    if sizes.numel() > 0:
        offsets = torch.searchsorted(positions.flatten(), edges)
        sums = torch.segment_reduce(sizes.flatten(), "sum", offsets=offsets, unsafe=True, initial=0)
    ranks = Ranks.of([param])
    replicas = ranks.count // shard_count(param)
    result = (ranks.sum(sums) / (edges.diff() * replicas))[positions // length]
    return torch.complex(result, result) if shard.is_complex() else result
