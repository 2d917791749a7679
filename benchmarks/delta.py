"""The delta rule's update, its layer's forward pass and a whole training step, beside torch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

import torch_optim_cuda as toc
from benchmarks.contest import Build, Grouping, compensations, in_graph, interfaces, zero_state
from benchmarks.tables import Row, distinct, number, pivot
from benchmarks.timing import Step, bytes_per_microsecond, captured, microseconds, with_peak_memory

SIDES = {"cuda": 8192, "cpu": 4096}
LR = 1e-6


def sgd(params: ParamsT) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=LR, momentum=0.9, fused=True)


def dense_contenders(device: str, grouped: Grouping = list) -> dict[str, Build]:
    def ours(params: list[Tensor]) -> Step:
        return toc.DeltaRule(grouped(params), lr=LR).step

    def functional(params: list[Tensor]) -> Step:
        update = partial(toc.functional.delta_rule, lr=LR, compensations=compensations(params))
        return partial(update, params, [param.grad for param in params], zero_state(params))

    def peer(params: list[Tensor]) -> Step:
        return sgd(grouped(params)).step

    graph = {"torch fused SGD, graph": in_graph(peer)} if device == "cuda" else {}
    return interfaces(ours, functional, device) | {"torch fused SGD": peer} | graph


def updates(weight: Tensor, rows: int) -> dict[str, Step]:
    factors = [weight.new_empty(rows, size).normal_() for size in weight.shape]
    previous = *map(torch.clone, factors), torch.zeros((), device=weight.device)

    def product_then(optimizer: torch.optim.Optimizer) -> None:
        weight.grad = factors[0].T @ factors[1]
        optimizer.step()

    return {
        "ours, factored": partial(
            toc.functional.factored_delta_rule, weight, *factors, *previous, lr=LR
        ),
        "ours, dense": partial(product_then, toc.DeltaRule([weight], lr=LR)),
        "torch": partial(product_then, sgd([weight])),
    }


def forwards(layer: nn.Module, rows: int) -> dict[str, Step]:
    x = layer.weight.new_empty(rows, layer.in_features).normal_()
    return {
        "ours": partial(layer, x),
        "torch": lambda: nn.functional.linear(x, layer.weight, layer.bias).tanh(),
    }


def training_step(model: nn.Module, kind: Callable, x: Tensor) -> Step:
    optimizer, target = kind(list(model.parameters())), torch.zeros_like(model(x))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()

    return step


def networks(widths: list[int], device: str, dtype: torch.dtype) -> dict[str, nn.Module]:
    ours = nn.Sequential(*(toc.nn.DeltaLinear(*s, device=device) for s in pairwise(widths)))
    plain = nn.Sequential()
    for layer in ours:
        plain.extend([nn.Linear(layer.in_features, layer.out_features, device=device), nn.Tanh()])
        plain[-2].load_state_dict(layer.state_dict())
    return {"ours": ours.to(dtype), "torch": plain.to(dtype)}


def check_first_step(widths: list[int], x: Tensor) -> None:
    ours, plain = networks(widths, x.device, x.dtype).values()
    training_step(ours, partial(toc.DeltaRule, lr=10, factored="always"), x)()
    training_step(plain.double(), partial(torch.optim.SGD, lr=10), x.double())()
    for found, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (found - expected).norm() < max(torch.finfo(x.dtype).eps * 4, 1e-5) * expected.norm()


def whole_steps(
    device: str, widths: list[int], rows: int, workload: str, dtype: torch.dtype = torch.float32
) -> Iterator[Row]:
    x = torch.randn(rows, widths[0], device=device, dtype=dtype)
    check_first_step(widths, x)
    rule = partial(toc.DeltaRule, lr=LR)
    kinds = {"ours": (rule, partial(rule, factored="always")), "torch": (sgd, sgd)}
    for contender, model in networks(widths, device, dtype).items():
        row = {"part": "Whole step", "workload": workload, "contender": contender}
        eager, graphed = (partial(training_step, model, kind, x) for kind in kinds[contender])
        row |= with_peak_memory(lambda eager=eager: microseconds(eager(), device), device)
        if device == "cpu":
            yield row
            continue
        size = sum(param.nbytes for param in model.parameters())
        memory = 1 + row.pop("bytes") / size
        yield row | {"memory": memory}
        us = microseconds(captured(graphed()), device)
        yield row | {"contender": f"{contender}, graph", "us": us}


def measure(device: str) -> Iterator[Row]:
    side = SIDES[device]
    layer = toc.nn.DeltaLinear(side, side, device=device).requires_grad_(False)
    parts = {
        "Update": (partial(updates, layer.weight), (1, 16, 64, 128, 256), 2),
        "Forward": (partial(forwards, layer), (1, 4, 16, 256), 1),
    }
    for part, (contenders, batches, passes) in parts.items():
        floor = passes * layer.weight.nbytes / bytes_per_microsecond(device, in_place=passes == 2)
        for rows in batches:
            row = {"part": f"{part}, {side:,} × {side:,}", "workload": f"batch {rows}"}
            yield row | {"contender": "floor", "us": floor}
            for contender, step in contenders(rows).items():
                yield row | {"contender": contender, "us": microseconds(step, device, budget=0.05)}
    yield from whole_steps(device, [side, side], 1, f"{side:,} × {side:,}, batch 1")
    yield from whole_steps(device, [3001, 4099, 2053], 7, "3,001-4,099-2,053, batch 7")
    yield from whole_steps(device, [64, 64, 64, 10], 1, "64-64-64-10, batch 1")


def table(rows: list[Row]) -> str:
    def cell(row: Row) -> str:
        return number(row["us"]) + (f" ({row['memory']:.2f})" if "memory" in row else "")

    tables = []
    for part in distinct(rows, "part"):
        own = [row for row in rows if row["part"] == part]
        tables.append(
            pivot(own, f"{part}, µs" + " (peak memory / weights)" * ("memory" in own[0]), cell)
        )
    return "\n\n".join(tables)
