"""Any strides for any operand, with sentinels around every tensor."""

import math

import pytest
import torch
from harness import (
    ADAHESSIAN,
    DTYPES,
    SIMPLEX,
    Twins,
    assert_same,
    every_launcher,
    random_like,
)
from hypothesis import given
from hypothesis import strategies as st
from references import probe
from torch import nn

import torch_optim_cuda as toc

pytestmark = pytest.mark.kernels

SENTINEL = 77.0
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 8, 17]), max_size=5).filter(
    lambda shape: math.prod(shape) < 5000
)


def strided(data, shape, dtype, device, *, may_expand=False):
    """A random view with permuted dimensions, gaps and an offset, and the memory around it."""
    strides, reach = [0] * len(shape), 1
    for dim in data.draw(st.permutations(range(len(shape)))):
        if shape[dim] == 1:
            strides[dim] = data.draw(st.integers(0, 99))
        elif not (may_expand and data.draw(st.integers(0, 4)) == 4):
            strides[dim] = reach * data.draw(st.sampled_from([1, 1, 1, 2]))
            reach = strides[dim] * shape[dim]
    offset = data.draw(st.sampled_from([0, 1, 4, 7]))
    memory = torch.full((offset + reach + 8,), SENTINEL, dtype=dtype, device=device)
    view = memory.as_strided(shape, strides, offset)
    return (random_like(memory).as_strided(shape, strides, offset) if may_expand else view), memory


@every_launcher
@given(data=st.data())
def test_update_with_any_layout(case, device, data):
    torch.manual_seed(0)
    dtype = data.draw(st.sampled_from(DTYPES if case is SIMPLEX else [*DTYPES, torch.complex64]))
    made = [
        strided(data, shape, dtype, device)
        for shape in data.draw(st.lists(shapes, min_size=1, max_size=3))
    ]
    params = [nn.Parameter(view.copy_(random_like(view))) for view, _ in made]
    twins = Twins(case, params, **data.draw(st.sampled_from(case.variants[:3])))
    for _ in range(2):
        for param in params:
            param.grad = strided(data, param.shape, dtype, device, may_expand=True)[0]
        twins.step([strided(data, p.shape, dtype, device, may_expand=True)[0] for p in params])
    twins.check()
    for view, memory in made:
        view.fill_(SENTINEL)
        assert (memory == SENTINEL).all()


@every_launcher
def test_weights_mapped_from_a_file_at_an_odd_address(case):
    weight = torch.frombuffer(bytearray(4003), dtype=torch.float32, offset=3).view(10, 10, 10)
    twins = Twins(case, [nn.Parameter(weight.copy_(torch.randn(10, 10, 10)))])
    twins.step()
    twins.check()


@pytest.mark.parametrize("average", ["kernel", 2, 31, 64, 1000, 10**9])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_block_means_across_threads_and_tiles(device, average, layout):
    shapes = [(96, 64, 3, 3), (16, 3, 7, 7), (8, 3, 32, 32)]
    weights = [torch.randn(shape, device=device).to(memory_format=layout) for shape in shapes]
    twins = Twins(ADAHESSIAN, [nn.Parameter(weight) for weight in weights], average=average)
    twins.step()
    twins.check()


def test_more_block_means_than_the_scratch_holds(device):
    params = [nn.Parameter(torch.randn(900_000, device=device).double()) for _ in range(4)]
    hessians = [torch.randn_like(param) for param in params]
    optimizer = ADAHESSIAN.ours(params, betas=(0, 0), average=2)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step(hessian=hessians)
    for param, hessian in zip(params, hessians, strict=True):
        expected = hessian.abs().view(-1, 2).mean(1).square().repeat_interleave(2)
        torch.testing.assert_close(optimizer.state[param]["exp_hessian_diag_sq"], expected)


@given(data=st.data())
def test_probe_is_philox_in_row_major_order(device, data):
    shape, dtype = data.draw(shapes), data.draw(st.sampled_from(DTYPES))
    seed, draw, sample, stream = (data.draw(st.integers(0, 2**n - 1)) for n in (63, 32, 32, 32))
    view, memory = strided(data, shape, dtype, device)
    torch.ops.torch_optim_cuda.fill_probe_(
        [view], seed, torch.tensor(draw, device=device), sample, [stream], 1.0
    )
    assert_same(view, probe(shape, seed=seed, draw=draw, sample=sample, stream=stream).to(view))
    view.fill_(SENTINEL)
    assert (memory == SENTINEL).all()


@given(data=st.data())
def test_overlap_search_agrees_with_marking_the_bytes(data):
    memory = torch.zeros(400, dtype=torch.float64)
    views, covered = [], []
    for _ in range(2):
        typed = memory.view(data.draw(st.sampled_from([torch.float64, torch.float16])))
        inner, step = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 5))
        shape, outer = (data.draw(st.integers(1, 5)), inner), data.draw(st.integers(0, 9))
        view = typed.as_strided(shape, (inner * step + outer, step), data.draw(st.integers(0, 12)))
        memory.zero_()
        view.view(torch.int64 if view.dtype == torch.float64 else torch.int16).fill_(-1)
        views.append(view)
        covered.append(memory.view(torch.uint8) != 0)
    assert bool(torch.ops.torch_optim_cuda.find_overlap(views)) == bool(
        (covered[0] & covered[1]).any()
    )


def test_misaligned_counters_are_refused():
    def misaligned(dtype):
        return torch.frombuffer(bytearray(9), dtype=dtype, count=1, offset=1).view(())

    ops, tensors = torch.ops.torch_optim_cuda, [[torch.ones(3)] for _ in range(4)]
    with pytest.raises(RuntimeError, match="draw is not aligned"):
        ops.fill_probe_(tensors[0], 0, misaligned(torch.int64), 0, [0], 1.0)
    with pytest.raises(RuntimeError, match=r"steps\[0\] is not aligned"):
        toc.functional.adadelta(*tensors, [misaligned(torch.float32)])
