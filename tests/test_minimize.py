"""`minimize`, on one problem and on batches."""

import math

import numpy as np
import pytest
import scipy.optimize
import torch
from harness import DTYPES, assert_same

import torch_optim_cuda as toc
from benchmarks.bounded_problems import rosenbrock

either_form = pytest.mark.parametrize("batched", [False, True], ids=["one", "batch"])


def starts(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype)


def total(batched):
    return rosenbrock if batched else lambda x: rosenbrock(x).sum()


def pulled_together(x):
    return ((x - torch.arange(len(x))[:, None]).square() + (x - x.mean(0)).square()).sum(1)


def test_defaults_converge_and_leave_everything_else_alone(device):
    weight = torch.ones((), device=device, requires_grad=True)
    x0 = torch.tensor([-1.2, 1] * 20, device=device, requires_grad=True)
    with torch.inference_mode():
        result = toc.minimize(lambda x: weight * rosenbrock(x), x0)
    torch.testing.assert_close(result.x, torch.ones_like(x0), atol=1e-4, rtol=0)
    assert result.converged
    assert (weight.grad, x0.grad, x0[1].item(), result.x.requires_grad) == (None, None, 1, False)
    assert repr(result).startswith(f"Result(converged=True, status='{result.status}', loss=")


@pytest.mark.parametrize("row", [0, 1, 2, 50, -1])
def test_losses_that_read_another_row_are_refused(device, row):
    for other in (lambda x: x[row], lambda x: x.roll(row + 2, 0)):
        with pytest.raises(ValueError, match="fn mixes the rows"):
            toc.minimize(
                lambda x, f=other: rosenbrock(x + f(x)), starts(device, 99, 2), batched=True
            )


def test_batch_takes_the_evaluations_of_its_slowest_problem(device):
    x0, calls = starts(device, 64, 2), []
    result = toc.minimize(lambda x: (calls.append(0), rosenbrock(x))[1], x0, batched=True)
    torch.testing.assert_close(result.x, torch.ones_like(x0), atol=1e-5, rtol=0)
    assert len(calls) - 3 == result.evaluations.max() < 55
    assert repr(result).startswith("Result(converged=64 of 64, status=(")


# Each way that a back end shares the work: teams of each size, and the stages for long rows.
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("count", "size", "history"),
    [
        (1, 3, 10),
        (37, 1, 3),
        (37, 7, 3),
        (9, 33, 7),
        (5, 130, 4),
        (3, 6, 200),
        (3, 2051, 7),
        (70, 600, 3),
        (1030, 301, 2),
        (2, 70_001, 3),
    ],
)
@pytest.mark.parametrize("limited", [False, True], ids=["free", "limited"])
def test_each_problem_follows_the_course_that_it_takes_alone(device, count, size, history, limited):
    x0, centres, weights = (starts(device, count, size) for _ in range(3))
    lower, l1 = (-weights.abs(), 0.1) if limited else (None, 0)

    def function(x, rows=slice(None)):
        return ((x - centres[rows]).cosh() * weights[rows].exp() + x * x.roll(1, -1) / 9).sum(-1)

    options = {"history_size": history, "max_iter": 12, "l1": l1}
    bounds = (lower, 1) if limited else None
    batch = toc.minimize(function, x0, bounds=bounds, batched=True, **options)
    for row in {0, count // 2, count - 1}:
        bounds = (lower[row], 1) if limited else None
        alone = toc.minimize(lambda x, row=row: function(x, row), x0[row], bounds=bounds, **options)
        torch.testing.assert_close(batch.x[row], alone.x, rtol=0, atol=1e-7)
        assert batch.loss[row].item() == pytest.approx(alone.loss, rel=1e-9)
        assert (batch.status[row], batch.evaluations[row]) == (alone.status, alone.evaluations)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(11,), (11, 2, 3), (3, 1100)], ids=str)
def test_batch_in_every_dtype_with_shared_limits(device, dtype, shape):
    centres, upper = (
        starts(device, *shape, dtype=dtype).double(),
        torch.rand(shape[1:]).to(device, dtype),
    )
    result = toc.minimize(
        lambda x: (x - centres).square().view(len(x), -1).sum(1) / 2,
        torch.ones(shape[::-1], dtype=dtype, device=device).permute(*range(len(shape))[::-1]),
        bounds=(None, upper),
        l1=0.25,
        batched=True,
    )
    expected = torch.nn.functional.softshrink(centres, 0.25).to(dtype).minimum(upper)
    torch.testing.assert_close(
        result.x, expected, rtol=0, atol=max(1e-5, 4 * torch.finfo(dtype).eps)
    )
    assert result.converged.all()


