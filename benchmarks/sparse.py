"""Adadelta's step on embedding tables, beside torch's sparse optimizers and the memory floor."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_optim_cuda as toc
from benchmarks.contest import compensations, zero_state
from benchmarks.tables import Row, number, pivot
from benchmarks.timing import Step, bytes_per_microsecond, captured, microseconds

# For each turn, one sparse gradient for each table.
Turns = list[list[Tensor]]
Build = Callable[[list[Tensor], Turns], list[Step]]
Draw = Callable[[int, int, str], Tensor]

TURNS = 8  # They touch different rows, so that none is served from a cache.


def uniform(rows: int, lookups: int, device: str) -> Tensor:
    return torch.randint(rows, (lookups,), device=device)


def with_repeats(rows: int, lookups: int, device: str) -> Tensor:
    """One lookup in eight repeats another."""
    pool = uniform(rows, round(3.8 * lookups), device)
    return pool[uniform(len(pool), lookups, device)]


def zipf(rows: int, lookups: int, device: str) -> Tensor:
    """The k-th most popular row is drawn in proportion to 1/k. Popular rows lie anywhere."""
    ranks = (rows ** torch.rand(lookups, dtype=torch.float64, device=device)).long()
    return ranks * 2_654_435_761 % rows


def one_row(rows: int, lookups: int, device: str) -> Tensor:
    return uniform(rows, 1, device).repeat(lookups)


class Workload(NamedTuple):
    rows: int
    width: int
    lookups: int = 65_536
    draw: Draw = with_repeats
    tables: int = 1
    dtype: torch.dtype = torch.float32


def workloads(device: str) -> dict[str, Workload]:
    """The first is also run with dense gradients, and compiled."""
    if device == "cpu":
        return {
            "1M × 64": Workload(10**6, 64),
            "Zipf": Workload(10**6, 64, draw=zipf),
            "One row": Workload(10**6, 64, draw=one_row),
            "bfloat16": Workload(10**6, 64, dtype=torch.bfloat16),
            "10M × 1": Workload(10**7, 1),
            "1M × 50": Workload(10**6, 50),
            "20K × 4,096, 2,048 lookups": Workload(20_000, 4096, 2048),
            "512 lookups": Workload(10**6, 64, 512),
            "26 tables of 100K × 16, 4,096 lookups": Workload(10**5, 16, 4096, zipf, 26),
        }
    return {
        "10M × 64": Workload(10**7, 64),
        "Zipf": Workload(10**7, 64, draw=zipf),
        "One row": Workload(10**7, 64, draw=one_row),
        "bfloat16": Workload(10**7, 64, dtype=torch.bfloat16),
        "40M × 64": Workload(4 * 10**7, 64),
        "10M × 1": Workload(10**7, 1),
        "10M × 50": Workload(10**7, 50),
        "200K × 4,096, 8,192 lookups": Workload(200_000, 4096, 8192),
        "512 lookups": Workload(10**7, 64, 512),
        "1M lookups, Zipf": Workload(10**7, 64, 2**20, zipf),
        "26 tables of 1M × 16, 4,096 lookups": Workload(10**6, 16, 4096, zipf, 26),
    }


def make_inputs(workload: Workload, device: str) -> tuple[list[Tensor], Turns]:
    rows, width, lookups, draw, count, dtype = workload
    random = partial(torch.randn, device=device, dtype=dtype)

    def gradient() -> Tensor:
        indices = draw(rows, lookups, device)[None]
        values = random(lookups, width)
        return torch.sparse_coo_tensor(indices, values, (rows, width), check_invariants=False)

    tables = [nn.Parameter(random(rows, width)) for _ in range(count)]
    return tables, [[gradient() for _ in tables] for _ in range(TURNS)]


def optimizer(kind: Callable[[list[Tensor]], torch.optim.Optimizer]) -> Build:
    def build(tables: list[Tensor], turns: Turns) -> list[Step]:
        update = kind(tables).step

        def step(grads: list[Tensor]) -> None:
            for table, grad in zip(tables, grads, strict=True):
                table.grad = grad
            update()

        return [partial(step, grads) for grads in turns]

    return build


def functional(update: Callable[..., None]) -> Build:
    def build(tables: list[Tensor], turns: Turns) -> list[Step]:
        steps = [torch.zeros((), device=table.device) for table in tables]
        logs = list(map(toc.functional.new_decay_log, tables))
        state = zero_state(tables), zero_state(tables), steps, logs
        lost = compensations(tables)
        return [
            partial(
                update,
                tables,
                [grad._indices()[0].clone() for grad in grads],
                [grad._values().clone() for grad in grads],
                *state,
                compensations=lost,
            )
            for grads in turns
        ]

    return build


def in_graph(build: Build) -> Build:
    return lambda tables, turns: list(map(captured, build(tables, turns)))


def with_dense_gradient(build: Build) -> Build:
    return lambda tables, turns: build(tables, [[grad.to_dense() for grad in turns[0]]])


def contenders(device: str, *, all_of_them: bool) -> dict[str, Build]:
    builds = {
        "ours": optimizer(toc.Adadelta),
        "ours, functional": functional(toc.functional.sparse_adadelta),
        **({"ours, graph": in_graph(optimizer(toc.Adadelta))} if device == "cuda" else {}),
        "torch Adagrad": optimizer(torch.optim.Adagrad),
        "torch SparseAdam": optimizer(torch.optim.SparseAdam),
    }
    if all_of_them:
        builds |= {
            "ours, compiled": functional(
                torch.compile(toc.functional.sparse_adadelta, fullgraph=True)
            ),
            "ours, lazy": optimizer(partial(toc.Adadelta, sparse_decay="lazy")),
            "ours, weight decay": optimizer(partial(toc.Adadelta, weight_decay=1e-4)),
            "ours, dense": with_dense_gradient(optimizer(toc.Adadelta)),
            "torch Adadelta, dense": with_dense_gradient(optimizer(torch.optim.Adadelta)),
        }
    return builds


def least_bytes(workload: Workload, grads: list[Tensor]) -> int:
    """Each lookup is read, and each distinct row's weights, state and log are read and written."""
    size = workload.dtype.itemsize
    row_bytes = workload.width * (size + (12 if size == 2 else 8)) + 8
    distinct = sum(len(grad._indices().unique()) for grad in grads)
    return 2 * distinct * row_bytes + len(grads) * workload.lookups * (workload.width * size + 8)


