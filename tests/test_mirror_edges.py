"""Mirror descent at the edge of a domain, and with state that comes from elsewhere."""

import copy

import pytest
import torch
from harness import through_file
from torch import nn

import torch_optim_cuda as toc
from torch_optim_cuda.mirror.domain import LARGEST_ON_SIMPLEX

GATE = (torch.logit, torch.sigmoid)


def run(optimizer, gradient, steps=1):
    (x,) = optimizer.param_groups[0]["params"]
    x.grad = torch.full_like(x, gradient)
    for _ in range(steps):
        optimizer.step()
    return x.tolist()


@pytest.mark.parametrize(
    ("pair", "gradient", "edge"), [(GATE, -1, 1), ((torch.log, torch.exp), 9, 0)]
)
def test_own_map_saturates_at_the_edge(device, pair, gradient, edge):
    x = nn.Parameter(torch.full((1,), 0.5, device=device))
    assert run(toc.MirrorDescent([x], 1.0, pair, momentum=0.5), gradient, 30) == [edge]


@pytest.mark.parametrize(
    ("dtype", "steps", "end"), [(torch.bfloat16, 8, 0.5), (torch.float, 30, 1)]
)
def test_own_map_resumes_from_a_weight_that_shows_as_the_edge(device, dtype, steps, end):
    x = nn.Parameter(torch.full((1,), 0.5, device=device, dtype=dtype))
    first, second = (toc.MirrorDescent([x], 1.0, GATE) for _ in range(2))
    assert run(first, -1, steps) == [1]
    second.load_state_dict(through_file(first.state_dict()))
    assert run(copy.deepcopy(first), 1, 8) == run(second, 1, 8) == [end]


def test_run_resumes_with_a_row_that_was_masked(device):
    x = nn.Parameter(torch.full((2, 2), 0.5, device=device))
    first, second = (toc.MirrorDescent([x], 1.0, simplex_dim=1) for _ in range(2))
    run(first, 0)
    x.detach()[0] = 0
    second.load_state_dict(through_file(first.state_dict()))
    assert run(second, 0) == [[0, 0], [0.5, 0.5]]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((4096,), None), ((4096,), 0), ((1024, 4), 1)], ids=str)
def test_zeros_that_mask_16_bit_weights_stay(device, dtype, shape, dim):
    x = nn.Parameter((10 ** -(7 * torch.rand(shape))).to(device, dtype))
    optimizer = toc.MirrorDescent([x], 0.1, simplex_dim=dim)
    x.grad = torch.randn_like(x)
    optimizer.step()
    masked = x.detach() > 0
    masked.view(-1)[::2] = False
    x.detach()[masked] = 0
    x.grad = -300 * masked.to(dtype)
    optimizer.step()
    assert masked.sum() > 1000
    assert not x[masked].any()


@pytest.mark.kernels
@pytest.mark.parametrize("power", [-25, -26, -30, -47, -48, -60])
def test_float16_weight_that_shows_as_zero_keeps_its_value(device, power):
    x = nn.Parameter(torch.zeros(9, device=device, dtype=torch.float16))
    optimizer = toc.MirrorDescent([x], 2.0**power, "euclidean")
    assert run(optimizer, -1) == run(optimizer, 0, 3) == [0] * 9
    hidden = optimizer.state[x]["compensation"]
    torch.testing.assert_close(hidden, torch.full_like(hidden, 2.0**power), rtol=2e-7, atol=0)


@pytest.mark.parametrize("scale", [1e4, 1e8, 1e18, 1e30])
def test_projection_from_the_largest_start(device, scale):
    x = nn.Parameter(LARGEST_ON_SIMPLEX * (2 * torch.rand(2000, 3) - 1).to(device))
    x.grad = scale * torch.randn_like(x)
    toc.MirrorDescent([x], 1.0, "euclidean", simplex_dim=1).step()
    torch.testing.assert_close(x.sum(1), x.new_ones(2000))


def test_switch_to_entropy_refuses_a_row_of_zeros(device):
    optimizer = toc.MirrorDescent(
        [nn.Parameter(torch.ones(2, device=device))], 1.0, "euclidean", momentum=0.5
    )
    assert run(optimizer, 1) == [0, 0]
    optimizer.param_groups[0].update(mirror_map="negative_entropy", simplex_dim=0)
    with pytest.raises(ValueError, match="all zeros"):
        optimizer.step()


def test_frozen_parameter_is_checked_once_it_has_a_gradient():
    optimizer = toc.MirrorDescent([nn.Parameter(-torch.ones(2), requires_grad=False)], 1.0)
    with pytest.raises(ValueError, match="outside the domain"):
        run(optimizer, 1)


def test_checkpoint_with_nesterov_momentum_is_refused():
    params = [nn.Parameter(torch.ones(2))]
    saved = torch.optim.SGD(params, momentum=0.9, nesterov=True).state_dict()
    with pytest.raises(ValueError, match="sets nesterov"):
        toc.MirrorDescent(params, 1.0, "euclidean").load_state_dict(saved)
