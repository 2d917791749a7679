"""Mirror descent on the simplex: known answers, extremes, and every path of the row launchers."""

import math

import pytest
import torch
from harness import DTYPES, assert_same
from hypothesis import given
from hypothesis import strategies as st
from mirror_harness import descend, every_simplex_map, start, twins_for
from mirror_references import exact_on_simplex, on_simplex
from torch import nn

import torch_optim_cuda as toc


def maximise(objective, weights, lr, steps):
    optimizer = toc.MirrorDescent([weights], lr, simplex_dim=0, maximize=True)
    for _ in range(steps):
        optimizer.zero_grad()
        objective(weights).backward()
        optimizer.step()
    return objective(weights).item()


def test_channel_capacity(device):
    channel = torch.tensor([[1, 0], [0.5, 0.5]], device=device)

    def information(inputs):
        entropy = torch.special.entr
        return entropy(inputs @ channel).sum() - inputs @ entropy(channel).sum(1)

    inputs = nn.Parameter(torch.full((2,), 0.5, device=device))
    assert maximise(information, inputs, 1, 60) == pytest.approx(math.log(1.25), abs=1e-6)
    assert inputs.tolist() == pytest.approx([0.6, 0.4], abs=1e-6)


def test_d_optimal_design(device):
    points = torch.linalg.vander(torch.linspace(-1, 1, 21, device=device), N=3)
    weights = nn.Parameter(torch.full((21,), 1 / 21, device=device))

    def log_determinant(w):
        a, b, c = (points[:, :, None] * points[:, None] * w[:, None, None]).sum(0)
        return (a * torch.linalg.cross(b, c)).sum().log()

    assert math.exp(maximise(log_determinant, weights, 0.3, 1000)) == pytest.approx(4 / 27, 1e-4)
    assert weights[[0, 10, 20]].tolist() == pytest.approx([1 / 3] * 3, abs=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("push", [200, 1000])
def test_weight_comes_back_from_underflow(device, dtype, push):
    x = descend([0.5, 0.5], [[push, 0], [-push, 0]], device, dtype, simplex_dim=0)
    assert x.tolist() == pytest.approx([0.5, 0.5], abs=push * 3e-8)


# Each shape is taken along every dimension. Together they reach every kind of tile on the CPU, and
# on CUDA rows for one thread, a warp, a block and a team, both wide and not.
SHAPES = [
    (1, 1),
    (700, 2),
    (300, 64),
    (3, 37, 50),
    (5, 41, 12),
    (2, 1001),
    (9, 4100),
    (2, 20_000),
    (8200, 33),
]


def assert_solves(mirror_map, x, step, dim, result):
    expected = on_simplex(mirror_map, x.double(), step.double(), dim)
    tolerance = 1e-12 if result.dtype == torch.float64 else 1e-5
    assert (result - expected).abs().sum(dim).max() < tolerance
    assert (result.double().sum(dim) - 1).abs().max() < tolerance / 10
    assert (result >= 0).all() if mirror_map == "euclidean" else (result > 0).all()


def step_once(mirror_map, x, grad, dim):
    result = x.detach().clone()
    lists = [result], [grad], [], [torch.zeros_like(x)]
    toc.functional.mirror_descent(*lists, lr=1.0, mirror_map=mirror_map, simplex_dim=dim)
    return result


@pytest.mark.kernels
@every_simplex_map
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_length_along_any_dimension(device, mirror_map, shape):
    for dim in range(len(shape)):
        x = start(shape, device, dim=dim).detach()
        # Each row has a size of step and a common offset of its own, so their searches differ.
        scales, offsets = torch.randn(2, *x.narrow(dim, 0, 1).shape, device=device)
        grad = torch.randn_like(x) * 10 ** (2 * scales.clamp(-3, 0.7) - 1) + offsets
        result = step_once(mirror_map, x, grad, dim)
        # initcheck reports torch's own sums down long columns on a GPU.
        assert_solves(mirror_map, x.cpu(), grad.cpu(), dim, result.cpu())


@pytest.mark.cuda
@every_simplex_map
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2**24,), 0),
        ((5, 3_000_001), 1),
        ((70_000, 130), 0),
        ((2**22, 3), 0),
        ((700, 9000), 1),
    ],
    ids=str,
)
def test_rows_that_outgrow_a_team(mirror_map, shape, dim):
    x = torch.rand(shape, device="cuda") + 0.05
    x, grad = x / x.sum(dim, keepdim=True), torch.randn_like(x) / 100
    result = step_once(mirror_map, x, grad, dim)
    assert_solves(mirror_map, x, grad, dim, result)
    assert_same(step_once(mirror_map, x, grad, dim), result)


