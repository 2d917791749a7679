"""Each elementwise mirror map: its formula, its extremes, and what it remembers."""

import math

import pytest
import torch
from harness import DTYPES, assert_same, give_gradients, make_params
from hypothesis import given
from hypothesis import strategies as st
from mirror_harness import OWN_OPTIONS, POSITIVE_MAPS, descend, every_map, start, twins_for
from mirror_references import REMAINDERS, elementwise
from torch import nn

import torch_optim_cuda as toc


@pytest.mark.parametrize(
    ("mirror_map", "expected"),
    [
        ("euclidean", lambda i: 1 - 0.25 * i),
        ("negative_entropy", lambda i: (-0.25 * i).exp()),
        ("log_barrier", lambda i: 1 / (1 + 0.25 * i)),
        ("reverse_kl", lambda i: 1 / (1 + 0.25 * i)),
    ],
)
def test_worked_values(device, mirror_map, expected):
    i = torch.arange(300, dtype=torch.float64)
    x = descend(torch.ones(300), [0.5 * i], device, lr=0.5, mirror_map=mirror_map)
    torch.testing.assert_close(x, expected(i), rtol=2e-7, atol=0)


@pytest.mark.parametrize(("mirror_map", "expected"), [("log_barrier", 2 / 3), ("reverse_kl", 1)])
def test_the_barriers_differ_away_from_one(device, mirror_map, expected):
    assert descend([2], [1], device, mirror_map=mirror_map).item() == pytest.approx(expected)


@pytest.mark.parametrize("mirror_map", ["log_barrier", "reverse_kl"])
@pytest.mark.parametrize("grad", [-10, -1])
def test_barrier_step_that_would_reach_the_pole_is_shortened(device, mirror_map, grad):
    assert descend([1], [grad], device, mirror_map=mirror_map).item() == 2


@pytest.mark.kernels
@every_map
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.7, "weight_decay": 0.1, "maximize": True}], ids=["plain", "all"]
)
def test_matches_reference(device, mirror_map, dtype, options):
    params = [start(shape, device, dtype, mirror_map=mirror_map) for shape in [(1030,), (), (9, 5)]]
    params[2] = nn.Parameter(params[2].t()[1:])
    twins = twins_for(params, mirror_map, lr=0.02 if "_kl" in mirror_map else 0.03, **options)
    for _ in range(5):
        twins.step()
    twins.check()


def test_euclidean_is_sgd_and_takes_its_checkpoints(device):
    params = make_params(device)
    copies = [nn.Parameter(param.clone()) for param in params]
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    ours = toc.MirrorDescent(params, mirror_map="euclidean", **options)
    theirs = torch.optim.SGD(copies, **options)
    for _ in range(4):
        give_gradients(params)
        for param, twin in zip(params, copies, strict=True):
            twin.grad = param.grad
        ours.step()
        theirs.step()
        ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(params, copies)


def finite_values(dtype, *, positive=False):
    info = torch.finfo(dtype)
    sizes = st.one_of(
        st.floats(0.01, 4),
        st.floats(math.log2(info.tiny), math.log2(info.max) - 0.01).map(lambda e: 2.0**e),
        st.sampled_from([info.tiny, info.max, 1.0]),
    )
    return sizes if positive else st.one_of(sizes, sizes.map(lambda size: -size), st.just(0.0))


@every_map
@given(data=st.data())
def test_any_finite_gradient_leaves_a_point_of_the_domain(device, mirror_map, data):
    dtype = data.draw(st.sampled_from(DTYPES))
    weights = finite_values(dtype, positive=mirror_map in POSITIVE_MAPS)
    x = torch.tensor([1.0, *data.draw(st.tuples(weights, weights))], dtype=dtype)
    grads = data.draw(st.lists(st.tuples(*[finite_values(dtype)] * 3), min_size=1, max_size=3))
    options = OWN_OPTIONS.get(mirror_map, {}) | {
        "lr": data.draw(st.sampled_from([0, 1e-3, 1, 1e30, 1e300])),
        "momentum": data.draw(st.sampled_from([0, 1])),
        "weight_decay": data.draw(st.sampled_from([0, 1e30])),
    }
    result = descend(x, grads, device, dtype, mirror_map=mirror_map, **options)
    assert result.to(dtype).isfinite().all()
    if "entropy" in mirror_map:
        assert_same(result.sign(), x.double().sign())
    elif mirror_map in POSITIVE_MAPS:
        assert (result.to(dtype) > 0).all()


