"""One problem, for a single process and for DDP and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import closure_for
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import torch_optim_cuda as toc

ROWS = 12
_meshes = {}

OPTIMIZERS = {
    "adadelta": (toc.Adadelta, {"weight_decay": 0.01}),
    "adahessian": (toc.AdaHessian, {"lr": 0.02}),
    "adahessian-blocks": (toc.AdaHessian, {"lr": 0.02, "average": 4}),
    "adahessian-samples": (toc.AdaHessian, {"lr": 0.02, "average": 7, "n_samples": 2}),
    "mirror": (toc.MirrorDescent, {"lr": 0.1, "mirror_map": "signed_entropy", "momentum": 0.5}),
    "simplex": (toc.MirrorDescent, {"lr": 0.1, "mirror_map": "euclidean", "simplex_dim": 0}),
    "delta": (toc.DeltaRule, {"lr": 0.05}),
    "lbfgs": (toc.LBFGS, {"max_iter": 3, "history_size": 5}),
    "lbfgs-fixed": (toc.LBFGS, {"max_iter": 2, "lr": 0.3, "line_search_fn": None}),
    "lbfgs-limits": (toc.LBFGS, {"max_iter": 3, "bounds": (-0.3, 0.4), "l1": 1e-3}),
}
every_method = pytest.mark.parametrize("method", OPTIMIZERS)
both_engines = pytest.mark.parametrize("engine", ["ddp", "fsdp"])


def network(device, dtype=torch.float64):
    """Its sizes give uneven shards on two and three ranks, and empty ones in the last layer."""
    torch.manual_seed(1)
    layers = nn.Conv1d(2, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 7), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(7, 1)).to(device, dtype)


def batch(device, step=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(step)
    return [
        torch.randn(ROWS, *shape, generator=generator).to(device, dtype) for shape in ((2, 6), (1,))
    ]


def own_rows(tensors):
    return [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in tensors]


def mesh_of(device, *shape):
    shape = shape or (dist.get_world_size(),)
    if shape not in _meshes:
        names = ("copies", "shards")[-len(shape) :]
        _meshes[shape] = init_device_mesh(device, shape, mesh_dim_names=names)
    return _meshes[shape]


def _last_even_dimension(param):
    even = [dim for dim, size in enumerate(param.shape) if size % dist.get_world_size() == 0]
    return Shard(max(even, default=0))


def parallel(model, engine, device, **options):
    """A copy of the model under DDP, FSDP2, FSDP2 cut along other dimensions, or HSDP."""
    model = copy.deepcopy(model)
    if engine == "ddp":
        return DistributedDataParallel(model, **options)
    options["mesh"] = (
        mesh_of(device, 2, dist.get_world_size() // 2) if engine == "hsdp" else mesh_of(device)
    )
    if engine == "columns":
        options["shard_placement_fn"] = _last_even_dimension
    fully_shard(model[3], **options)
    return fully_shard(model, **options)


def optimizer_for(model, method, **changes):
    kind, options = OPTIMIZERS[method]
    if kind is toc.LBFGS and not isinstance(next(model.parameters()), DTensor):
        group = model.process_group if isinstance(model, DistributedDataParallel) else None
        options = options | {"process_group": group}
    return kind(model.parameters(), **options | changes)


def is_parallel(model):
    return isinstance(model, DistributedDataParallel) or hasattr(model, "reshard")


def closure_of(model, optimizer, data):
    x, y = own_rows(data) if is_parallel(model) else data
    return closure_for(optimizer, lambda: mse_loss(model(x).to(y.dtype), y))


def train(model, optimizer, device, steps, dtype=torch.float64):
    for step in steps:
        optimizer.step(closure_of(model, optimizer, batch(device, step, dtype)))


def gathered(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def weights(model):
    if hasattr(model, "reshard"):
        model.reshard()
    return [gathered(param) for param in model.parameters()]


def assert_same_weights(model, reference, tolerance=1e-8):
    torch.testing.assert_close(weights(model), weights(reference), rtol=tolerance, atol=tolerance)


def assert_ranks_agree(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert values == [value] * len(values)