@either_form
def test_complex_variables(device, batched):
    centres = torch.randn(4, 3, dtype=torch.complex128).to(device)
    dims = 1 if batched else (0, 1)
    result = toc.minimize(
        lambda z: (z.conj() - centres).abs().square().sum(dims), centres.conj() * 3, batched=batched
    )
    torch.testing.assert_close(result.x, centres.conj())


@pytest.mark.kernels
@pytest.mark.parametrize("size", [2, 1200])
def test_problems_that_fail_spoil_no_other(device, size):
    x0 = starts(device, 5, size)
    sound = toc.minimize(rosenbrock, x0, batched=True, max_iter=30)
    x0[1, 0] = math.nan
    scale = torch.tensor([1, 1, math.inf, 1, 1], device=device)
    uphill = torch.tensor([0, 0, 0, 2, 0], device=device)

    def function(x):
        loss = rosenbrock(x)
        return scale * (loss - uphill * (loss - loss.detach()))

    result = toc.minimize(function, x0, batched=True, max_iter=30)
    assert result.status[1:4] == ["non_finite_start", "non_finite_start", "line_search_failed"]
    assert not result.converged[1:4].any()
    assert result.loss[1:3].isnan().all()
    torch.testing.assert_close(result.x[1:4], x0[1:4], equal_nan=True)
    assert_same(result.x[::4], sound.x[::4])
    assert result.status[result.status == "non_finite_start"] == ["non_finite_start"] * 2
    assert (result.status != "line_search_failed").tolist() == [True, True, True, False, True]
    assert "2 non_finite_start" in repr(result)


@pytest.mark.parametrize(
    ("dtype", "amplitude", "lifetime"),
    [(torch.float32, 1e4, 2e-3), (torch.float32, 1e6, 1e-3), (torch.float64, 1e4, 1e-9)],
)
def test_fit_in_units_that_rounding_would_defeat(device, dtype, amplitude, lifetime):
    units = torch.tensor([amplitude, lifetime], dtype=dtype, device=device)
    truth, times = (
        units * (1 + torch.rand(100, 2).to(units)),
        lifetime * torch.linspace(0, 5, 30).to(units),
    )

    def curves(x):
        return x[:, :1] * torch.exp(-times / x[:, 1:])

    start = (units * units.new_tensor([0.5, 2])).expand(100, 2)
    result = toc.minimize(
        lambda x: (curves(x) - curves(truth)).square().sum(1),
        start,
        bounds=(units / 100, units * 100),
        batched=True,
    )
    torch.testing.assert_close(result.x, truth, rtol=1e-3, atol=0)


def test_empty_batch(device):
    result = toc.minimize(rosenbrock, starts(device, 0, 2), batched=True)
    assert result.x[result.converged].shape == (0, 2)
    assert "0 of 0" in repr(result)


def test_problem_that_has_converged_stands_still(device):
    seen = []
    x0 = torch.tensor([[1.001, 1], [-1.2, 1]], dtype=torch.float64, device=device)
    result = toc.minimize(
        lambda x: (seen.append(x[0].tolist()), rosenbrock(x))[1], x0, batched=True
    )
    assert result.evaluations[0] < result.evaluations[1] - 10
    assert all(point == result.x[0].tolist() for point in seen[result.evaluations[0] + 1 :])


@either_form
@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_callback_sees_accepted_points_and_can_stop(batched, graph):
    x0, seen = starts("cuda" if graph else "cpu", 6, 4), []
    options = {"batched": batched, "bounds": (-2, 0.9), "cuda_graph": graph}
    result = toc.minimize(
        total(batched), x0, callback=lambda r: seen.append(r) or len(seen) == 9, **options
    )
    losses = torch.stack([total(batched)(each.x) for each in seen])
    torch.testing.assert_close(
        losses, torch.stack([torch.as_tensor(each.loss, dtype=x0.dtype).to(x0) for each in seen])
    )
    assert (losses.diff(dim=0) <= 0).all()
    assert_same(result.x, seen[-1].x)
    assert set(result.status if batched else [result.status]) == {"stopped_by_callback"}
    watched = toc.minimize(total(batched), x0, callback=lambda _: None, **options)
    assert_same(watched.x, toc.minimize(total(batched), x0, **options).x)


