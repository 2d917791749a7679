"""Times one contender's update of some parameters."""

import itertools
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from benchmarks.tables import Row, distinct, number, pivot
from benchmarks.timing import Step, captured, microseconds

Build = Callable[[list[Tensor]], Step]
Grouping = Callable[[list[Tensor]], ParamsT]

# Inputs smaller than this take turns with copies, so that none is served from a cache.
CACHE_BYTES = 200e6
MOST_COPIES = 4


def compensations(params: list[Tensor]) -> list[Tensor]:
    return zero_state([param for param in params if param.itemsize == 2])


def zero_state(params: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in params]


def in_graph(build: Build) -> Build:
    return lambda params: captured(build(params))


def compiled(build: Build) -> Build:
    def build_compiled(params: list[Tensor]) -> Step:
        step = build(params)
        return torch.compile(lambda: step())

    return build_compiled


def interfaces(build: Build, functional: Build, device: str) -> dict[str, Build]:
    graph = {"ours, graph": in_graph(build)} if device == "cuda" else {}
    return {
        "ours": build,
        "ours, functional": functional,
        **graph,
        "ours, compiled": compiled(build),
    }


def timed(
    contender: str, make_step: Callable[[], Step], traffic: int, device: str, **effort: float
) -> Row:
    compiles = "compiled" in contender
    torch.compiler.reset()
    copies = 1 if compiles else min(MOST_COPIES, int(CACHE_BYTES // traffic) + 1)
    steps = [make_step() for _ in range(copies)]
    start = time.perf_counter()
    for step in steps:
        step()
    extra = {"compile_s": time.perf_counter() - start} if compiles else {}
    turns = itertools.cycle(steps)
    us = microseconds(lambda: next(turns)(), device, **effort)
    return {"contender": contender, "us": us} | extra


def table(rows: list[Row]) -> str:
    def cell(row: Row) -> str:
        compiling = f" (after {row['compile_s']:.1f} s)" if "compile_s" in row else ""
        return number(row["us"]) + compiling

    return "\n\n".join(
        pivot([row for row in rows if row["optimizer"] == name], f"{name}, µs", cell)
        for name in distinct(rows, "optimizer")
    )
