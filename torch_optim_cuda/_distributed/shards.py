"""Between a DTensor and the shard of it that this rank holds. Plain tensors pass unchanged."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import Any, cast

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    # `to_local()` takes longer than the update of a small tensor.
    return getattr(tensor, "_local_tensor", tensor)


def shards_of(dtensors: Sequence[Any]) -> list[Tensor]:
    return [dtensor._local_tensor for dtensor in dtensors]


class Written(list[Tensor]):
    """Shards for an op to write. Autograd must hear of that through their DTensors."""

    owners: Sequence[Tensor]


def to_write(dtensors: Sequence[Tensor]) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return shards_of(dtensors)
    shards = Written(shards_of(dtensors))
    shards.owners = dtensors
    return shards


def grads_of(params: Sequence[Tensor]) -> list[Tensor | None]:
    with torch._C.DisableTorchFunctionSubclass():  # For a DTensor, the search doubles the time.
        return [param.grad for param in params]


def whole(tensor: Any) -> Tensor:
    """All ranks of a DTensor must call this."""
    if not is_sharded(tensor):
        return cast(Tensor, tensor)
    tensor, mesh = tensor.detach(), tensor.device_mesh
    if not cuts(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return cast(Tensor, tensor.full_tensor())
    # `full_tensor` cannot gather CUDA shards over gloo, or offloaded ones over NCCL.
    gathered = torch.zeros(tensor.shape, dtype=tensor.dtype, device=mesh.device_type)
    gathered[box(tensor)] = local(tensor)
    for placement, group in zip(tensor.placements, mesh.get_all_groups(), strict=True):
        if not placement.is_replicate():
            torch.distributed.all_reduce(gathered, group=group)
    return gathered.to(tensor.device)


def sharding_of(param: Any) -> tuple[Any, ...] | None:
    return (param.device_mesh, param.placements) if is_sharded(param) else None


def cuts(param: Any) -> list[tuple[int, int]]:
    """Each dimension along which the parameter is cut, with the number of pieces."""
    if not is_sharded(param):
        return []
    pairs = zip(param.placements, param.device_mesh.shape, strict=True)
    return [(place.dim, count) for place, count in pairs if hasattr(place, "dim") and count > 1]


def shard_count(param: Tensor) -> int:
    return math.prod(count for _, count in cuts(param))


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def box(param: Any) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole."""
    return _locate(id(param._spec), param._spec)[0]


def place(param: Any) -> list[int]:
    """The row-major position of the shard's first element, and then the whole's strides."""
    return _locate(id(param._spec), param._spec)[1]


@lru_cache(maxsize=2**15)
def _locate(_identity: int, spec: Any) -> tuple[tuple[slice, ...], list[int]]:
    """Cached by the spec's identity, since specs are slow to compare."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, starts = compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)
    strides = row_major_strides(spec.shape)
    parts = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    return parts, [sum(map(mul, starts, strides)), *strides]


def _shifted(placements: Any, leading: int) -> tuple[Any, ...]:
    def shift(placement: Any) -> Any:
        if not leading or not hasattr(placement, "dim"):
            return placement
        strided = {"split_factor": placement.split_factor} if _is_strided(placement) else {}
        return type(placement)(placement.dim + leading, **strided)

    return tuple(map(shift, placements))


def _is_strided(placement: Any) -> bool:
    return hasattr(placement, "split_factor")


def wrapped(shard: Tensor, param: Any) -> Tensor:
    """As a DTensor that is cut as the parameter is. The shard may have more dimensions in front."""
    if not is_sharded(param):
        return shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    leading = shard.dim() - param.dim()
    shape = torch.Size((*shard.shape[:leading], *param.shape))
    meta = TensorMeta(shape, tuple(row_major_strides(shape)), shard.dtype)
    spec = DTensorSpec(param.device_mesh, _shifted(param.placements, leading), meta)
    # `from_local` would copy a shard that FSDP has offloaded to the CPU.
    return DTensor(shard, spec, requires_grad=False)


def savable(value: Any) -> Any:
    """The same shard. torch cannot pickle, copy or stage a DTensor that has a storage offset."""
    if not is_sharded(value):
        return value
    shard = local(value)
    at_start = shard.as_strided(shard.shape, shard.stride(), 0)
    dtensor = type(value)(at_start, value._spec, requires_grad=False)
    dtensor._local_tensor = shard
    return dtensor


def part(value: Any, param: Any) -> Tensor:
    """This rank's share of a value that goes with the parameter, however that value is held.

    It may have more dimensions in front. One that fits no other way is returned as it is.
    """
    if not is_sharded(param) or not isinstance(value, Tensor):
        return whole(value)
    held: Any = value
    leading = value.dim() - param.dim()
    if leading < 0 or value.shape[leading:] != param.shape:
        return local(value)
    if not is_sharded(value):
        return value[(slice(None),) * leading + box(param)]
    placements = _shifted(param.placements, leading)
    if held.placements != placements:  # Tensor parallelism leaves some gradients as partial sums.
        held = held.detach().redistribute(param.device_mesh, placements)
    return local(held)


class Parts:
    """`part` for lists that come again and again, for parameters that are cut as before."""

    def __init__(self) -> None:
        self._fitting: list[Any] | None = None

    def __call__(self, values: Sequence[Any], params: Sequence[Any]) -> list[Tensor]:
        if not torch.compiler.is_compiling():
            try:
                specs = [value._spec for value in values]
            except AttributeError:
                pass
            else:
                # The specs are as a rule the same objects as last time, which is quick to see.
                if specs == self._fitting or all(
                    spec.placements == param._spec.placements
                    for spec, param in zip(specs, params, strict=True)
                ):
                    self._fitting = specs
                    return shards_of(values)
        return [part(value, param) for value, param in zip(values, params, strict=True)]
