"""Checks that parameters start where their map is defined. It waits for the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._distributed.shards import whole
from .._optimizer import Group
from . import custom
from .maps import describe, is_custom, traits_of

# A start need not sum to 1, but the projection must resolve a change of 1 beside its weights.
LARGEST_ON_SIMPLEX = 1e6


class Start(NamedTuple):
    position: int
    param: Tensor
    group: Group
    resumed: bool = False
    """It has had a step, which may have taken it to the edge of the domain."""
    under_entropy: bool = False
    """That step was an entropy map's, so zeros are the user's masks or hide float16 weights."""


class Extremes(NamedTuple):
    least: float
    most: float
    emptiest: float
    """The largest size of a weight, in the row where that is least."""


@torch.no_grad()
def check_starts(owner: str, starts: Sequence[Start]) -> None:
    by_device = defaultdict(list)
    for start in starts:
        if not is_lazy(start.param):
            _check_shape(owner, start)
            may_rest_at_edge = start.resumed and is_custom(start.group)
            if start.param.numel() > 0 and not start.param.is_meta and not may_rest_at_edge:
                by_device[start.param.device].append(start)
    for together in by_device.values():
        measured = torch.stack([_measure(owner, start) for start in together]).tolist()
        for start, extremes in zip(together, measured, strict=True):
            if problem := _find_problem(start, Extremes(*extremes)):
                raise ValueError(
                    f"{owner}: parameter {start.position} is outside the domain of "
                    f"{describe(start.group)}: {problem}."
                )


def _check_shape(owner: str, start: Start) -> None:
    dim, param = start.group["simplex_dim"], start.param
    if dim is None:
        return
    if param.is_complex():
        raise ValueError(
            f"{owner}: simplex_dim needs real parameters, but parameter {start.position} is complex"
        )
    rank = max(param.dim(), 1)
    if not -rank <= dim < rank:
        raise ValueError(
            f"{owner}: simplex_dim must be from {-rank} to {rank - 1}, got {dim}, which is out of "
            f"range for parameter {start.position} of shape {list(param.shape)}"
        )


def _measure(owner: str, start: Start) -> Tensor:
    values, dim = whole(start.param).detach(), start.group["simplex_dim"]
    if is_custom(start.group):
        values = custom.to_dual(owner, start.group, custom.exact_weight(values, None))
    if values.is_complex():
        values = torch.view_as_real(values)
    least, most = values.aminmax()
    by_row = dim is not None and traits_of(start.group).keeps_zeros
    emptiest = values.amax(dim).min() if by_row else most.maximum(-least)
    return torch.stack([least, most, emptiest]).double()


def _find_problem(start: Start, extremes: Extremes) -> str | None:
    traits, on_simplex = traits_of(start.group), start.group["simplex_dim"] is not None
    least, most, emptiest = extremes
    if not (math.isfinite(least) and math.isfinite(most)):
        what = "image in the dual space" if is_custom(start.group) else "weights"
        return f"its {what} must be finite, but range from {least:g} to {most:g}"
    if (least < 0 and traits.domain != "finite") or (least == 0 and traits.domain == "positive"):
        remedy = "Start it above 0, or use 'euclidean'"
        if least < 0 and not on_simplex:
            remedy = "For weights of either sign, use 'signed_entropy', 'p_norm' or 'elastic_net'"
        return f"its weights must be {traits.domain}, but the least is {least:g}. {remedy}"
    if traits.keeps_zeros and emptiest == 0 and not start.under_entropy:
        return (
            f"{'one of its rows' if on_simplex else 'it'} is all zeros, and this map never moves a "
            "zero. Start it elsewhere, or give it a group with another map"
        )
    if on_simplex and max(-least, most) > LARGEST_ON_SIMPLEX:
        return (
            f"on a simplex its weights must be at most {LARGEST_ON_SIMPLEX:g} in size, but range "
            f"from {least:g} to {most:g}. Normalise it first"
        )
    return None
