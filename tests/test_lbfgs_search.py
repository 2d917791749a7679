"""The line search and the stopping rules, on functions that break other implementations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lbfgs_harness import Fit, rosenbrock, valley

from benchmarks.problems import PROBLEMS, logistic_regression

F32, F64 = torch.float32, torch.float64


@pytest.mark.parametrize(
    ("function", "start", "dtype", "options", "expected"),
    [
        (lambda x: x.exp() - 2 * x, -6, F32, {}, math.log(2)),
        (lambda x: 5 * x - 10**0.5 * x.sqrt(), 0.5, F64, {"line_search_fn": None}, 0.1),
        (lambda x: x.exp() - 2 * x, -4, F32, {"line_search_fn": None}, math.log(2)),
        (lambda x: 10 * x - x.log(), 0.5, F64, {}, 0.1),
        (lambda x: 10 * x - x.log(), 0.5, F32, {}, 0.1),
        (lambda x: 1e20 * (x - 3) ** 2, 2.9, F32, {}, 3),
        (lambda x: 100 * (x - 0.1) ** 2, 0, F64, {"max_iter": 1}, 0.1),
        (lambda x: (x - 1e4) ** 2, 0, F64, {"max_eval": 3}, 1e4),
        (lambda x: 100 * (x - 0.001) ** 2, 0, F64, {"max_eval": 2}, 0.001),
        (lambda x: (x - 1e9) ** 2, 2e9, F32, {}, 1e9),
        (lambda x: (1e9 * x - 1) ** 4 + (1e9 * x - 1) ** 2, 3e-9, F64, {}, 1e-9),
        (lambda x: (x - 0.3).abs(), 2, F64, {}, 0.3),
        (lambda x: (x - 0.3).abs() + x / 2, 2, F32, {}, 0.3),
    ],
)
def test_one_variable(device, function, start, dtype, options, expected):
    fit = Fit(function, [start], device, dtype, **options)
    fit.solve()
    assert fit.x.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("scale", [1e-8, 1e-12, 1e15])
def test_scale_of_the_loss_does_not_matter(device, dtype, scale):
    plain, scaled = valley(device, dtype), valley(device, dtype)
    scaled.function = lambda x: scale * rosenbrock(x)
    plain.solve()
    scaled.solve()
    assert scaled.x.tolist() == pytest.approx([1, 1], abs=1e-5)
    assert scaled.calls <= plain.calls + 8 < 60


@pytest.mark.parametrize(("dtype", "offset"), [(F32, 1e6), (F32, -1e9), (F64, 1e15)])
def test_loss_that_rounding_has_flattened(device, dtype, offset):
    fit = Fit(lambda x: offset + rosenbrock(x), [-1.2, 1], device, dtype)
    fit.solve()
    assert fit.x.tolist() == pytest.approx([1, 1], abs=1e-4)


def test_noise_in_the_loss_is_learnt(device):
    fit = Fit(
        lambda x: 1 + rosenbrock(x) + 3e-4 * (1e7 * x.detach().sum()).sin(), [-1.2, 1], device, F32
    )
    fit.solve()
    assert fit.x.tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize(("dtype", "first", "last"), [(F32, 2000, 2020), (F64, 1.7e9, 1.717e9)])
def test_line_through_years_or_timestamps(device, dtype, first, last):
    t, y = (
        torch.linspace(*ends, 100, dtype=dtype, device=device) for ends in ((first, last), (3, 5))
    )
    fit = Fit(lambda w: (w[0] * t + w[1] - y).square().mean(), [0, 0], device, dtype)
    assert fit.solve().loss < 1e-6


def test_steps_of_one_iteration_converge_as_one_long_step_does(device):
    short, long = valley(device, max_iter=1), valley(device, max_iter=100)
    assert short.solve().loss == long.solve().loss


@pytest.mark.parametrize("history", [10, 100])
def test_unscaled_logistic_regression_in_float32(device, history):
    problem = logistic_regression()
    fit = Fit(problem.loss, problem.start, device, F32, history_size=history, max_iter=1000)
    fit.solve()
    assert problem.loss(fit.x.double()).item() == pytest.approx(0.0945424, abs=1e-6)


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
def test_standard_problems(device, problem):
    fit = Fit(problem.loss, problem.start, device, max_iter=1000)
    assert fit.step().converged
    assert problem.is_solved(fit.x)


@pytest.mark.parametrize("line_search_fn", ["strong_wolfe", None])
@pytest.mark.parametrize("max_eval", [1, 2, 3, 4, 7])
def test_max_eval_is_never_exceeded(device, line_search_fn, max_eval):
    fit = valley(device, max_eval=max_eval, line_search_fn=line_search_fn)
    for step in range(1, 9):
        assert fit.step().evaluations <= max_eval
        assert fit.calls <= step * max_eval


@given(seed=st.integers(0, 1000), max_eval=st.integers(2, 30))
def test_every_iterate_is_finite_and_lower(device, seed, max_eval):
    """On a wavy function with a forbidden region."""
    torch.manual_seed(seed)
    weights, losses = torch.randn(5, 3, dtype=F64).to(device), []

    def function(x):
        return (3 * weights @ x).sin().sum() + x.sum() - (4 - x.square().sum()).log() / 100

    def record(result):
        losses.append(result.loss)
        assert result.loss == function(fit.x).item()

    fit = Fit(function, torch.rand(3), device, max_eval=max_eval, callback=record)
    losses.append(function(fit.x).item())
    assert fit.step().loss == function(fit.x).item() == losses[-1]
    assert (torch.tensor(losses, dtype=F64).diff() < 1e-12).all()


def test_wrong_gradient_fails_and_keeps_the_start(device):
    fit = Fit(lambda x: 2 * x.detach().square() - x.square(), [1.0, 2.0], device)
    for _ in range(2):
        result = fit.step()
        assert (result.status, result.converged) == ("line_search_failed", False)
    assert fit.x.tolist() == pytest.approx([1, 2], rel=1e-6)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_loss_without_a_minimum_stays_finite(device, dtype):
    fit = Fit(lambda x: x, [0.0], device, dtype)
    assert not fit.step().converged
    assert -math.inf < fit.x.item() < -1e30


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"max_iter": 3}, "max_iter"),
        ({"max_eval": 5}, "max_eval"),
        ({"tolerance_grad": 1e-2}, "small_gradient"),
        ({"tolerance_change": 1e-4}, "small_change"),
        ({"lr": 0}, "max_iter"),
        ({}, "small_step"),
    ],
)
def test_result_says_why(device, options, status):
    fit = valley(device, **{"max_iter": 100} | options)
    first = fit.optimizer.step(fit.closure)
    result = fit.optimizer.result
    assert first.item() == pytest.approx(24.2)
    assert (result.status, result.converged) == (status, status.startswith("small"))
    assert result.evaluations == fit.calls == fit.optimizer.state[fit.x]["func_evals"]
    assert result.loss == fit.closure().item()
    assert result.grad_norm == fit.x.grad.abs().max().item()
