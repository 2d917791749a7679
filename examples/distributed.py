"""Trains on digits under DDP or FSDP2, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 -m examples.distributed --checkpoint out/run
torchrun --standalone --nproc-per-node 3 -m examples.distributed --checkpoint out/run
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_optim_cuda as toc
from examples import data, networks


def save(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=folder)


def load(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"weights": weights, "state": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def train(args: argparse.Namespace, device: str) -> None:
    rank, count = dist.get_rank(), dist.get_world_size()
    images = data.digits(device)
    x, y = images.train_x[rank::count], images.train_y[rank::count]
    torch.manual_seed(0)
    model = networks.perceptron(x[0].numel()).to(device)
    if args.engine == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device, (count,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if args.optimizer == "lbfgs":
        options = {"max_iter": 2, "history_size": 10, "process_group": dist.group.WORLD}
        optimizer = toc.LBFGS(model.parameters(), **options)
    else:
        optimizer = toc.AdaHessian(model.parameters(), lr=0.02)
    if args.checkpoint and args.checkpoint.exists():
        load(model, optimizer, args.checkpoint)

    def closure() -> Tensor:
        optimizer.zero_grad()
        # The ranks' losses are averaged, and their shares of the images may be uneven.
        loss = nn.functional.cross_entropy(model(x), y, reduction="sum")
        loss = loss * count / len(images.train_y)
        loss.backward()
        return loss

    def report(when: str) -> None:
        with torch.no_grad():
            right = model(images.test_x).argmax(1) == images.test_y
        if rank == 0:
            print(f"{when}: {right.float().mean():.1%} of the held-out digits on {count} ranks")

    report("Before")
    for _ in range(args.steps):
        optimizer.step(closure)
    if args.checkpoint:
        save(model, optimizer, args.checkpoint)
    report("After")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engine", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--optimizer", choices=["adahessian", "lbfgs"], default="adahessian")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save to")
    args = parser.parse_args(argv)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as --help shows")

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    try:
        train(args, "cuda" if has_gpus else "cpu")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
