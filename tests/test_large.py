"""Tensors whose indices do not fit in 32 bits."""

import math

import pytest
import torch
from harness import Twins, assert_same, every_launcher, every_optimizer
from references import probe
from torch import nn

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("large")


def test_probe_past_two_to_the_31(device):
    signs = torch.empty(2**31 + 200, dtype=torch.bfloat16, device=device)
    torch.ops.torch_optim_cuda.fill_probe_([signs], 0, torch.tensor(0, device=device), 0, [0], 1.0)
    assert_same(signs[2**31 :], probe((200,), first_block=2**24).to(signs))


@every_launcher
def test_offsets_past_two_to_the_32(case, device):
    memory = torch.empty(2**32 + 8, dtype=torch.bfloat16, device=device)
    view = memory.as_strided((3, 1, 5), (2**31, 1, 1)).normal_()
    twins = Twins(case, [nn.Parameter(view)])
    twins.step()
    twins.check()


@pytest.mark.cuda
@every_optimizer
def test_step_on_more_than_two_to_the_31_elements(case, need_gpu_memory):
    rows = 2**31 // 27 + 5
    need_gpu_memory(40)
    small, grad, hessian = torch.randn(3, 1, 3, 9, device="cuda").bfloat16()
    large = nn.Parameter(small.repeat(rows, 1, 1))
    large.grad = grad.repeat(rows, 1, 1)
    optimizer = case.ours([large])
    case.step(optimizer, [hessian.expand_as(large)])

    twins = Twins(case, [nn.Parameter(small)])
    twins.params[0].grad = grad
    twins.step([hessian])
    twins.check()
    assert all((part == small).all() for part in large.detach().chunk(16))
    for name in case.moments:
        assert_same(optimizer.state[large][name][-1:], twins.optimizer.state[twins.params[0]][name])


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2**31 + 8,), (2**25 + 1, 64), (2**30 + 1, 2)], ids=str)
def test_simplex_of_more_than_two_to_the_31_elements(shape, need_gpu_memory):
    need_gpu_memory(40)
    x = torch.ones(shape, device="cuda")
    grad = torch.zeros(shape[-1:], device="cuda")
    grad[-1] = -math.log(shape[-1] - 1) - 1
    lists = [x], [grad.expand(shape)], [], [torch.zeros_like(x)]
    toc.functional.mirror_descent(*lists, lr=1.0, simplex_dim=-1)
    assert x.view(-1)[-1].item() == pytest.approx(math.e / (1 + math.e), rel=1e-5)
    assert x.view(-1)[-2].item() == pytest.approx(1 / (1 + math.e) / (shape[-1] - 1), 1e-5, 0)
