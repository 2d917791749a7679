"""Mirror descent beside the bare formulas in torch, which guard against nothing."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softshrink

import torch_optim_cuda as toc
from benchmarks.contest import (
    Build,
    Grouping,
    compensations,
    compiled,
    in_graph,
    interfaces,
    table,
    timed,
    zero_state,
)
from benchmarks.models import parameter_shapes
from benchmarks.tables import Row
from benchmarks.timing import Step, bytes_per_microsecond

__all__ = ["measure", "table"]

# A peer: it updates x in place, given x and the gradient.
Formula = Callable[[Tensor, Tensor], object]

# The gradient never changes, so small rates keep the weights from running to the domain's edge.
LR = 1e-6
PROJECTION_LR = 1e-3
P, L1 = 3.0, 0.1
OWN_OPTIONS = {"p_norm": {"p": P}, "elastic_net": {"l1": L1}}

# Each shape, and the dimension of its simplex.
SIMPLICES = {
    "cuda": [
        ((1, 32), 1),
        ((65536, 64), 1),
        ((8192, 8192), 1),
        ((1, 2**26), 1),
        ((64, 2**20), 0),
        ((8192, 8192), 0),
        ((2**25, 2), 1),
        ((90_000, 777), 1),
        ((2048, 32_000), 1),
    ],
    "cpu": [
        ((1, 32), 1),
        ((65536, 64), 1),
        ((2048, 8192), 1),
        ((1, 2**24), 1),
        ((4096, 4096), 0),
        ((2**23, 2), 1),
    ],
}


class Contest(NamedTuple):
    title: str
    workload: str
    shapes: list[tuple[int, ...]]
    options: dict[str, Any]
    formula: Formula | None
    every_interface: bool = False


def power(x: Tensor, exponent: float) -> Tensor:
    return x.abs().pow_(exponent).copysign_(x)


def p_norm(x: Tensor, g: Tensor, p: float = P) -> None:
    x.copy_(power(power(x, p - 1).add_(g, alpha=-LR), 1 / (p - 1)))


FORMULAS = {
    "euclidean": lambda x, g: x.add_(g, alpha=-LR),
    "negative_entropy": lambda x, g: x.mul_((g * -LR).exp_()),
    "log_barrier": lambda x, g: x.div_((g * x).mul_(LR).add_(1)),
    "reverse_kl": lambda x, g: x.div_((g * LR).add_(1)),
    "signed_entropy": lambda x, g: x.mul_(x.sign().mul_(g).mul_(-LR).exp_()),
    "p_norm": p_norm,
    "elastic_net": lambda x, g: x.copy_(
        softshrink(x.sign().mul_(L1).add_(x).add_(g, alpha=-LR), L1)
    ),
}


def foreach_entropy(weights: list[Tensor], grads: list[Tensor]) -> None:
    factors = torch._foreach_mul(grads, -LR)
    torch._foreach_exp_(factors)
    torch._foreach_mul_(weights, factors)


FOREACH = {
    FORMULAS["euclidean"]: partial(torch._foreach_add_, alpha=-LR),
    FORMULAS["negative_entropy"]: foreach_entropy,
}


def options_of(name: str) -> dict[str, Any]:
    return {"lr": LR, "mirror_map": name} | OWN_OPTIONS.get(name, {})


def normalise(x: Tensor, g: Tensor, dim: int) -> None:
    x.mul_((g * -LR).exp_())
    x.div_(x.sum(dim, keepdim=True))


def project(x: Tensor, g: Tensor, dim: int) -> None:
    y = x.add_(g, alpha=-PROJECTION_LR).movedim(dim, -1)
    counts = torch.arange(1, y.shape[-1] + 1, device=y.device)
    thresholds = y.sort(descending=True).values.cumsum_(-1).sub_(1).div_(counts)
    y.sub_(thresholds.amax(-1, keepdim=True)).clamp_(min=0)


def contests(device: str) -> Iterator[Contest]:
    models = parameter_shapes()
    entropy = options_of("negative_entropy")
    for name, shapes in models.items():
        yield Contest("Entropy", name, shapes, entropy, FORMULAS["negative_entropy"], True)
    flat = [(sum(map(math.prod, models["ResNet-50"])),)]
    for name, formula in FORMULAS.items():
        yield Contest("One tensor of 25.6M", name, flat, options_of(name), formula)
    without_roots = options_of("p_norm") | {"p": 2.3}, partial(p_norm, p=2.3)
    yield Contest("One tensor of 25.6M", "p_norm, p = 2.3", flat, *without_roots)

    simplices = [
        (f"{shape[0]:,} × {shape[1]:,}" + (", columns" if dim == 0 else ""), [shape], dim)
        for shape, dim in SIMPLICES[device]
    ]
    simplices.append(("200 tensors of 14 × 8", [(14, 8)] * 200, 1))
    for title, options, formula in [
        ("Entropy on the simplex", entropy, normalise),
        ("Projection", {"lr": PROJECTION_LR, "mirror_map": "euclidean"}, project),
        ("Log barrier on the simplex", {"lr": PROJECTION_LR, "mirror_map": "log_barrier"}, None),
    ]:
        for name, shapes, dim in simplices:
            peer = formula and partial(formula, dim=dim)
            along = options | {"simplex_dim": dim}
            yield Contest(title, name, shapes, along, peer, options is entropy)


def make_params(contest: Contest, device: str) -> list[Tensor]:
    params = []
    for shape in contest.shapes:
        x = torch.rand(shape, device=device).add_(0.5)
        if (dim := contest.options.get("simplex_dim")) is not None:
            x /= x.sum(dim, keepdim=True)
        params.append(nn.Parameter(x))
        params[-1].grad = torch.randn_like(x)
    return params


def contenders(
    options: dict[str, Any], formula: Formula | None, device: str, grouped: Grouping = list
) -> dict[str, Build]:
    def ours(params: list[Tensor]) -> Step:
        return toc.MirrorDescent(grouped(params), **options).step

    def functional(params: list[Tensor]) -> Step:
        lists = [param.grad for param in params], (), zero_state(params)
        update = partial(toc.functional.mirror_descent, compensations=compensations(params))
        return partial(update, params, *lists, **options)

    def peer(params: list[Tensor]) -> Step:
        pairs = [(param.detach(), param.grad) for param in params]
        return lambda: [formula(*pair) for pair in pairs]

    def foreach(params: list[Tensor]) -> Step:
        return partial(FOREACH[formula], [p.detach() for p in params], [p.grad for p in params])

    builds = interfaces(ours, functional, device)
    if formula is not None:
        builds |= {"torch": peer, "torch, compiled": compiled(peer)}
    if formula in FOREACH:
        builds["torch foreach"] = foreach
        if device == "cuda":
            builds["torch foreach, graph"] = in_graph(foreach)
    return builds


def takes_part(name: str, contest: Contest, device: str, *, compile_peer: bool) -> bool:
    """Compiling takes most of the suite's time, so the slowest compilations need `compile_peer`."""
    count = len(contest.shapes)
    if name == "ours, compiled":
        return contest.every_interface and (count <= 10 or contest.workload == "ResNet-50")
    if name == "torch, compiled" and device == "cuda" and contest.title == "Projection":
        # Inductor cannot compile the sort and scan down long columns for a GPU.
        return compile_peer and contest.workload != "8,192 × 8,192, columns"
    if name == "torch, compiled":
        return count <= (1000 if compile_peer else 10)
    if "foreach" in name:
        return count > 1
    return name in ("ours", "torch") or contest.every_interface


