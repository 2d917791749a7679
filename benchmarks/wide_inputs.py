"""Sets of parameters that no kernel was tuned to."""

import math
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from benchmarks.contest import Grouping

DTYPES = ("float32", "bfloat16", "float16", "float64", "mixed")
# Of about 25M parameters for a GPU, and 5M for the CPU. All are timm's.
MODELS = {
    "cuda": ("convnext_tiny", "resnext50_32x4d", "swin_tiny_patch4_window7_224"),
    "cpu": ("deit_tiny_patch16_224", "mobilenetv3_large_100", "convnext_femto"),
}
PRIMES = (3, 7, 31, 127, 509, 1021, 2039, 4093)
GROUP_SIZE = 6


class Input(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    grouped: Grouping = list
    channels_last: bool = False
    gap: int = 0
    """Elements before each tensor, which put it out of alignment."""

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))

    def plain(self) -> "Input":
        return Input(self.name, self.shapes)

    def times(self, factor: int) -> "Input":
        return self._replace(shapes=[(factor * first, *rest) for first, *rest in self.shapes])


def layerwise(params: list[Tensor]) -> ParamsT:
    starts = range(0, len(params), GROUP_SIZE)
    return [{"params": params[start : start + GROUP_SIZE]} for start in starts]


def shapes_of(model: str) -> list[tuple[int, ...]]:
    with torch.device("meta"):
        return [tuple(param.shape) for param in timm.create_model(model).parameters()]


def inputs(device: str) -> list[Input]:
    plain, convolutional, grouped = map(shapes_of, MODELS[device])
    names = [model.split("_")[0] for model in MODELS[device]]
    primes = PRIMES[: 8 if device == "cuda" else 6]
    return [
        Input(names[0], plain),
        Input(f"{names[1]}, channels_last", convolutional, channels_last=True),
        Input(f"{names[2]}, {len(layerwise(grouped))} groups", grouped, layerwise),
        Input("odd sizes and offsets", [(a, b) for a in primes for b in primes], gap=1),
        Input("three tensors", [(primes[-1], primes[-2]), (primes[-1],), (primes[-3], 1000)]),
    ]


def dtype_of(shape: tuple[int, ...], dtype: str) -> torch.dtype:
    """Mixed means bfloat16, with biases and norms in float32."""
    if dtype == "mixed":
        return torch.bfloat16 if len(shape) > 1 else torch.float32
    return getattr(torch, dtype)


class Buffers(NamedTuple):
    """The parameters of one dtype, and their gradients, are views of these."""

    weights: Tensor
    grads: Tensor


def lay_out(
    source: Input, dtype: str, device: str, fill: Callable[[Buffers], object]
) -> tuple[list[Tensor], list[Buffers]]:
    sizes, slots = {}, []
    for shape in source.shapes:
        own = dtype_of(shape, dtype)
        last = source.channels_last and len(shape) == 4
        order = torch.channels_last if last else torch.contiguous_format
        start = -(-sizes.get(own, 0) // 64) * 64 + source.gap
        strides = torch.empty(shape, device="meta", memory_format=order).stride()
        slots.append((own, (shape, strides, start)))
        sizes[own] = start + math.prod(shape)
    buffers = {
        own: Buffers(*(torch.empty(size, dtype=own, device=device) for _ in range(2)))
        for own, size in sizes.items()
    }
    for pair in buffers.values():
        fill(pair)
    params = [nn.Parameter(buffers[own].weights.as_strided(*slot)) for own, slot in slots]
    for param, (own, slot) in zip(params, slots, strict=True):
        param.grad = buffers[own].grads.as_strided(*slot)
    return params, list(buffers.values())
