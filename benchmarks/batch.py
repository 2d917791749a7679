"""Whole calls of `minimize` on batches of Rosenbrock problems, with a history of 10."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torch_optim_cuda as toc
from benchmarks import optax_peer
from benchmarks.bounded_problems import rosenbrock
from benchmarks.tables import Row, pivot
from benchmarks.timing import microseconds

HISTORY = 10
# Problems, variables and iterations. Two variables would converge in 50.
SHAPES = {
    "cuda": [(10_000, 32, 50), (1_000_000, 2, 15), (1000, 1000, 50), (20, 100_000, 50)],
    "cpu": [(10_000, 32, 50), (100_000, 2, 15), (100, 1000, 50), (2, 100_000, 50)],
}


def ours(
    function: Callable, start: Tensor, iterations: int, **options: bool
) -> tuple[float, float]:
    sizes = {"max_iter": iterations, "history_size": HISTORY}
    solve = partial(toc.minimize, function, start, batched=True, **sizes, **options)
    loss = solve().loss.median().item()
    return microseconds(solve, start.device.type, rounds=5 if start.is_cuda else 1) / 1e3, loss


def with_optax(start: Tensor, iterations: int) -> tuple[float, float]:
    solver = optax_peer.Solver(optax_peer.rosenbrock, HISTORY, batched=True)
    seconds, loss = solver.solve(optax_peer.to_jax(start), None, 0, iterations)
    return 1e3 * seconds, loss


def measure(device: str) -> Iterator[Row]:
    contenders = {"ours": partial(ours, rosenbrock)}
    if device == "cuda":
        contenders["ours, graph"] = partial(ours, rosenbrock, cuda_graph=True)
        compiled = torch.compile(rosenbrock, dynamic=False)
        contenders["ours, graph, compiled loss"] = partial(ours, compiled, cuda_graph=True)
    contenders["optax"] = with_optax
    torch.manual_seed(0)
    for problems, variables, iterations in SHAPES[device]:
        start = torch.randn(problems, variables, device=device)
        workload = f"{problems:,} × {variables:,}, {iterations} iterations"
        for contender, run in contenders.items():
            ms, loss = run(start, iterations)
            yield {"workload": workload, "contender": contender, "ms": ms, "loss": loss}


def table(rows: list[Row]) -> str:
    return pivot(rows, "ms (median loss)", lambda row: f"{row['ms']:,.1f} ({row['loss']:.3g})")
