"""The host's time for a step under FSDP2, beside the same step on plain parameters.

The tensors are tiny and there is one rank, so neither the kernels nor communication show.
"""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_optim_cuda as toc
from benchmarks.tables import Row, number, pivot
from benchmarks.timing import Step, microseconds

TENSORS = (10, 160, 2000)
ROUNDS = 7


class Weights(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.full((4, 8), 1 / 8) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        return (torch.cat(list(self.weights)) @ x).square().sum()


class Gradients:
    """A closure that only hands over ready gradients, and keeps count of its own time."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params, self.seconds = params, 0.0
        self.turns = itertools.cycle([[param.grad.clone() for param in params] for _ in range(2)])

    def __call__(self) -> float:
        start = time.perf_counter()
        for param, grad in zip(self.params, next(self.turns), strict=True):
            param.grad = grad
        self.seconds += time.perf_counter() - start
        return 1.0


def own_time(step: Step, closure: Gradients, device: str) -> float:
    closure.seconds, start = 0.0, time.perf_counter()
    us = microseconds(step, device, budget=0.02, rounds=1)
    return us * (1 - closure.seconds / (time.perf_counter() - start))


def steps(closure: Gradients) -> dict[str, Step]:
    params = closure.params
    lbfgs = toc.LBFGS(params, 1e-6, max_iter=5, history_size=10, line_search_fn=None)
    second_order, hessians = toc.AdaHessian(params, 1e-6), [p.grad.clone() for p in params]
    return {
        "Adadelta": toc.Adadelta(params, 1e-6).step,
        "AdaHessian": lambda: second_order.step(hessian=hessians),
        "AdaHessian, closure": partial(toc.AdaHessian(params, 1e-6).step, closure),
        "LBFGS, 5 iterations": partial(lbfgs.step, closure),
        "MirrorDescent, simplex": toc.MirrorDescent(params, 1e-6, simplex_dim=1).step,
        "DeltaRule": toc.DeltaRule(params, 1e-6).step,
        "torch's Adadelta": torch.optim.Adadelta(params, 1e-6, foreach=True).step,
    }


def measure(device: str) -> Iterator[Row]:
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(device, (1,))
    for count in TENSORS:
        models = Weights(count).to(device), fully_shard(Weights(count).to(device), mesh=mesh)
        for model in models:
            model(torch.rand(8, device=device)).backward()
        closures = [Gradients(list(model.parameters())) for model in models]
        plain, sharded = map(steps, closures)
        for name in plain:
            pairs = list(zip((plain[name], sharded[name]), closures, strict=True))
            # In turns, so that a change in the host's pace touches both.
            times = [[own_time(*pair, device) for pair in pairs] for _ in range(ROUNDS)]
            plain_us, us = map(statistics.median, zip(*times, strict=True))
            yield {
                "contender": name,
                "workload": f"{count:,} tensors",
                "plain_us": plain_us,
                "us": us,
            }
    dist.destroy_process_group()


def table(rows: list[Row]) -> str:
    def cell(row: Row) -> str:
        return (
            f"{number(row['us'])} / {number(row['plain_us'])} = {row['us'] / row['plain_us']:.2f}"
        )

    return pivot(rows, "FSDP2 / plain, µs", cell)
