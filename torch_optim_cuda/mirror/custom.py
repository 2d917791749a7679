"""The step for a map that the user gives as a pair of functions. It is not fused."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from .. import functional
from .._distributed.shards import whole
from .._optimizer import Group
from .._pack import COMPENSATION
from .._tensors import STATE_DTYPE, check_like

MOMENTUM = "momentum_buffer"


class Write(NamedTuple):
    target: Tensor
    value: Tensor


def exact_weight(param: Tensor, compensation: Tensor | None) -> Tensor:
    """A copy in the dtype of the arithmetic, which the user's function is free to change."""
    weight = param.detach().to(STATE_DTYPE[param.dtype], copy=True)
    if compensation is None:
        return weight
    exact = weight + compensation
    return exact.where(exact.to(param.dtype).to(weight.dtype) == weight, weight)


def to_dual(owner: str, group: Group, weight: Tensor) -> Tensor:
    return _call(owner, "first", group["mirror_map"][0], weight)


def propose(owner: str, group: Group, param: Tensor, state: Mapping[str, Tensor]) -> list[Write]:
    """What the step would write. Nothing changes yet, since either function may raise.

    The functions may couple elements, so they get a sharded parameter whole.
    """
    weight = exact_weight(whole(param), whole(state.get(COMPENSATION)))
    grad = whole(param.grad).to(weight.dtype)
    grad = -grad if group["maximize"] else grad
    if group["weight_decay"] != 0:
        grad = grad.add(weight, alpha=group["weight_decay"])
    buffers = [whole(state[MOMENTUM]).clone()] if MOMENTUM in state else []
    # A copy, since the function may keep its result. At the domain's edge that is infinite.
    dual = to_dual(owner, group, weight).nan_to_num(math.nan)
    functional.mirror_descent(
        [dual], [grad], buffers, lr=group["lr"], momentum=group["momentum"], mirror_map="euclidean"
    )
    weight = _call(owner, "second", group["mirror_map"][1], dual)

    writes = [Write(param, weight), *(Write(state[MOMENTUM], buffer) for buffer in buffers)]
    if COMPENSATION in state:
        writes.append(Write(state[COMPENSATION], weight - weight.to(param.dtype).to(weight.dtype)))
    return writes


def _call(owner: str, which: str, function: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
    result = function(argument)
    check_like(owner, f"result of mirror_map's {which} function", result, argument, "its argument")
    return result