@pytest.mark.cuda
@either_form
@pytest.mark.parametrize(
    "options", [{}, {"bounds": (None, 0.8), "l1": 0.1}, {"max_iter": 5}, {"max_eval": 7}], ids=str
)
def test_graph_gives_the_eager_result(batched, options):
    for size in (3, 700):
        x0 = starts("cuda", 4, size, dtype=torch.float32)
        options = {"max_iter": 60, "batched": batched} | options
        eager, graphed = (
            toc.minimize(total(batched), x0, cuda_graph=graph, **options) for graph in (False, True)
        )
        assert_same((graphed.x, graphed.evaluations), (eager.x, eager.evaluations))


@pytest.mark.cuda
def test_repeated_graphs_take_no_more_memory_and_survive_an_error():
    x0, reserved = starts("cuda", 1000, 8), []
    for _ in range(6):
        toc.minimize(rosenbrock, x0, batched=True, max_iter=3, cuda_graph=True)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
    with pytest.raises(RuntimeError, match=r"minimize: .* cannot be captured"):
        toc.minimize(lambda x: rosenbrock(x) + 0 * x[0].item(), x0[0], cuda_graph=True)
    assert toc.minimize(rosenbrock, x0[0], cuda_graph=True).converged


@either_form
def test_scipys_flat_bounds_fit_any_shape(device, batched):
    lower = np.arange(6.0)
    x0 = starts(device, *[6] * batched, 2, 3)
    result = toc.minimize(
        lambda x: x.square().sum((-1, -2)), x0, bounds=scipy.optimize.Bounds(lower), batched=batched
    )
    assert (result.x.cpu() == torch.tensor(lower).view(2, 3)).all()


@either_form
def test_progress_bar(device, batched, capsys):
    result = toc.minimize(total(batched), starts(device, 7, 2), batched=batched, progress=True)
    assert ("7/7" if batched else f" {result.iterations}it") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (rosenbrock, {}, r"one loss, but its result has shape \[4\].*batched=True"),
        (torch.sum, {"batched": True}, r"one loss for each problem, in shape \[4\].*shape \[\]"),
        (torch.square, {"batched": True}, r"has shape \[4, 2\]"),
        (lambda x: 1.0, {}, "must return a real floating-point tensor, got float"),
        (lambda x: x.detach().sum(), {}, "no path from x to the loss"),
        (lambda x: x.sum() * math.nan, {}, "minimize: .* NaN or infinite at the starting point"),
        (lambda x: rosenbrock(x + x.mean(0)), {"batched": True}, "fn mixes the rows"),
        (lambda x: x[:2].square().sum(0).repeat(2), {"batched": True}, "fn mixes the rows"),
        (pulled_together, {"x0": torch.zeros(6, 1), "batched": True}, "fn mixes the rows"),
        (rosenbrock, {"batched": True, "callback": lambda r: r.loss < 1}, "must return one bool"),
        (None, {}, "fn must be callable"),
        (torch.sum, {"callback": 1}, "callback must be callable"),
        (torch.sum, {"history_size": 0}, "history_size must be"),
        (torch.sum, {"max_iter": -1}, "max_iter must be"),
        (torch.sum, {"cuda_graph": "reuse"}, "cuda_graph must be"),
        (torch.sum, {"x0": [1.0]}, "floating-point tensor, got a list"),
        (torch.sum, {"x0": torch.tensor([1])}, "got a torch.LongTensor"),
        (torch.sum, {"x0": torch.ones(0, 2)}, "a problem needs a variable"),
        (torch.sum, {"x0": torch.ones(()), "batched": True}, "a row for each problem"),
        (torch.sum, {"x0": torch.ones(2), "cuda_graph": True}, "needs x0 on a GPU"),
    ],
)
def test_bad_call_names_its_cause(device, function, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        toc.minimize(function, **{"x0": starts(device, 4, 2)} | options)
