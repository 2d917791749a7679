"""The host's time for a step under FSDP2, beside the same step on plain parameters.

The tensors are tiny and there is one rank, so neither the kernels nor communication show.
"""

import statistics
from collections.abc import Iterator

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


def steps(params: list[Tensor]) -> dict[str, Step]:
    second_order, hessians = toc.AdaHessian(params, 1e-6), [p.grad.clone() for p in params]
    return {
        "Adadelta": toc.Adadelta(params, 1e-6).step,
        "AdaHessian": lambda: second_order.step(hessian=hessians),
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
        plain, sharded = (steps(list(model.parameters())) for model in models)
        for name in plain:
            # In turns, so that a change in the host's pace touches both.
            times = [
                [
                    microseconds(step, device, budget=0.02, rounds=1)
                    for step in (plain[name], sharded[name])
                ]
                for _ in range(ROUNDS)
            ]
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
