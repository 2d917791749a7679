"""How well AdaHessian trains with finite differences, beside exact curvature.

Every run's step is a CUDA graph on a stream of its own, so the small models train side by side.
"""

import math
import statistics
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

import torch_optim_cuda as toc
from benchmarks.models import GPT
from benchmarks.tables import Row, pivot
from examples import data, networks, train

STEPS = 800
EAGER_STEPS = 2
SEEDS = range(3)
CONTEXT = 128


class Task(NamedTuple):
    name: str
    network: Callable[[], nn.Module]
    examples: int
    batch: int
    loss: Callable[[nn.Module, Tensor], Tensor]
    score: Callable[[nn.Module], float]
    lr: float


class Variant(NamedTuple):
    exact: bool = False
    delta: float | None = None
    autocast: bool = False

    def __str__(self) -> str:
        source = "exact" if self.exact else f"δ {self.delta or 'default'}"
        return source + (", bfloat16 autocast" if self.autocast else "")


VARIANTS = [
    Variant(exact=True),
    Variant(),
    Variant(autocast=True),
    Variant(delta=1e-3),
    Variant(delta=1e-3, autocast=True),
]


def image_task(folder: Path) -> Task:
    images = data.fashion_mnist(folder, "cuda")
    return Task(
        "ResNet-8, Fashion-MNIST test accuracy in %",
        networks.resnet8,
        len(images.train_x),
        train.BATCH,
        lambda model, rows: cross_entropy(model(images.train_x[rows]), images.train_y[rows]),
        lambda model: train.accuracy(model, images),
        lr=0.15,
    )


def text_task() -> Task:
    """Predicts the bytes of Python's standard library, with a tenth of the passages held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    passages = text.unfold(0, CONTEXT + 1, CONTEXT + 1).long()
    passages = passages[torch.randperm(len(passages), generator=torch.manual_seed(0))].cuda()
    held_out, kept = passages.tensor_split([len(passages) // 10])
    return Task(
        "3-layer GPT, held-out loss per byte",
        lambda: GPT(256, CONTEXT, width=128, layers=3),
        len(kept),
        32,
        lambda model, rows: model(kept[rows]),
        torch.no_grad()(lambda model: model(held_out).item()),
        lr=0.05,
    )


class Run:
    def __init__(self, task: Task, variant: Variant, seed: int) -> None:
        self.task, self.variant = task, variant
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.manual_seed(seed)
        with torch.cuda.stream(self.stream):
            self.model = task.network().cuda()
            self.batches = torch.randint(task.examples, (STEPS, task.batch)).cuda()
            self.index = torch.zeros(1, dtype=torch.int64, device="cuda")
            self.lr = torch.zeros(1, device="cuda")
            self.optimizer = toc.AdaHessian(
                self.model.parameters(), self.lr, delta=variant.delta, seed=seed
            )
            for _ in range(EAGER_STEPS):
                self.step()
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.step()

    def closure(self) -> Tensor:
        self.model.zero_grad()
        with (
            torch.autocast("cuda", torch.bfloat16, self.variant.autocast, cache_enabled=False),
            sdpa_kernel(SDPBackend.MATH) if self.variant.exact else nullcontext(),
        ):
            loss = self.task.loss(self.model, self.batches[self.index][0])
        loss.backward(create_graph=self.variant.exact)
        return loss.detach()

    def step(self) -> None:
        self.lr.copy_(self.task.lr * (1 + torch.cos(math.pi / STEPS * self.index)) / 2)
        if self.variant.exact:
            self.closure()
            self.optimizer.step()
        else:
            self.optimizer.step(self.closure)
        self.index += 1


def compare(task: Task, variants: list[Variant]) -> Iterator[Row]:
    runs = {variant: [Run(task, variant, seed) for seed in SEEDS] for variant in variants}
    for _ in range(STEPS - EAGER_STEPS):
        for run in (run for same in runs.values() for run in same):
            with torch.cuda.stream(run.stream):
                run.graph.replay()
    torch.cuda.synchronize()
    for variant, same in runs.items():
        scores = [task.score(run.model) for run in same]
        yield {"workload": task.name, "contender": str(variant), "scores": scores}


def measure(fashion_mnist: Path) -> Iterator[Row]:
    warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph=True")
    torch.set_float32_matmul_precision("high")
    for task in (image_task(fashion_mnist), text_task()):
        yield from compare(task, VARIANTS)
    torch.set_float32_matmul_precision("highest")


def table(rows: list[Row]) -> str:
    def cell(row: Row) -> str:
        seeds = ", ".join(f"{score:#.4g}" for score in row["scores"])
        return f"**{statistics.fmean(row['scores']):#.4g}** ({seeds})"

    return pivot(rows, "Mean (each seed)", cell)
