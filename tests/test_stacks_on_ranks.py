"""The training libraries under DDP and FSDP2, against one process with every rank's batches."""

import importlib
import os
import tempfile
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_harness import assert_same_weights
from ranks import on_ranks
from stack_harness import (
    ADAHESSIAN,
    LBFGS,
    assert_same_model,
    batches,
    classify,
    clip_norm,
    closure_loop,
    groups,
    network,
    plain_loop,
    reset_accelerate,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.xdist_group("ranks")

# The ranks sum in another order than one process, and a finite difference magnifies that rounding.
GENTLE = partial(ADAHESSIAN, lr=0.01, eps=0.1, update_each=2)
TOLERANCE = 1e-5


@contextmanager
def launched(device):
    """The variables that torchrun would have set. The process group exists already."""
    rank, count = dist.get_rank(), dist.get_world_size()
    local = rank if device == "cpu" else torch.cuda.current_device()
    variables = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": count}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        yield


def own_share(items):
    return items[dist.get_rank() :: dist.get_world_size()]


def fit(lit, module, data, device, strategy="DDPStrategy", **options):
    count = dist.get_world_size()
    place = torch.device(device, torch.cuda.current_device() if device == "cuda" else None)
    strategy = getattr(lit.pl.strategies, strategy)()
    strategy.parallel_devices, strategy.cluster_environment = [place] * count, lit.RunningRanks()
    options |= {"strategy": strategy, "devices": "auto", "use_distributed_sampler": False}
    with launched(device):
        lit.fit(module, own_share(data), device, **options)


@pytest.mark.parametrize("strategy", ["DDPStrategy", "ModelParallelStrategy"])
@on_ranks(2)
def test_lightning(strategy, device, count):
    lit = importlib.import_module("lightning_harness")

    class Module(lit.Module):
        def configure_model(self):
            if strategy == "ModelParallelStrategy":
                fully_shard(self.network, mesh=init_device_mesh(device, (count,)))

    model, expected = network(noisy=False), network(device, noisy=False)
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1, "max_epochs": 2}
    fit(lit, Module(model, GENTLE), batches(14), device, strategy, **options)
    steps = groups(batches(14, device), 6) * 2
    plain_loop(expected, GENTLE, steps, divisor=6, clip=clip_norm(0.1))
    assert_same_weights(model.to(device), expected, TOLERANCE)


@on_ranks(2)
def test_lightning_with_lbfgs(device, count):
    lit = importlib.import_module("lightning_harness")
    model, expected = network(noisy=False), network(device, noisy=False)
    make = partial(LBFGS, process_group=dist.group.WORLD)
    fit(lit, lit.Module(model, make), batches(4), device)
    pairs = groups(batches(4, device), 2)
    whole = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
    closure_loop(expected, partial(LBFGS, process_group=None), whole)
    assert_same_model(model, expected, TOLERANCE)


TAKES_A_SHARDED_MODEL = pytest.mark.skipif(
    tuple(map(int, version("transformers").split(".")[:2])) < (5, 27),
    reason="an older Trainer would wrap the sharded model in DDP",
)


@pytest.mark.parametrize(
    "engine", [DistributedDataParallel, pytest.param(FSDPModule, marks=TAKES_A_SHARDED_MODEL)]
)
@on_ranks(2)
def test_transformers(engine, device, count):
    hf = importlib.import_module("transformers_harness")
    options = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.1, "count": 28}
    with launched(device), tempfile.TemporaryDirectory() as folder:
        model = hf.sharded_llama(folder, count) if engine is FSDPModule else hf.llama()
        trainer = hf.trainer(model, folder, device, make=GENTLE, **options)
        trainer.train()
        reset_accelerate()
    assert isinstance(trainer.model_wrapped, engine)
    expected, steps = hf.llama().to(device), groups(hf.batches(device, count=28), 6)
    plain_loop(expected, GENTLE, steps, loss_of=hf.group_loss, divisor=1, clip=clip_norm(0.1))
    assert_same_weights(model, expected, TOLERANCE)


@on_ranks(2)
def test_accelerate(device, count):
    from accelerate import Accelerator

    model, expected = network(noisy=False), network(device, noisy=False)
    with launched(device):
        accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
        wrapped, optimizer = accelerator.prepare(model, GENTLE(model.parameters()))
        for batch in own_share(batches(12, device)):
            with accelerator.accumulate(wrapped):
                optimizer.optimizer.accumulate(
                    lambda batch=batch: accelerator.backward(classify(wrapped, batch))
                )
                optimizer.step()
                optimizer.zero_grad()
        reset_accelerate()
    plain_loop(expected, GENTLE, groups(batches(12, device), 4))
    assert_same_model(model, expected, TOLERANCE)