def check_against_torch(workload: Workload, device: str) -> None:
    """On a smaller float64 table, where a dense gradient and its rounding do not matter."""
    small = workload._replace(rows=1000, lookups=min(workload.lookups, 2048), dtype=torch.float64)
    tables, turns = make_inputs(small, device)
    copies = [nn.Parameter(table.detach().clone()) for table in tables]
    dense_turns = [[grad.to_dense() for grad in grads] for grads in turns[:3]]
    for step in optimizer(toc.Adadelta)(tables, turns[:3]):
        step()
    for step in optimizer(torch.optim.Adadelta)(copies, dense_turns):
        step()
    torch.testing.assert_close(tables, copies)


def time_turns(steps: list[Step], device: str) -> float:
    for step in steps:
        step()
    turns = itertools.cycle(steps)
    return microseconds(lambda: next(turns)(), device)


def run(name: str, workload: Workload, device: str, *, all_of_them: bool = False) -> Iterator[Row]:
    check_against_torch(workload, device)
    tables, turns = make_inputs(workload, device)
    floor = least_bytes(workload, turns[0]) / bytes_per_microsecond(device, in_place=True)
    yield {"workload": name, "contender": "floor", "us": floor}
    for contender, build in contenders(device, all_of_them=all_of_them).items():
        us = time_turns(build(tables, turns), device)
        yield {"workload": name, "contender": contender, "us": us}


def measure(device: str) -> Iterator[Row]:
    for position, (name, workload) in enumerate(workloads(device).items()):
        yield from run(name, workload, device, all_of_them=position == 0)


def table(rows: list[Row]) -> str:
    """The first workload has more contenders than the others, so it gets a table of its own."""

    def cell(row: Row) -> str:
        return number(row["us"])

    first = [row for row in rows if row["workload"] == rows[0]["workload"]]
    others = [
        row | {"workload": row["contender"], "contender": row["workload"]}
        for row in rows[len(first) :]
    ]
    return f"{pivot(first, 'µs', cell)}\n\n{pivot(others, 'µs', cell)}"
