"""Tensors whose indices do not fit in 32 bits."""

import pytest
import torch
from harness import Twins, assert_same, every_launcher, every_optimizer
from references import probe
from torch import nn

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
def test_step_on_more_than_two_to_the_31_elements(case):
    rows = 2**31 // 27 + 5
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of GPU memory")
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
    del large, optimizer
    torch.cuda.empty_cache()
