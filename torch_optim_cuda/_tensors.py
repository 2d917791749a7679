"""Checks of parameters and of the tensors that go with them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from . import _ops
from ._distributed.shards import is_sharded, local

# The dtype of the arithmetic and of the state, for each dtype that a parameter may have.
STATE_DTYPE = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
    torch.complex32: torch.complex64,
}


def first_positions(params: Sequence[Tensor]) -> list[int]:
    """The position of each distinct parameter: a tied weight may be listed twice."""
    positions: dict[int, int] = {}
    for position, param in enumerate(params):
        positions.setdefault(id(param), position)
    return list(positions.values())


def check_parameters(owner: str, params: Sequence[Tensor]) -> None:
    by_device = defaultdict(list)
    for position in first_positions(params):
        param = params[position]
        if not isinstance(param, Tensor):
            raise TypeError(
                f"{owner}: parameter {position} is a {type(param).__name__}, not a tensor"
            )
        if param.dtype not in STATE_DTYPE:
            raise TypeError(
                f"{owner}: parameter {position} has dtype {param.dtype}, but must be float32, "
                "float64, bfloat16, float16 or complex. Leave integer tensors out of the optimizer."
            )
        if param.layout != torch.strided or hasattr(local(param), "__tensor_flatten__"):
            raise TypeError(
                f"{owner}: parameter {position} must be a dense tensor or a DTensor of one, but is "
                f"a {type(local(param)).__name__} with layout {param.layout}"
            )
        if is_sharded(param) and any(place.is_partial() for place in param.placements):  # type: ignore[attr-defined]
            raise TypeError(
                f"{owner}: parameter {position} is a partial sum, but must be sharded or replicated"
            )
        # These two get their memory later, and are checked again before their first step.
        if not (param.is_meta or is_lazy(param)):
            by_device[param.device].append(position)

    for positions in by_device.values():
        if found := _ops.find_overlap([local(params[position]) for position in positions]):
            first, second = (positions[index] for index in found)
            if first == second:
                raise ValueError(
                    f"{owner}: elements of parameter {first} overlap in memory, as after "
                    "expand(). Clone it."
                )
            raise ValueError(
                f"{owner}: parameters {first} and {second} overlap in memory, so their updates "
                "would collide. To tie weights, use the same Parameter object in both places."
            )


def check_like(
    owner: str,
    what: str,
    tensor: object,
    like: Tensor,
    other: str,
    *,
    or_wider: bool = False,
    or_sparse: bool = False,
) -> None:
    """`or_wider` also accepts float32 where `like` has 16 bits, and `or_sparse` the COO layout."""
    if not isinstance(tensor, Tensor):
        problem = f"is {type(tensor).__name__}, but must be a tensor"
    elif tensor.layout != torch.strided and not (or_sparse and tensor.is_sparse):
        problem = "is sparse, but must be dense. Build embeddings with sparse=False"
    elif tensor.shape != like.shape:
        problem = f"has shape {list(tensor.shape)}, but {other} has {list(like.shape)}"
    elif tensor.dtype != like.dtype and not (or_wider and tensor.dtype == STATE_DTYPE[like.dtype]):
        problem = f"has dtype {tensor.dtype}, but {other} has {like.dtype}"
    elif tensor.device != like.device:
        problem = f"is on device {tensor.device}, but {other} is on {like.device}"
    else:
        return
    raise ValueError(f"{owner}: the {what} {problem}.")


def check_gradient(owner: str, param: Tensor, position: int) -> None:
    check_like(owner, f"gradient of parameter {position}", param.grad, param, "the parameter")


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def require_state_can_start(owner: str, first_step: str = "one step") -> None:
    if is_capturing():
        raise RuntimeError(
            f"{owner}: state cannot be created while a CUDA graph is captured, because every "
            f"replay would reset it. Run {first_step} before the capture."
        )