def check(contest: Contest, device: str) -> None:
    params = make_params(contest, device)
    expected = [param.detach().double() for param in params]
    for x, param in zip(expected, params, strict=True):
        param.grad *= 1e-3 / contest.options["lr"]  # A step well above the tolerance.
        contest.formula(x, param.grad.double())
    toc.MirrorDescent(params, **contest.options).step()
    for x, param in zip(expected, params, strict=True):
        assert (param - x).norm() < 1e-5 * x.norm(), contest


def run(contest: Contest, device: str, *, compile_peer: bool = False) -> Iterator[Row]:
    if contest.formula is not None:
        check(contest, device)
    row = {"optimizer": contest.title, "workload": contest.workload}
    traffic = 12 * sum(map(math.prod, contest.shapes))
    yield row | {"contender": "floor", "us": traffic / bytes_per_microsecond(device, in_place=True)}
    for name, build in contenders(contest.options, contest.formula, device).items():
        if takes_part(name, contest, device, compile_peer=compile_peer):
            yield row | timed(
                name, lambda b=build: b(make_params(contest, device)), traffic, device, budget=0.1
            )


def measure(device: str, *, compile_peer: bool = False) -> Iterator[Row]:
    torch.compile(torch.exp)(torch.ones(1, device=device))  # Loads the compiler.
    for contest in contests(device):
        yield from run(contest, device, compile_peer=compile_peer)
