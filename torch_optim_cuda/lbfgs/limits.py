"""Bounds and the L1 weight: from what the user gives to the flat vectors that the op reads."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._distributed.shards import is_sharded, local, part, whole
from .._optimizer import Group
from .state import columns_of

_NAMES = ("the lower bound", "the upper bound", "l1")


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return whole(value)
    if isinstance(value, Real):
        return float(value)
    numbers = value.__array__().copy() if hasattr(value, "__array__") else value
    return torch.as_tensor(numbers, dtype=torch.float64, device="cpu")


def _numbers(owner: str, what: str, value: Any) -> Tensor:
    try:
        tensor = (
            whole(value).detach()
            if isinstance(value, Tensor)
            else torch.as_tensor(_plain(value), dtype=torch.float64, device="cpu")
        )
    except (TypeError, ValueError) as error:
        raise TypeError(f"{owner}: {what} must be a number or a tensor, got {value!r}") from error
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise TypeError(f"{owner}: {what} must be real and dense, got a {tensor.type()}")
    if tensor.isnan().any():
        raise ValueError(f"{owner}: {what} is NaN{_first(tensor.isnan())[1]}")
    return tensor.reshape(()).cpu() if tensor.numel() == 1 else tensor


def _first(mask: Tensor) -> tuple[tuple[int, ...], str]:
    index = tuple(map(int, torch.unravel_index(mask.flatten().byte().argmax(), mask.shape)))
    return index, f" at index {list(index)}" if index else ""


def _may_be_pairs(bounds: Sequence[Any]) -> bool:
    """For two variables, SciPy's [(min, max), (min, max)] would pass for (lower, upper)."""

    def is_pair(side: Any) -> bool:
        if isinstance(side, (tuple, list)):
            return len(side) == 2
        is_array_of_two = not isinstance(side, Tensor) and getattr(side, "shape", ()) == (2,)
        return is_array_of_two and isinstance(bounds, list)

    return all(map(is_pair, bounds))


def sides_of(owner: str, bounds: Any) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb"):  # scipy.optimize.Bounds
        return bounds.lb, bounds.ub
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2 or _may_be_pairs(bounds):
        raise TypeError(
            f"{owner}: bounds must be a tuple (lower, upper) of numbers or tensors, or a "
            f"scipy.optimize.Bounds, and not a pair for each variable, got {bounds!r}"
        )
    return bounds[0], bounds[1]


