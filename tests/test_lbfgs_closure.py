"""What L-BFGS lets a closure and a callback do, and what is left when they fail."""

import itertools
import math

import pytest
import torch
from lbfgs_harness import Fit, rosenbrock, valley


def test_closure_may_return_a_float(device):
    fit = valley(device, max_iter=100)
    assert fit.optimizer.step(lambda: fit.closure().item()) == pytest.approx(24.2)
    assert fit.x.tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("line_search_fn", ["strong_wolfe", None])
def test_closure_may_clamp_the_parameters(device, line_search_fn):
    target = torch.linspace(-1, 2, 30, dtype=torch.float64, device=device)

    def function(x):
        x.data.clamp_(0, 1)
        return (x - target).square()

    fit = Fit(function, [0.5] * 30, device, line_search_fn=line_search_fn)
    for _ in range(5):
        fit.step()
    torch.testing.assert_close(fit.x, target.clamp(0, 1), rtol=0, atol=1e-4)


def test_stalled_run_goes_on_when_the_problem_changes(device):
    fit = Fit(None, [0.0], device)
    for bound, expected in ((1, 1), (1, 1), (5, 3)):
        fit.function = lambda x, bound=bound: (x.data.clamp_(0, bound), (x - 3) ** 2)[1]
        fit.step()
        assert fit.x.item() == pytest.approx(expected)


def test_one_step_sees_one_random_draw(device):
    draws = []
    fit = Fit(
        lambda x: (draws.append(torch.rand(1, device=device).item()), rosenbrock(x))[1],
        [-1.2, 1],
        device,
        max_iter=3,
    )
    for step in (1, 2):
        fit.step()
        assert len(set(draws)) == step


def test_callback_sees_each_iterate_and_can_stop(device):
    seen = []

    def callback(result):
        seen.append((result.iterations, fit.x.tolist()))
        return result.iterations == 4

    fit, plain = valley(device, callback=callback), valley(device, max_iter=4)
    result = fit.step()
    plain.step()
    assert (result.status, result.iterations) == ("stopped_by_callback", 4)
    assert [count for count, _ in seen] == [1, 2, 3, 4]
    assert seen[-1][1] == fit.x.tolist() == plain.x.tolist()


@pytest.mark.parametrize("line_search_fn", ["strong_wolfe", None])
@pytest.mark.parametrize("max_iter", [3, 20])
@pytest.mark.parametrize("unseen", [False, True])
def test_callback_that_ends_the_step_may_leave_other_weights(
    device, line_search_fn, max_iter, unseen
):
    def restore_best(result):
        if result.iterations == 3:
            (fit.x.data if unseen else fit.x.detach()).fill_(0.5)
        return result.iterations == 3

    options = {"line_search_fn": line_search_fn, "max_iter": max_iter, "max_eval": 50}
    fit = valley(device, callback=restore_best, **options)
    fit.step()
    assert fit.x.tolist() == [0.5, 0.5]
    fit.optimizer.callback = None
    fit.optimizer.param_groups[0]["line_search_fn"] = "strong_wolfe"
    fit.solve()
    assert fit.x.tolist() == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize("line_search_fn", ["strong_wolfe", None])
def test_callback_may_borrow_the_parameters(device, line_search_fn):
    options = {"max_iter": 6, "line_search_fn": line_search_fn}
    fit, plain = valley(device, **options), valley(device, **options)
    fit.optimizer.callback = lambda _: fit.x.detach().neg_().neg_() is None
    fit.step()
    plain.step()
    assert fit.x.tolist() == plain.x.tolist()


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda fit: fit.x.detach().zero_() is None, "callback has changed the parameters"),
        (lambda fit: fit.optimizer.reset(), r"reset\(\) cannot be called during a step"),
    ],
)
def test_callback_cannot_meddle_with_a_step_that_goes_on(device, meddle, message):
    fit, plain = valley(device, callback=lambda _: meddle(fit)), valley(device, max_iter=1)
    with pytest.raises(RuntimeError, match=message):
        fit.step()
    plain.step()
    assert fit.x.tolist() == plain.x.tolist()
    fit.optimizer.reset()


def test_callback_draws_fresh_random_numbers(device):
    draws = []

    def draw(_=None):
        draws.append(torch.rand(1, device=device).item())

    fit = Fit(
        lambda x: rosenbrock(x) + torch.rand(1, device=device),
        [-1.2, 1],
        device,
        max_iter=5,
        callback=draw,
    )
    fit.step()
    draw()
    assert len(set(draws)) == 6


@pytest.mark.parametrize("line_search_fn", ["strong_wolfe", None])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 2, 6])
def test_exception_leaves_the_last_accepted_point(device, line_search_fn, error, failing_call):
    accepted = [[-1.2, 1]]
    fit = valley(
        device, line_search_fn=line_search_fn, callback=lambda _: accepted.append(fit.x.tolist())
    )
    calls = itertools.count(1)

    def closure():
        if next(calls) == failing_call:
            raise error
        return fit.closure()

    with pytest.raises(error):
        fit.optimizer.step(closure)
    assert fit.x.tolist() == accepted[-1]
    fit.solve()
    assert fit.x.tolist() == pytest.approx([1, 1], abs=1e-5)


def test_unevaluated_fixed_step_is_taken_back_if_the_closure_raises_there(device):
    fit = Fit(lambda x: 10 * x - math.log(x.item()), [0.5], device, max_eval=1, line_search_fn=None)
    fit.step()
    with pytest.raises(ValueError, match=r"math domain error|positive input"):
        fit.step()
    assert fit.x.item() == 0.5


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize(
    ("closure", "error", "message"),
    [
        (lambda fit: fit.closure() * float("nan"), RuntimeError, "NaN or infinite at the start"),
        (lambda fit: (fit.closure(), fit.x.grad.div_(0))[0], RuntimeError, "NaN or infinite"),
        (lambda fit: (fit.closure(), None)[1], TypeError, "one real number, got None"),
        (lambda fit: fit.closure().expand(2), TypeError, r"shape \[2\]"),
        (lambda fit: (fit.optimizer.zero_grad(), fit.x.sum())[1], RuntimeError, "call backward"),
        (
            lambda fit: (fit.optimizer.zero_grad(False), fit.x.sum())[1],
            RuntimeError,
            "call backward",
        ),
    ],
)
def test_bad_closure_is_named(device, earlier_steps, closure, error, message):
    fit = valley(device)
    for _ in range(earlier_steps):
        fit.step()
    fit.x.data += 0.1
    before = fit.x.tolist()
    with pytest.raises(error, match=message):
        fit.optimizer.step(lambda: closure(fit))
    assert fit.x.tolist() == before
    assert fit.solve().loss < 1e-10


def test_closure_that_does_not_refresh_the_gradients_is_named(device):
    fit = valley(device, max_iter=200)

    def never_zeroes():
        loss = rosenbrock(fit.x)
        loss.backward()
        return loss

    with pytest.raises(RuntimeError, match="must call zero_grad"):
        fit.optimizer.step(never_zeroes)
    fit.closure()
    with pytest.raises(RuntimeError, match="must call backward"):
        fit.optimizer.step(lambda: rosenbrock(fit.x).item())
