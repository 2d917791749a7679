"""A weight's gradient as its two factors, which turns dense when anything else reads it.

The factors travel through `.grad`, so that `zero_grad`, accumulation and whatever edits a gradient
act on them. Only the few operations that keep the form are done on the factors themselves.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._tensors import is_capturing

aten = torch.ops.aten

# At 64 samples a matrix product and the dense step are about as quick, on a CPU as on a GPU.
MOST_ROWS = 48


def most_rows(outputs: int, inputs: int) -> int:
    """The most samples for which factors pay. They take at most a quarter of the weight's room."""
    return min(MOST_ROWS, outputs * inputs // (4 * max(outputs + inputs, 1)))


class Factors(NamedTuple):
    """A row of each for every sample. Nothing writes to them."""

    output_grads: Tensor
    inputs: Tensor

    def product(self) -> Tensor:
        with torch.autocast(self.inputs.device.type, enabled=False):
            return self.output_grads.T @ self.inputs


def _capture_of(like: Tensor) -> int:
    return torch.ops.torch_optim_cuda.capture_id(like) if like.is_cuda and is_capturing() else 0


class _Shared:
    """What a gradient and its aliases hold, as tensors share a storage."""

    def __init__(self, value: Factors | Tensor) -> None:
        self.value = value
        self.capture = _capture_of(value.inputs) if isinstance(value, Factors) else 0

    def require_same_capture(self) -> None:
        """A replay repeats kernels, but not the choice of the tensors that hold the gradient."""
        if isinstance(self.value, Factors) and self.capture != _capture_of(self.value.inputs):
            raise RuntimeError(
                "DeltaLinear: a factored gradient cannot cross the edge of a CUDA graph. Capture "
                "zero_grad, backward, all that uses the gradient and the step together, or pass "
                "factored=False to DeltaRule."
            )


class FactoredGradient(Tensor):
    _shared: _Shared
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(factors: Factors) -> "FactoredGradient":
        shape = factors.output_grads.shape[1], factors.inputs.shape[1]
        return FactoredGradient._around(_Shared(factors), shape, factors.inputs)

    @classmethod
    def _around(cls, shared: _Shared, shape: tuple[int, ...], like: Tensor) -> "FactoredGradient":
        if torch.is_inference_mode_enabled() and not like.is_inference():
            with torch.inference_mode(False):
                return cls._around(shared, shape, like)
        gradient = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        gradient._shared = shared
        # C++ that reaches for the memory would otherwise follow a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(gradient)
        return gradient

    @property
    def data(self) -> Tensor:
        return self.dense().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's setter changes the shape and the storage, but would leave the factors."""
        dense = value.dense() if isinstance(value, FactoredGradient) else value.detach()
        Tensor.data.__set__(self, dense)  # type: ignore[attr-defined]
        self._shared = _Shared(dense)

    def dense(self) -> Tensor:
        """From now on this is the gradient, so a write to it counts."""
        if isinstance(value := self._shared.value, Factors):
            self._shared.require_same_capture()
            with torch.inference_mode(False):
                value = self._shared.value = value.product()
        return value

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in (aten.detach.default, aten.alias.default):
            return cls._around(args[0]._shared, args[0].shape, args[0])
        if op in _ON_FACTORS and (result := _ON_FACTORS[op](*args, **kwargs)) is not None:
            return result
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], cls):
            raise RuntimeError(f"DeltaLinear: {op} cannot change a factored gradient. Clone it.")
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return op(*args, **kwargs)


def _from_dense(name: str) -> Callable[..., Any]:
    return lambda gradient, *args, **kwargs: getattr(gradient.dense(), name)(*args, **kwargs)


# These reach for the memory without the dispatcher.
for _name in (
    *("__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__", "__repr__", "_typed_storage"),
    *("apply_", "data_ptr", "numpy", "share_memory_", "storage", "tolist", "untyped_storage"),
):
    setattr(FactoredGradient, _name, _from_dense(_name))


def factors_of(tensor: object) -> Factors | None:
    value = tensor._shared.value if isinstance(tensor, FactoredGradient) else None
    return value if isinstance(value, Factors) else None


def require_replayable(gradient: Any) -> None:
    """For a step in a graph: an eager backward would leave its factors elsewhere each time."""
    if gradient._shared.capture == 0:
        gradient._shared.require_same_capture()


def _joined(first: Tensor, second: object, alpha: float) -> Factors | None:
    one, other = factors_of(first), factors_of(second)
    if one is None or other is None or alpha != 1:
        return None
    kinds = [(*part.shape[1:], part.dtype, part.device) for part in (*one, *other)]
    if kinds[:2] != kinds[2:] or len(one.inputs) + len(other.inputs) > most_rows(*first.shape):
        return None
    return Factors(*map(torch.cat, zip(one, other, strict=True)))


def _replaced(gradient: Any, factors: Factors | None) -> Tensor | None:
    if factors is None:
        return None
    gradient._shared.require_same_capture()
    gradient._shared.value = factors
    return gradient  # type: ignore[no-any-return]


def _add(first: Tensor, second: object, *, alpha: float = 1) -> Tensor | None:
    factors = _joined(first, second, alpha)
    return factors and FactoredGradient.of(factors)


def _add_in_place(first: Tensor, second: object, *, alpha: float = 1) -> Tensor | None:
    return _replaced(first, _joined(first, second, alpha))


def _zero(gradient: Any) -> Tensor | None:
    if (factors := factors_of(gradient)) is None:
        return None
    gradient._shared.capture = gradient._shared.capture or _capture_of(factors.inputs)
    return _replaced(gradient, Factors(*(part[:0] for part in factors)))


def _scale(
    operation: Callable[..., Tensor], gradient: Tensor, by: Tensor | complex
) -> Tensor | None:
    factors, scalar = factors_of(gradient), torch.as_tensor(by)
    # In float16 a factor can leave the range while the product stays in it.
    if factors is None or scalar.dim() > 0 or scalar.is_complex() or gradient.dtype == torch.half:
        return None
    return _replaced(gradient, factors._replace(output_grads=operation(factors.output_grads, by)))


def _norm(
    gradient: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    if (factors := factors_of(gradient)) is None or order != 2 or dim is not None or keepdim:
        return None
    left, right = (part.double() for part in factors)
    squares = (left @ left.T).flatten() @ (right @ right.T).flatten()
    return squares.clamp_min(0).sqrt().to(dtype or gradient.dtype)


# Accumulation, `zero_grad` and `clip_grad_norm_`. Each gives None for a case that it leaves alone.
_ON_FACTORS: dict[Any, Callable[..., Tensor | None]] = {
    aten.add.Tensor: _add,
    aten.add_.Tensor: _add_in_place,
    aten.zero_.default: _zero,
    aten.mul_.Tensor: partial(_scale, torch.mul),
    aten.div_.Tensor: partial(_scale, torch.div),
    aten.linalg_vector_norm.default: _norm,
}
