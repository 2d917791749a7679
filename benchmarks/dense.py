"""The update alone, through each interface, beside its peers and the memory floor."""

from collections.abc import Iterator
from functools import partial

import pytorch_optimizer
import timm.optim
import torch
from torch import Tensor, nn

import torch_optim_cuda as toc
from benchmarks.contest import Build, compiled, in_graph, interfaces, table, timed
from benchmarks.models import parameter_shapes
from benchmarks.tables import Row
from benchmarks.timing import Step, bytes_per_microsecond

__all__ = ["measure", "table"]

BYTES_PER_ELEMENT = {"Adadelta": 28, "AdaHessian": 32}


def random_like(params: list[Tensor]) -> list[Tensor]:
    return [torch.randn_like(param) for param in params]


def zero_state(params: list[Tensor], counters: int) -> list[list[Tensor]]:
    moments = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    return moments + [[param.new_zeros(()) for param in params] for _ in range(counters)]


def adadelta_functional(params: list[Tensor]) -> Step:
    grads = [param.grad for param in params]
    return partial(toc.functional.adadelta, params, grads, *zero_state(params, 1))


def adahessian_functional(params: list[Tensor]) -> Step:
    lists = [param.grad for param in params], random_like(params), *zero_state(params, 2)
    return partial(toc.functional.adahessian, params, *lists)


def adahessian(params: list[Tensor]) -> Step:
    return partial(toc.AdaHessian(params).step, hessian=random_like(params))


def timm_adahessian(params: list[Tensor]) -> Step:
    optimizer = timm.optim.Adahessian(params, avg_conv_kernel=True)
    optimizer.zero_hessian = optimizer.set_hessian = lambda: None  # Leaves the update alone.
    for param, hessian in zip(params, random_like(params), strict=True):
        param.hess = hessian
    return optimizer.step


def pytorch_optimizer_adahessian(params: list[Tensor]) -> Step:
    optimizer = pytorch_optimizer.AdaHessian(params)
    return partial(optimizer.step, hessian=random_like(params))


def contenders(device: str) -> dict[str, dict[str, Build]]:
    ours = partial(interfaces, device=device)

    def torch_adadelta(**options: bool) -> Build:
        return lambda params: torch.optim.Adadelta(params, **options).step

    peers = {"torch foreach": torch_adadelta(foreach=True)}
    if device == "cuda":
        peers["torch foreach, graph"] = in_graph(torch_adadelta(foreach=True, capturable=True))
        peers["torch, compiled"] = compiled(torch_adadelta())
    else:
        peers["torch loop"] = torch_adadelta(foreach=False)
    return {
        "Adadelta": ours(lambda params: toc.Adadelta(params).step, adadelta_functional) | peers,
        "AdaHessian": ours(adahessian, adahessian_functional)
        | {"timm": timm_adahessian, "pytorch-optimizer": pytorch_optimizer_adahessian},
    }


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
    compiled(adahessian)(make_params([torch.Size([1])], device))()  # Loads the compiler.
    for workload, shapes in parameter_shapes().items():
        check_against_torch(shapes, device)
        elements = sum(shape.numel() for shape in shapes)
        for optimizer, builds in contenders(device).items():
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
