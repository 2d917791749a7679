"""A linear layer with its activation, whose backward pass can leave the gradient as factors."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import _ops
from . import owners
from .gradient import MOST_ROWS, FactoredGradient, Factors, most_rows

aten = torch.ops.aten
_fused: Callable[..., Tensor] = _ops.registered(
    "delta_forward", lambda weight, x, *_: x.new_empty(len(x), len(weight[0]))
)

# The fused product shares out the outputs, so it needs enough of them for a long input.
_FEW_OUTPUTS, _LONG_INPUT = 256, 4096


class _Activation(NamedTuple):
    code: int
    """As in csrc/rules/delta.h."""
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the output's gradient and the output."""


_ACTIVATIONS = {
    "none": _Activation(0, lambda z: z, lambda grad, _: grad.clone()),
    "tanh": _Activation(1, torch.tanh, aten.tanh_backward.default),
    "sigmoid": _Activation(2, torch.sigmoid, aten.sigmoid_backward.default),
    "relu": _Activation(3, torch.relu, lambda grad, y: aten.threshold_backward.default(grad, y, 0)),
}


def _activation(name: str | None) -> _Activation:
    try:
        return _ACTIVATIONS["none" if name is None else name]
    except (KeyError, TypeError):
        known = ", ".join(map(repr, _ACTIVATIONS))
        raise ValueError(f"DeltaLinear: activation must be {known} or None, got {name!r}") from None


class DeltaLinear(nn.Module):
    """activation(x·Wᵀ + b), with the parameters, initialisation and checkpoint of `nn.Linear`.

    A small batch takes one fused kernel. Under `DeltaRule`, a large weight's gradient stays as the
    two factors of its outer product, and is applied from those.

    >>> DeltaLinear(3, 2, activation="relu")(torch.ones(5, 4, 3)).shape
    torch.Size([5, 4, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: Literal["tanh", "sigmoid", "relu", "none"] | None = "tanh",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _activation(activation)
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        linear = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)

    bias: Tensor | None
    reset_parameters = nn.Linear.reset_parameters

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, activation={self.activation!r}"  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, activation = self.weight, self.bias, _activation(self.activation)
        if not isinstance(x, Tensor):  # torch.fx's proxy.
            return _unfused(x, weight, bias, activation)
        if x.dim() == 0 or x.size(-1) != weight.size(1):
            raise ValueError(
                f"DeltaLinear: the input's last dimension must have size {weight.size(1)}, but it "
                f"has shape {list(x.shape)}"
            )
        records = torch.is_grad_enabled() and (
            weight.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
        )
        if not _gains_from_kernels(x, weight, bias, records):
            return _unfused(x, weight, bias, activation)
        rows = x if x.dim() == 2 else x.reshape(-1, x.size(-1))
        y: Tensor = (_Layer.apply if records else _forward)(rows, weight, bias, activation)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], len(weight))


def _gains_from_kernels(x: Tensor, weight: Tensor, bias: Tensor | None, records: bool) -> bool:
    """Tracers, transforms, subclasses and mismatched arguments are all left to torch's own ops."""
    if torch.compiler.is_compiling() or not (weight.is_cuda or weight.is_cpu):
        return False
    device = "cuda" if weight.is_cuda else "cpu"
    return (
        (owners.is_worth_factors(weight) if records else weight.numel() > 0)
        and x.numel() <= MOST_ROWS * weight.size(1)
        and _is_plain_like(x, weight)
        and (bias is None or _is_plain_like(bias, weight))
        and _is_plain_like(weight, weight)
        and weight.is_floating_point()
        and weight.itemsize > 1
        and weight.is_contiguous()
        and not torch.is_autocast_enabled(device)
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch._C._is_tracing()
    )


def _is_plain_like(tensor: Tensor, weight: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_neg()
        and tensor.dtype == weight.dtype
        and tensor.device == weight.device
    )


def most_fused_rows(weight: Tensor) -> int:
    """Beyond this torch's product is quicker, and soonest where it can use tensor cores."""
    outputs, inputs = weight.shape
    if outputs < _FEW_OUTPUTS and inputs > _LONG_INPUT:
        return 0
    if weight.is_cpu:
        return 8
    if weight.dtype == torch.float32:
        return 16 if inputs >= 1024 else 4
    return 4 if weight.itemsize == 2 and outputs * inputs < 2**24 else 1


def _unfused(x: Tensor, weight: Tensor, bias: Tensor | None, activation: _Activation) -> Tensor:
    return activation.function(nn.functional.linear(x, weight, bias))


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, activation: _Activation) -> Tensor:
    if len(x) > most_fused_rows(weight):
        return _unfused(x, weight, bias, activation)
    bias = None if bias is None else bias.contiguous()
    return _fused([weight], x.contiguous(), bias, activation.code)


def _is_ordinary_backward(grad: Tensor) -> bool:
    return type(grad) is Tensor and not (
        torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
    )


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: _Activation
    ) -> Tensor:
        y = _forward(x, weight, bias, activation)
        ctx.activation = activation
        ctx.factored = len(x) <= most_rows(*weight.shape) and owners.is_owned(weight)
        # No more than nn.Linear and the activation save, so the same in-place edits stay legal.
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            x if for_weight else None, weight if for_x else None, y if activation.code else None
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        output_grads = ctx.activation.backward(grad, y).contiguous()
        weight_grad = None
        if x is not None and ctx.factored and _is_ordinary_backward(grad):
            # A copy, since the input's memory may take the next sample before the step.
            inputs = x.clone(memory_format=torch.contiguous_format)
            weight_grad = FactoredGradient.of(Factors(output_grads, inputs))
        return (
            None if weight is None else output_grads @ weight,
            output_grads.T @ x if x is not None and weight_grad is None else weight_grad,
            output_grads.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )
