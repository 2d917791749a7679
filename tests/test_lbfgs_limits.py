"""Bounds and the L1 penalty."""

import copy
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from harness import DTYPES, assert_same, closure_for, through_file
from hypothesis import given
from hypothesis import strategies as st
from lbfgs_harness import Fit, rosenbrock, valley
from sklearn.linear_model import LogisticRegression
from torch import nn

import torch_optim_cuda as toc
from benchmarks import bounded
from benchmarks.bounded_problems import bounded_problems, obstacle, standardised, table_of


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rosenbrock_below_a_half(device, dtype):
    fit = Fit(lambda x: rosenbrock(x.double()), [-1.2, 1], device, dtype, bounds=(None, 0.5))
    assert fit.solve().loss == pytest.approx(0.25)
    assert fit.x[0] == 0.5
    assert fit.x[1].item() == pytest.approx(0.25)


def test_reaches_scipys_minima_in_as_few_evaluations():
    ours = theirs = 0
    for problem in bounded_problems():
        result, peer = bounded.ours(problem), bounded.with_scipy(problem)
        assert result.converged, problem.name
        assert bounded.reaches(result.loss, peer.fun), problem.name
        ours, theirs = ours + result.evaluations, theirs + peer.nfev
    assert ours <= 1.2 * theirs


def test_membrane_on_an_obstacle(device):
    result = bounded.ours(obstacle(40, device))
    peer = bounded.with_scipy(obstacle(40), ftol=1e-15, gtol=0)
    np.testing.assert_allclose(result.x.flatten().cpu(), peer.x, atol=2e-5)


def test_non_negative_least_squares(device):
    features, target = table_of("diabetes")
    expected = scipy.optimize.nnls(features, target)[0]
    a, b = features.to(device), target.to(device)
    x = toc.minimize(lambda x: (a @ x - b).square().sum(), a.new_zeros(10), bounds=(0, None)).x
    np.testing.assert_allclose(x.cpu(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("strength", [0.1, 1])
def test_l1_logistic_regression_has_scikit_learns_zeros(device, dtype, strength):
    features, labels = table_of("breast_cancer")
    features = standardised(features)
    # A large scaling all but frees liblinear's intercept from the penalty.
    peer = LogisticRegression(
        C=strength,
        l1_ratio=1,
        solver="liblinear",
        tol=1e-9,
        intercept_scaling=1e4,
        max_iter=10**4,
        random_state=0,
    )
    peer.fit(features, labels)
    weights = torch.from_numpy(peer.coef_[0])
    logits = features @ weights + peer.intercept_[0]
    loss = nn.BCEWithLogitsLoss(reduction="sum")
    expected = loss(logits, labels) + weights.abs().sum() / strength

    model, x, y = (
        nn.Linear(30, 1).to(device, dtype),
        features.to(device, dtype),
        labels.to(device, dtype),
    )
    groups = [{"params": model.weight, "l1": 1 / strength}, {"params": model.bias}]
    optimizer = toc.LBFGS(groups, max_iter=1000)
    optimizer.step(closure_for(optimizer, lambda: loss(model(x)[:, 0], y)))
    assert optimizer.result.converged
    assert optimizer.result.loss == pytest.approx(expected.item(), rel=1e-6)
    assert torch.equal(model.weight[0].cpu() == 0, weights == 0)


SIDES = st.sampled_from([-math.inf, -1.0, -0.1, 0.0, 0.3, 2.0, math.inf])
BOXES = (
    st.tuples(SIDES, SIDES).map(sorted).filter(lambda box: box[0] < math.inf and box[1] > -math.inf)
)


@given(
    variables=st.lists(st.tuples(BOXES, st.sampled_from([0, 0.1, 3])), min_size=1, max_size=9),
    decades=st.integers(0, 5),
    seed=st.integers(0, 1000),
)
def test_result_meets_the_optimality_conditions(device, variables, decades, seed):
    torch.manual_seed(seed)
    lower, upper, l1 = torch.tensor(
        [[*box, l1] for box, l1 in variables], dtype=torch.float64
    ).T.to(device)
    size = len(lower)
    root = torch.linalg.qr(torch.randn(size, size)).Q * torch.logspace(0, decades / 2, size)
    root, centre = root.to(lower), torch.randn(size).to(lower)

    def function(x):
        assert ((lower <= x) & (x <= upper)).all()
        return ((x - centre) @ root).square().sum() / 2

    result = toc.minimize(function, 3 * torch.randn(size).to(lower), bounds=(lower, upper), l1=l1)
    x = result.x
    assert result.converged
    assert result.loss == pytest.approx((function(x) + l1 @ x.abs()).item())
    # The minimum is the fixed point of a proximal gradient step.
    moved = x - (x - centre) @ root @ root.T
    proximal = (moved.sign() * (moved.abs() - l1).clamp_min(0)).clamp(lower, upper)
    assert (proximal - x).abs().max() <= 1e-4 * (1 + result.loss)


def test_variable_a_hair_from_its_bound_does_not_jam_the_search(device):
    starts = 2 * torch.randn(2000, 2, dtype=torch.float64).to(device)
    result = toc.minimize(rosenbrock, starts, bounds=(None, 0.5), batched=True)
    assert result.converged.all()
    assert (result.loss - 0.25).abs().max() < 1e-10
    assert result.evaluations.max() < 50


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"line_search_fn": None, "lr": 0.7, "max_eval": 1}], ids=str
)
def test_never_evaluates_outside_bounds_that_the_dtype_cannot_hold(device, dtype, options):
    def function(x):
        assert 1e-9 <= x.min().item() <= x.max().item() <= 0.1
        return (x.double() - torch.tensor([-1, 1], device=device)).square()

    fit = Fit(function, [5, -5], device, dtype, bounds=(1e-9, 0.1), **options)
    fit.solve()
    assert fit.x.tolist() == pytest.approx([0, 0.1], rel=1e-2, abs=1e-7)