@pytest.mark.kernels
@every_simplex_map
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, -1])
def test_matches_reference_with_every_option(device, mirror_map, dtype, dim):
    shapes = [(5, 3), (), (0, 4), (4, 0), (130, 72), (17_000,)]
    params = [start(shape, device, dtype, dim=dim) for shape in shapes]
    options = {"momentum": 0.7, "weight_decay": 0.1, "maximize": True, "floor": 0.1}
    twins = twins_for(params, mirror_map, lr=0.2, simplex_dim=dim, **options)
    for _ in range(3):
        twins.step()
    twins.check()


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(40, 3), (200, 60), (3, 20_000)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_remainders_on_every_path(device, shape, dim):
    x = start(shape, "cpu", dim=dim).detach()
    grad = 300 * (torch.rand(shape) < 0.3)
    result = descend(x, [grad, 0 * grad, -grad], device, simplex_dim=dim)
    torch.testing.assert_close(result, x.double(), rtol=2e-4, atol=0)


def extreme_floats(dtype):
    info = torch.finfo(dtype)
    sizes = st.one_of(
        st.floats(0, 4),
        st.floats(0, 300),
        st.floats(-40, math.log2(info.max) - 0.01).map(lambda e: 2.0**e),
        st.sampled_from([0.0, 1.0, 2.0**15, info.max]),
    )
    return st.one_of(sizes, sizes.map(lambda size: -size))


@every_simplex_map
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@given(data=st.data())
def test_any_finite_gradient_gives_the_minimiser(device, mirror_map, dtype, data):
    logs = st.one_of(st.floats(-3, 0), st.floats(-80, 0))
    pairs = data.draw(st.lists(st.tuples(logs, extreme_floats(dtype)), min_size=1, max_size=6))
    x, grad = torch.tensor(pairs, dtype=dtype).unbind(1)
    x = x.softmax(0) * data.draw(st.sampled_from([1, 1, 1, 0.5, 1000]))
    grad = (grad + data.draw(st.sampled_from([0, 0, 7, -1e30]))).nan_to_num()
    result = step_once(mirror_map, x.to(device), grad.to(device), 0).tolist()
    eps = torch.finfo(dtype).eps
    assert min(result) >= 0 if mirror_map == "euclidean" else min(result) > 0
    assert sum(result) == pytest.approx(1, abs=4 * eps)
    expected = exact_on_simplex(mirror_map, x.tolist(), grad.tolist())
    scale = 100 * max(1, x.sum().item())
    if mirror_map == "log_barrier":  # Rounding 1/x moves a weight that grows by this many eps.
        scale += max(new**2 / old for new, old in zip(expected, x.tolist(), strict=True))
    assert result == pytest.approx(expected, abs=scale * eps)


@every_simplex_map
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_any_16_bit_gradient_leaves_a_point_of_the_simplex(device, mirror_map, dtype):
    grads = torch.randint(-(2**15), 2**15, (3, 4000, 5)).short().view(dtype).nan_to_num()
    x = torch.full((4000, 5), 0.2)
    result = descend(
        x, grads, device, dtype, lr=9, mirror_map=mirror_map, simplex_dim=1, momentum=1
    )
    assert (result >= 0).all() if mirror_map == "euclidean" else (result > 0).all()
    assert (result.sum(1) - 1).abs().max() < 1e-6


@every_simplex_map
def test_sums_do_not_drift(device, mirror_map):
    x = start((2, 7), device, dim=1).detach()
    grads = torch.randn(250, 2, 7, device=device)
    grads = [[grad] for grad in torch.cat([grads, -grads])] * 200
    lists = [x], [], [torch.zeros_like(x)]
    for grad in grads:
        toc.functional.mirror_descent(
            lists[0], grad, *lists[1:], lr=0.01, mirror_map=mirror_map, simplex_dim=1
        )
    assert len(grads) == 100_000
    assert (x.double().sum(1) - 1).abs().max() < 3e-7


@every_simplex_map
@pytest.mark.parametrize("length", [5, 20_000])
def test_nan_reaches_its_own_row_only(device, mirror_map, length):
    x = start((3, length), device, dim=1)
    grad = torch.randn_like(x)
    grad[1, 2] = math.nan
    result = step_once(mirror_map, x, grad, 1)
    assert result[1].isnan().all()
    assert result[::2].isfinite().all()


@every_simplex_map
def test_start_need_not_sum_to_one(device, mirror_map):
    x = descend(torch.ones(50_000), [0], device, mirror_map=mirror_map, simplex_dim=0)
    torch.testing.assert_close(x, torch.full_like(x, 1 / 50_000), rtol=1e-6, atol=0)


def test_floor_mixes_in_the_uniform_distribution(device):
    x = descend([0.25] * 4, [[-500, 0, 0, 0]], device, simplex_dim=0, floor=0.2)
    assert x.tolist() == pytest.approx([0.85, 0.05, 0.05, 0.05])


@every_simplex_map
def test_result_does_not_depend_on_the_thread_count(mirror_map):
    x, grad = start((3, 40_000), "cpu", dim=1), torch.randn(3, 40_000) / 100
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append([step_once(mirror_map, x, grad, dim) for dim in (0, 1)])
    assert_same(*results)
