"""Starts and single steps for every mirror map."""

import mirror_references
import pytest
import torch
from harness import Case, Twins
from torch import nn

import torch_optim_cuda as toc

SIMPLEX_MAPS = ["negative_entropy", "euclidean", "log_barrier", "reverse_kl"]
MAPS = [*SIMPLEX_MAPS, "signed_entropy", "p_norm", "elastic_net"]
POSITIVE_MAPS = {"negative_entropy", "log_barrier", "reverse_kl"}
OWN_OPTIONS = {"p_norm": {"p": 1.5}, "elastic_net": {"l1": 0.3}}

every_map = pytest.mark.parametrize("mirror_map", MAPS)
every_simplex_map = pytest.mark.parametrize("mirror_map", SIMPLEX_MAPS)

ANY_MAP = Case(
    toc.MirrorDescent,
    mirror_references.MirrorDescent,
    lambda optimizer, hessians: optimizer.step(),
    (),
    [],
)


def start(shape, device, dtype=torch.float32, *, mirror_map="negative_entropy", dim=None):
    x = torch.rand(shape, dtype=torch.float64) + 0.05
    if dim is not None:
        x = x / x.sum(dim, keepdim=True)
    elif mirror_map not in POSITIVE_MAPS:
        x = x * torch.randn(shape).sign()
    return nn.Parameter(x.to(device, dtype))


def twins_for(params, mirror_map, **options):
    options = OWN_OPTIONS.get(mirror_map, {}) | options
    return Twins(ANY_MAP, params, mirror_map=mirror_map, **options)


def descend(x, grads, device, dtype=torch.float32, *, lr=1.0, **options):
    """The weights after one step for each gradient, with any compensation added."""
    param = nn.Parameter(torch.as_tensor(x, dtype=dtype).to(device, copy=True))
    optimizer = toc.MirrorDescent([param], lr, **options)
    for grad in grads:
        param.grad = torch.as_tensor(grad, dtype=dtype).to(device).expand_as(param)
        optimizer.step()
    return (param.detach() + optimizer.state[param].get("compensation", 0)).double().cpu()
