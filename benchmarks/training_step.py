"""AdaHessian's whole training step under bfloat16 autocast: time and peak memory."""

import gc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytorch_optimizer
import timm.optim
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

import torch_optim_cuda as toc
from benchmarks.models import GPT, resnet50
from benchmarks.tables import Row, number, pivot
from benchmarks.timing import Step, microseconds

Loss = Callable[[], Tensor]
# Small, so that timing steps on one random batch cannot diverge.
LR = 1e-4


def gpt2() -> tuple[nn.Module, Loss]:
    model = GPT()
    return model, partial(model, torch.randint(50257, (8, 1025)))


def resnet() -> tuple[nn.Module, Loss]:
    model, x, y = resnet50(), torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))
    return model, lambda: cross_entropy(model(x), y)


def backward(model: nn.Module, loss: Loss, create_graph: bool = False) -> Tensor:
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        value = loss()
    value.backward(create_graph=create_graph)
    return value


def with_closure(kind: type, model: nn.Module, loss: Loss, **options: Any) -> Step:
    optimizer = kind(model.parameters(), lr=LR, **options)
    return partial(optimizer.step, partial(backward, model, loss))


def exact(kind: type, model: nn.Module, loss: Loss) -> Step:
    optimizer = kind(model.parameters(), lr=LR)

    def step() -> None:
        # Fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            backward(model, loss, create_graph=True)
        optimizer.step()

    return step


CONTENDERS = {
    "forward and backward": lambda model, loss: partial(backward, model, loss),
    "fused Adam": partial(with_closure, torch.optim.Adam, fused=True),
    "ours": partial(with_closure, toc.AdaHessian),
    "ours, update_each=10": partial(with_closure, toc.AdaHessian, update_each=10),
    "ours, exact": partial(exact, toc.AdaHessian),
    "timm": partial(exact, timm.optim.Adahessian),
    "pytorch-optimizer": partial(exact, pytorch_optimizer.AdaHessian),
}


def time_and_memory(step: Step, contender: str) -> dict[str, float]:
    torch.cuda.reset_peak_memory_stats()
    # Several steps for each wait, as in training, and whole cycles of ten. The median passes over a
    # round that holds one of the closure's audits.
    calls = {"ours, update_each=10": 10, "ours": 3}.get(contender, 1)
    us = microseconds(lambda: [step() for _ in range(calls)], "cuda", budget=0, rounds=3) / calls
    return {"us": us, "gb": torch.cuda.max_memory_allocated() / 1e9}


def measure() -> Iterator[Row]:
    warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph=True")
    for workload, build in {
        "GPT-2, 8 × 1,024 tokens": gpt2,
        "ResNet-50, batch 128": resnet,
    }.items():
        for contender, make_step in CONTENDERS.items():
            with torch.device("cuda"):
                model, loss = build()
            result = time_and_memory(make_step(model, loss), contender)
            model.zero_grad()  # The peers leave a cycle through .grad that no collector sees.
            del model, loss
            gc.collect()
            yield {"workload": workload, "contender": contender} | result


def table(rows: list[Row]) -> str:
    return pivot(rows, "", lambda row: f"{number(row['us'] / 1e3)} ms, {row['gb']:.1f} GB")
