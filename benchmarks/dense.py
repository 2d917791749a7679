"""The update alone, through each interface, beside its peers and the memory floor."""

from collections.abc import Callable, Iterator
from functools import partial

import pytorch_optimizer
import timm.optim
import torch
from torch import Tensor, nn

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

BYTES_PER_ELEMENT = {"Adadelta": 28, "AdaHessian": 32}


def curvatures(params: list[Tensor]) -> list[Tensor]:
    return [param.detach().clone() for param in params]


def functional(update: Callable[..., None], params: list[Tensor], *given: list[Tensor]) -> Step:
    """Both updates keep two moments, and a counter for the gradients and for each other input."""
    inputs = [param.grad for param in params], *given
    counters = [[torch.zeros((), device=param.device) for param in params] for _ in inputs]
    state = zero_state(params), zero_state(params), *counters
    return partial(update, params, *inputs, *state, compensations=compensations(params))


def adadelta(device: str, grouped: Grouping = list) -> dict[str, Build]:
    def build(kind: type, **options: bool) -> Build:
        return lambda params: kind(grouped(params), **options).step

    peer = partial(build, torch.optim.Adadelta)
    builds = interfaces(build(toc.Adadelta), partial(functional, toc.functional.adadelta), device)
    builds["torch foreach"] = peer(foreach=True)
    if device == "cpu":
        return builds | {"torch loop": peer(foreach=False)}
    return builds | {
        "torch foreach, graph": in_graph(peer(foreach=True, capturable=True)),
        "torch, compiled": compiled(peer()),
    }


def adahessian(device: str, grouped: Grouping = list) -> dict[str, Build]:
    def build(kind: type) -> Build:
        return lambda params: partial(kind(grouped(params)).step, hessian=curvatures(params))

    def as_function(params: list[Tensor]) -> Step:
        return functional(toc.functional.adahessian, params, curvatures(params))

    def with_timm(params: list[Tensor]) -> Step:
        optimizer = timm.optim.Adahessian(grouped(params), avg_conv_kernel=True)
        optimizer.zero_hessian = optimizer.set_hessian = lambda: None  # Leaves the update alone.
        for param, hessian in zip(params, curvatures(params), strict=True):
            param.hess = hessian
        return optimizer.step

    peers = {"timm": with_timm, "pytorch-optimizer": build(pytorch_optimizer.AdaHessian)}
    return interfaces(build(toc.AdaHessian), as_function, device) | peers


def make_params(shapes: list[torch.Size], device: str) -> list[Tensor]:
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def check_against_torch(shapes: list[torch.Size], device: str) -> None:
    results = []
    for kind in (torch.optim.Adadelta, toc.Adadelta):
        torch.manual_seed(0)
        results.append(make_params(shapes, device))
        kind(results[-1]).step()
    torch.testing.assert_close(results[1], results[0])


def measure(device: str, *, compile_peer: bool = False) -> Iterator[Row]:
    contenders = {"Adadelta": adadelta(device), "AdaHessian": adahessian(device)}
    # Loads the compiler.
    contenders["AdaHessian"]["ours, compiled"](make_params([torch.Size([1])], device))()
    for workload, shapes in parameter_shapes().items():
        check_against_torch(shapes, device)
        elements = sum(shape.numel() for shape in shapes)
        for optimizer, builds in contenders.items():
            traffic = elements * BYTES_PER_ELEMENT[optimizer]
            row = {"optimizer": optimizer, "workload": workload}
            floor = traffic / bytes_per_microsecond(device, in_place=True)
            targets = {"target": max(1.1 * floor, 30 + len(shapes))} if device == "cuda" else {}
            for contender, us in ({"floor": floor} | targets).items():
                yield row | {"contender": contender, "us": us}
            for contender, build in builds.items():
                compiles = "compiled" in contender
                if compiles and (len(shapes) > 1000 or not (compile_peer or "ours" in contender)):
                    continue
                yield row | timed(
                    contender, lambda b=build, s=shapes: b(make_params(s, device)), traffic, device
                )