@every_map
@pytest.mark.parametrize("p", [1.1, 1.5, 3, 7])
def test_step_is_the_minimiser_at_every_scale(device, mirror_map, p):
    """Each reference formula is the condition for a minimum, and float64 does not overflow."""
    x, grad = 10 ** torch.empty(2, 20_000).uniform_(-37, 37) * torch.randn(2, 20_000).sign()
    x[::2], grad[::3] = torch.randn(10_000), 30 * torch.randn(6667)
    x = x.abs() if mirror_map in POSITIVE_MAPS else x
    options = {"p_norm": {"p": p}, "elastic_net": {"l1": p}}.get(mirror_map, {})
    group = {"mirror_map": mirror_map, "p": 2, "l1": 0} | options
    # Near a cancellation, the answer moves far with the last digits of the input.
    ends = torch.stack(
        [
            elementwise(group, x.double(), grad.double() * factor, torch.zeros(20_000).double())
            for factor in (1 - 1e-4, 1, 1 + 1e-4)
        ]
    ).clamp(-torch.finfo().max, torch.finfo().max)
    result = descend(x, [grad], device, mirror_map=mirror_map, **options)
    slack = ends.abs().amax(0) * (1e-4 if mirror_map == "p_norm" else 2e-5) + torch.finfo().tiny
    slack += 1e-15 * group["l1"]  # The reference's own rounding.
    assert (result >= ends.amin(0) - slack).all()
    assert (result <= ends.amax(0) + slack).all()


@every_map
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_zero_gradient_changes_nothing(device, mirror_map, dtype):
    x = (10 ** torch.linspace(-30, 30, 1000)).to(dtype)
    options = {"p_norm": {"p": 10}, "elastic_net": {"l1": 1}}.get(mirror_map, {})
    assert_same(descend(x, [0], device, dtype, mirror_map=mirror_map, **options), x.double())


@pytest.mark.kernels
@pytest.mark.parametrize("mirror_map", ["negative_entropy", "signed_entropy"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("push", [1024, -1024])
def test_weight_comes_back_from_underflow_and_overflow(device, mirror_map, dtype, push):
    x = start((1100,), "cpu", dtype, mirror_map=mirror_map).detach()
    grad = torch.zeros(1100).index_fill(0, torch.tensor([0, 5, 6, 1099]), push)
    result = descend(x, [grad, grad, -grad, -grad], device, dtype, mirror_map=mirror_map)
    rtol = 1e-12 if dtype == torch.float64 else 3e-4
    torch.testing.assert_close(result, x.double(), rtol=rtol, atol=0)


def test_p_norm_adds_up_steps_that_underflow(device):
    x = descend([0.0], [-1e-5] * 100, device, mirror_map="p_norm", p=1.1)
    assert x.item() == pytest.approx(1e-30, rel=1e-3, abs=0)


def test_elastic_net_gives_exact_zeros_and_leaves_them_later(device):
    trail = [
        descend([0.25], [0.25] * steps, device, mirror_map="elastic_net", l1=0.5).item()
        for steps in range(1, 8)
    ]
    assert trail == [0, 0, 0, 0, 0, -0.25, -0.5]


@pytest.mark.parametrize("mirror_map", REMAINDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_write_to_a_clipped_weight_is_honoured(device, mirror_map, dtype):
    options = {"p_norm": {"p": 1.01}, "elastic_net": {"l1": 1}}.get(mirror_map, {})
    entropy = "entropy" in mirror_map
    param = nn.Parameter(torch.full((2,), 1.0 if entropy else 0.0, dtype=dtype, device=device))
    optimizer = toc.MirrorDescent([param], 1, mirror_map, **options)
    param.grad = torch.full_like(param, 500 if entropy else 0.125)
    optimizer.step()
    assert next(iter(optimizer.state[param].values())).all()
    param.data[0] = 0.5
    param.grad.zero_()
    optimizer.step()
    assert param.tolist() == pytest.approx([0.5, 0], abs=1e-37)


@pytest.mark.parametrize("simplex_dim", [None, 0])
def test_zero_that_the_user_writes_stays_zero(device, simplex_dim):
    param = nn.Parameter(torch.full((3,), 1 / 3, device=device))
    optimizer = toc.MirrorDescent([param], 1, simplex_dim=simplex_dim)
    param.grad = torch.tensor([200.0, 0, 0], device=device)
    optimizer.step()
    param.data[:2] = 0
    for grad in ([-900, -900, 0], [-math.inf, math.nan, 0]):
        param.grad = torch.tensor(grad, device=device).float()
        optimizer.step()
        assert param.tolist() == pytest.approx(
            [0, 0, 1 / 3 if simplex_dim is None else 1], abs=0, rel=1e-6
        )


@pytest.mark.parametrize("mirror_map", sorted(POSITIVE_MAPS))
def test_negative_weight_written_later_becomes_nan(device, mirror_map):
    param = start((3,), device)
    optimizer = toc.MirrorDescent([param], 0.1, mirror_map)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.data[1] = -1
    optimizer.step()
    assert param.isnan().tolist() == [False, True, False]


@every_map
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_gradient_that_is_not_finite_shows(device, mirror_map, bad):
    x = descend([1, 1], [[bad, 0]], device, mirror_map=mirror_map)
    assert x.isnan().tolist() == [True, False]


@every_map
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_steps_add_up_in_16_bits(device, mirror_map, dtype):
    options = OWN_OPTIONS.get(mirror_map, {}) | {"mirror_map": mirror_map, "lr": 1e-4}
    narrow, wide = (descend([1], [1] * 200, device, d, **options) for d in (dtype, torch.float64))
    assert wide < 0.99
    assert narrow.item() == pytest.approx(wide.item(), rel=2e-5)
