"""A whole job: 1,000 iterations of L-BFGS on the network of examples/burgers.py, from its start."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch

import torch_optim_cuda as toc
from benchmarks import optax_peer
from benchmarks.tables import Row, distinct, markdown
from examples import burgers

ITERATIONS = 1000
HISTORY = 100


def with_optimizer(
    kind: Callable, model: torch.nn.Module, points: burgers.Points
) -> tuple[float, float]:
    closure = burgers.closure_for(model, points)
    optimizer = kind(model.parameters(), max_iter=ITERATIONS, history_size=HISTORY)
    closure().item()
    start = time.perf_counter()
    optimizer.step(closure)
    torch.cuda.synchronize()
    return time.perf_counter() - start, closure().item()


@cache
def optax_solver() -> optax_peer.Solver:
    return optax_peer.Solver(optax_peer.burgers(burgers.VISCOSITY), HISTORY)


def with_optax(model: torch.nn.Module, points: burgers.Points) -> tuple[float, float]:
    params, data = (
        [optax_peer.to_jax(item) for item in items] for items in (model.parameters(), points)
    )
    return optax_solver().solve(params, data, 0, ITERATIONS)


# Each with its number of seeds.
CONTENDERS = {
    "ours, graph": (partial(with_optimizer, partial(toc.LBFGS, cuda_graph=True)), 5),
    "ours": (partial(with_optimizer, toc.LBFGS), 1),
    "optax": (with_optax, 5),
    "torch": (
        partial(with_optimizer, partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")),
        1,
    ),
}


def measure() -> Iterator[Row]:
    for contender, (solve, seeds) in CONTENDERS.items():
        for seed in range(seeds):
            torch.manual_seed(seed)
            seconds, loss = solve(burgers.network().cuda(), burgers.sample(10_000, "cuda"))
            yield {"contender": contender, "seconds": seconds, "loss": loss}


def table(rows: list[Row]) -> str:
    lines = []
    for contender in distinct(rows, "contender"):
        seconds, losses = (
            [row[key] for row in rows if row["contender"] == contender]
            for key in ("seconds", "loss")
        )
        each = ", ".join(f"{loss:.1e}" for loss in losses)
        lines.append(
            [
                contender,
                f"{statistics.median(seconds):.2f}",
                f"{statistics.median(losses):.1e}",
                each,
            ]
        )
    return markdown(["", "Median seconds", "Median loss", "Loss for each seed"], lines)