def test_equal_bounds_that_the_dtype_cannot_hold_give_the_nearest(device):
    fit = Fit(torch.square, [1, 2], device, torch.float32, bounds=(0.1, 0.1))
    assert fit.step().status == "small_gradient"
    assert (fit.x == 0.1).all()


def test_infinite_derivative_at_a_bound(device):
    fit = Fit(lambda x: x[0].sqrt() + (x[1] - 1) ** 2, [1, 3], device, bounds=(0, None))
    fit.solve()
    assert fit.x.tolist() == pytest.approx([0, 1], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_likelihoods_that_are_not_finite_on_their_bounds(device, dtype):
    counts = torch.poisson(torch.full((200, 5), 2.0)).clamp_max(4).to(device, dtype)
    start = torch.full_like(counts, 0.5)
    poisson = toc.minimize(
        lambda x: (x - counts.xlogy(x)).sum(1), start, bounds=(0, None), batched=True
    )
    binomial = toc.minimize(
        lambda p: -(counts.xlogy(p) + (4 - counts).xlogy(1 - p)).sum(1),
        start,
        bounds=([0] * 5, [1] * 5),
        batched=True,
    )
    torch.testing.assert_close((poisson.x, binomial.x), (counts, counts / 4), rtol=0, atol=1e-3)
    assert poisson.converged.all()
    assert binomial.converged.all()


def test_forgotten_zero_grad_that_pins_every_variable_to_a_bound(device):
    x = nn.Parameter(torch.zeros(1, device=device))
    optimizer = toc.LBFGS([x], bounds=(0, 1))

    def closure():
        loss = (x - 0.9).square().sum()
        loss.backward()
        return loss

    with pytest.raises(RuntimeError, match="must call zero_grad"):
        optimizer.step(closure)


@pytest.mark.kernels
def test_each_group_has_its_own_limits_in_any_layout(device):
    targets = [torch.randn(shape).to(device) for shape in [(2, 3, 4, 5), (7, 3), (5,), (4,)]]
    params = [nn.Parameter(torch.ones_like(target)) for target in targets]
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    params[1].data = params[1].data.double().T.contiguous().T
    frozen = params[3].requires_grad_(False)
    lower = torch.linspace(-1, 0, 5)
    groups = [
        {"params": params[0], "bounds": (lower, 0.5), "l1": 0.25},
        {"params": params[1], "bounds": None},
        {"params": params[2:], "l1": 0.5},
    ]
    optimizer = toc.LBFGS(groups, bounds=(None, 0), maximize=True)
    pairs = list(zip(params, targets, strict=True))
    optimizer.step(
        closure_for(optimizer, lambda: -sum((p - t).square().sum() for p, t in pairs) / 2)
    )
    shrink = nn.functional.softshrink
    expected = (
        shrink(targets[0], 0.25).clamp_max(0.5).maximum(lower.to(device)),
        targets[1].double(),
        shrink(targets[2], 0.5).clamp_max(0),
    )
    torch.testing.assert_close(params[:3], expected, rtol=0, atol=1e-5)
    assert (frozen == 1).all()


@pytest.mark.parametrize("graph", [False, pytest.param("reuse", marks=pytest.mark.cuda)])
def test_changed_limits_count_in_the_next_step(graph):
    upper = torch.tensor([0.5, 0.5])
    fit = valley("cuda" if graph else "cpu", bounds=(None, upper), max_iter=100, cuda_graph=graph)
    assert fit.solve().loss == pytest.approx(0.25)
    upper.numpy()[:] = 0.25
    assert fit.solve().loss == pytest.approx(0.5625)
    fit.optimizer.param_groups[0]["l1"] = 3
    assert fit.solve().loss == 1
    fit.optimizer.param_groups[0].update(bounds=None, l1=0)
    assert fit.solve().loss == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize("clone", [False, True])
def test_resume_is_bit_exact_with_scipys_bounds(device, clone):
    bounds = scipy.optimize.Bounds(np.full(10, -1), 0.7)
    first = valley(device, size=10, max_iter=6, bounds=bounds)
    first.optimizer.param_groups[0]["l1"] = np.float32(0.1)
    first.step()
    second = Fit(rosenbrock, first.x.detach(), device)
    second.optimizer.load_state_dict(through_file(first.optimizer.state_dict()))
    if clone:
        second.x, second.optimizer = copy.deepcopy((first.x, first.optimizer))
    assert second.step().loss == first.step().loss
    assert_same(second.x, first.x)


BAD_LIMITS = [
    ({"bounds": (1, 0)}, "lower bound 1.0 is above the upper bound 0.0"),
    ({"bounds": (torch.tensor([0, 2]), 1)}, r"above the upper bound 1.0 at index \[1\]"),
    ({"bounds": (math.nan, 1)}, "lower bound is NaN"),
    ({"bounds": (0, torch.tensor([1, math.nan]))}, r"upper bound is NaN at index \[1\]"),
    ({"bounds": (math.inf, None)}, "no finite"),
    ({"bounds": (None, -1e39)}, "no finite torch.float32"),
    ({"bounds": (torch.zeros(3), None)}, r"shape \[3\], which does not broadcast to \[2\]"),
    ({"bounds": [(0, 1), (2, 3)]}, "not a pair for each variable"),
    ({"bounds": list(np.array([[0, 1], [3, 4]]))}, "not a pair for each variable"),
    ({"bounds": scipy.optimize.Bounds([0, None], 1)}, "lower bound must be a number"),
    ({"bounds": np.eye(2)}, r"bounds must be a tuple \(lower, upper\)"),
    ({"bounds": (0, "1")}, "must be a number or a tensor"),
    ({"l1": -0.5}, "l1 must be finite and at least 0, got -0.5"),
    ({"l1": torch.tensor([0, math.inf])}, r"l1 must be finite.*index \[1\]"),
    ({"l1": math.nan}, "l1 is NaN"),
    ({"l1": 1e39}, "l1 is too large"),
    ({"l1": None}, "l1 must be a number"),
]


@pytest.mark.parametrize(("options", "message"), BAD_LIMITS)
def test_bad_limits_are_named_and_change_nothing(device, options, message):
    fit = valley(device, torch.float32)
    start, other = fit.x.detach().clone(), nn.Parameter(torch.ones(2, device=device))
    saved = fit.optimizer.state_dict()
    saved["param_groups"][0].update(options)
    for call in (
        lambda: toc.minimize(rosenbrock, start, **options),
        lambda: toc.LBFGS([other], **options),
        lambda: fit.optimizer.add_param_group({"params": other, **options}),
        lambda: fit.optimizer.load_state_dict(saved),
        lambda: (fit.optimizer.param_groups[0].update(options), fit.step()),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert torch.equal(fit.x, start)
    assert (len(fit.optimizer.param_groups), fit.calls) == (1, 0)


def test_complex_parameters_have_no_limits():
    with pytest.raises(TypeError, match="parameter 0 of group 0 is complex"):
        toc.LBFGS([nn.Parameter(torch.ones(2, dtype=torch.complex64))], l1=1)