class Limits(NamedTuple):
    """In the order of LimitIndex in csrc/rules/lbfgs/vectors.h. One number lies on the CPU."""

    lower: Tensor
    upper: Tensor
    l1: Tensor

    @classmethod
    def of(cls, owner: str, bounds: Any, l1: Any) -> "Limits | None":
        if bounds is None and isinstance(l1, Real) and l1 == 0:
            return None
        lower, upper = sides_of(owner, bounds)
        limits = cls(
            _numbers(owner, _NAMES[0], -math.inf if lower is None else lower),
            _numbers(owner, _NAMES[1], math.inf if upper is None else upper),
            _numbers(owner, _NAMES[2], l1),
        )
        if (wrong := (limits.l1 < 0) | limits.l1.isinf()).any():
            index, where = _first(wrong)
            raise ValueError(
                f"{owner}: l1 must be finite and at least 0, got {limits.l1[index].item()}{where}"
            )
        return limits

    def fitted(self, owner: str, what: str, param: Tensor) -> "Limits":
        """Checked against the parameter, with the bounds rounded inwards to its dtype."""
        if param.is_complex():
            raise TypeError(f"{owner}: bounds and l1 need real numbers, but {what} is complex")
        for name, value in zip(_NAMES, self, strict=True):
            sizes = zip(reversed(value.shape), reversed(param.shape), strict=False)
            if value.dim() > param.dim() or any(own not in (1, full) for own, full in sizes):
                raise ValueError(
                    f"{owner}: {name} has shape {list(value.shape)}, which does not broadcast to "
                    f"{list(param.shape)}, the shape of {what}"
                )
        device = param.device if self.lower.dim() + self.upper.dim() > 0 else "cpu"
        lower, upper = torch.broadcast_tensors(*(v.to(device, torch.float64) for v in self[:2]))
        largest = torch.finfo(param.dtype).max
        if (empty := (lower > upper) | (lower > largest) | (upper < -largest)).any():
            index, where = _first(empty)
            low, high = lower[index].item(), upper[index].item()
            cause = (
                f"the lower bound {low} is above the upper bound {high}"
                if low > high
                else f"no finite {param.dtype} lies between the bounds {low} and {high}"
            )
            raise ValueError(f"{owner}: {cause}{where}")
        if self.l1.max().item() > torch.finfo(torch.promote_types(param.dtype, torch.float32)).max:
            raise ValueError(f"{owner}: l1 is too large for {what}, which is {param.dtype}")
        return Limits(*_rounded_inwards(lower, upper, param.dtype), self.l1)

    def of_shard(self, param: Tensor) -> "Limits":
        if not is_sharded(param):
            return self
        return Limits(*(part(v.expand(param.shape), param) if v.dim() else v for v in self))

    def write(self, flat: Tensor, shape: Sequence[int]) -> None:
        """To `flat[..., i, :]` for each limit i, which has as many elements as `shape`."""
        for row, value in zip(flat.unbind(-2), self, strict=True):
            row.view(shape).copy_(value) if value.dim() > 0 else row.fill_(value.item())

    def project(self, param: Tensor) -> None:
        lower, upper = (side if side.dim() > 0 else side.item() for side in self[:2])
        local(param).detach().clamp_(lower, upper)  # type: ignore[arg-type]


def _rounded_inwards(lower: Tensor, upper: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Where the dtype has no number between the bounds, both become the nearest."""
    low, high = lower.to(dtype), upper.to(dtype)
    if dtype == torch.float64:
        return low, high
    above = torch.where(low < lower, low.nextafter(torch.full_like(low, math.inf)), low)
    below = torch.where(high > upper, high.nextafter(torch.full_like(high, -math.inf)), high)
    return torch.where(above > below, low, above), torch.where(above > below, low, below)


def of_groups(groups: Sequence[Group], first_number: int = 0) -> dict[Tensor, Limits]:
    """Checked, for each parameter that has any. A frozen one has none."""
    found: dict[Tensor, Limits] = {}
    for number, group in enumerate(groups, first_number):
        if (limits := Limits.of("LBFGS", group["bounds"], group["l1"])) is None:
            continue
        fitted: dict[Any, Limits] = {}
        for index, param in enumerate(group["params"]):
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                kind = param.dtype, param.shape if any(map(Tensor.dim, limits)) else None
                if kind not in fitted:
                    what = f"parameter {index} of group {number}"
                    fitted[kind] = limits.fitted("LBFGS", what, param)
                found[param] = fitted[kind].of_shard(param)
    return found


def flatten(
    limits: dict[Tensor, Limits], params: Sequence[Tensor], like: Tensor, reusable: Tensor | None
) -> Tensor:
    """Lays them out as the solver's vector `like`, in `reusable` if that fits."""
    flat, shape = reusable, (len(_NAMES), len(like))
    if flat is None or (flat.shape, flat.dtype, flat.device) != (shape, like.dtype, like.device):
        flat = like.new_empty(shape)
    for row, nothing in zip(flat, (-math.inf, math.inf, 0), strict=True):
        row.fill_(nothing)
    for param, columns in columns_of(params):
        if param in limits:
            limits[param].write(flat[:, columns], local(param).shape)
    return flat


def storable(group: Group) -> Group:
    """The group's limits without SciPy's and NumPy's types, which `torch.load` refuses."""
    bounds = group["bounds"] and tuple(map(_plain, sides_of("LBFGS", group["bounds"])))
    return {"bounds": bounds, "l1": _plain(group["l1"])}
