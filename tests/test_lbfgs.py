"""L-BFGS as a torch optimizer."""

import copy
import itertools
import math

import pytest
import torch
from harness import assert_same, closure_for, regression
from lbfgs_harness import TORCH_DEFAULTS, Fit, rosenbrock, valley
from torch import nn
from torch.nn.functional import mse_loss

import torch_optim_cuda as toc
from torch_optim_cuda.lbfgs.graph import renew_accumulators


@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 8},
        {"lr": 0.3, "history_size": 3},
        {"max_iter": 1, "lr": torch.tensor(0.5)},
        {"max_iter": 3},
        {"max_eval": 1, "max_iter": 1},
        {"max_eval": 5},
        {"tolerance_grad": 0.05},
        {"tolerance_change": 1e-3},
    ],
    ids=str,
)
@pytest.mark.parametrize("new_batches", [False, True])
def test_fixed_steps_follow_torch(device, options, new_batches):
    data = torch.randn(4, 60, 12, dtype=torch.float64).to(device) * torch.arange(1, 13).to(device)
    kinds = torch.optim.LBFGS, toc.LBFGS
    fits = [Fit(None, [0.1] * 12, device, kind=kind, **TORCH_DEFAULTS | options) for kind in kinds]
    for step in range(4):
        batch = data[0] + new_batches * data[step] / 10
        for fit in fits:
            fit.function = lambda x, batch=batch: ((batch @ x - 1) ** 2 + 1).sqrt().mean() + x @ x
            fit.step()
        torch.testing.assert_close(fits[1].x, fits[0].x, rtol=1e-7, atol=1e-9)
        assert len({fit.optimizer.state[fit.x]["n_iter"] for fit in fits}) == 1


def pull_to(targets, params):
    return sum(
        ((1 + index) * (param - target).abs() ** 2 + (param - target).abs() ** 4).sum()
        for index, (param, target) in enumerate(zip(params, targets, strict=True))
    )


@pytest.mark.kernels
@pytest.mark.parametrize("extra", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_groups_layouts_and_dtypes_are_solved_jointly(device, extra):
    values = [
        torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last),
        torch.randn(5, 8, device=device)[1:, ::2].t(),
        torch.randn(3, dtype=extra, device=device),
        torch.randn(0, device=device),
        *torch.randn(700, device=device).clone().unbind(),
    ]
    params = [nn.Parameter(value) for value in values]
    targets = [torch.randn_like(param) for param in params[:3]]
    optimizer = toc.LBFGS([{"params": params[:1]}, {"params": params[1:]}], max_iter=100)
    optimizer.step(
        closure_for(
            optimizer,
            lambda: (
                pull_to(targets, params[:3])
                + (torch.stack(params[4:]) - params[0][0, 0, 0, 0]).square().mean()
            ),
        )
    )
    torch.testing.assert_close(params[:3], targets, rtol=0, atol=1e-3)
    assert (torch.stack(params[4:]) - targets[0][0, 0, 0, 0]).abs().max() < 1e-3


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_parameters(device, dtype):
    target = torch.linspace(1, 2, 50, device=device)
    fit = Fit(
        lambda x: torch.arange(1, 51, device=device) * (x - target) ** 2, [0] * 50, device, dtype
    )
    for _ in range(5):
        fit.step()
    assert fit.function(fit.x).sum() < 3 * fit.function(target.to(dtype)).sum()


def test_steps_below_the_spacing_add_up(device):
    fit = Fit(
        lambda x: x.float(), [4], device, torch.bfloat16, lr=1e-3, max_iter=10, line_search_fn=None
    )
    for _ in range(25):
        fit.step()
    assert fit.x.item() == 3.75


@pytest.mark.parametrize("history_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrow_history(device, history_dtype):
    fit = Fit(lambda x: 1e12 * rosenbrock(x), [0] * 10, device, history_dtype=history_dtype)
    fit.solve()
    assert fit.x.tolist() == pytest.approx([1] * 10, abs=1e-5)
    assert {part.dtype for part in fit.optimizer.state[fit.x]["history"]} == {history_dtype}


def test_maximize(device):
    plain, flipped = valley(device), Fit(lambda x: -rosenbrock(x), [-1.2, 1], device, maximize=True)
    assert flipped.step().loss == -plain.step().loss
    assert_same(flipped.x, plain.x)


def test_sparse_missing_and_frozen_gradients(device):
    table = nn.Embedding(5, 2, sparse=True, device=device)
    unused, frozen = (
        nn.Parameter(torch.ones(2, device=device)),
        nn.Parameter(torch.ones(2, device=device)),
    )
    optimizer = toc.LBFGS([table.weight, unused, frozen], max_iter=2)
    rows, before = torch.tensor([1, 3, 1], device=device), table.weight.detach().clone()
    closure = closure_for(
        optimizer, lambda: (table(rows) - frozen).square().sum() + frozen.cos().sum()
    )
    optimizer.step(closure)
    kept = frozen.requires_grad_(False).clone()
    for _ in range(9):
        optimizer.step(closure)
    torch.testing.assert_close(table(rows), kept.expand(3, 2))
    assert_same([table.weight[::2], unused, frozen], [before[::2], torch.ones_like(unused), kept])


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


def test_parameters_written_between_steps_are_honoured(device):
    fit = valley(device)
    fit.step()
    fit.x.data = torch.ones_like(fit.x)
    assert fit.step().status == "small_gradient"
    assert fit.x.tolist() == [1, 1]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("how", ["dropout", "batches", "autocast", "outer autocast", "compiled"])
def test_trains_a_network(device, how):
    model, x, _ = regression(device, torch.float32, rows=512)
    y = x[:, :2].sin()
    run = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    optimizer = toc.LBFGS(model.parameters(), max_iter=10)

    def loss():
        with torch.autocast(device, torch.bfloat16, enabled="autocast" in how):
            inputs = nn.functional.dropout(x[rows], 0.01, training=how == "dropout")
            return mse_loss(run(inputs).float(), y[rows])

    for _ in range(10):
        rows = torch.randint(512, (256,)) if how == "batches" else slice(None)
        with torch.autocast(device, torch.bfloat16, enabled=how == "outer autocast"):
            optimizer.step(closure_for(optimizer, loss))
    assert mse_loss(model(x), y) < 0.01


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


def test_memory_running_out_for_the_history_loses_nothing(device, monkeypatch):
    fit, plain = valley(device, size=8), valley(device, size=8)
    fit.step()
    with monkeypatch.context() as patch:
        patch.setattr(
            nn.functional, "pad", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError)
        )
        with pytest.raises(torch.OutOfMemoryError):
            fit.step()
    fit.step()
    plain.step()
    plain.step()
    assert_same(fit.x, plain.x)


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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", float("nan")),
        ("max_iter", -1),
        ("max_eval", 0),
        ("tolerance_grad", "small"),
        ("tolerance_change", float("nan")),
        ("history_size", 0),
        ("line_search_fn", "armijo"),
        ("history_dtype", torch.int8),
        ("cuda_graph", "yes"),
    ],
)
def test_bad_option(name, value):
    with pytest.raises(ValueError, match=f"LBFGS: {name} must be"):
        valley("cpu", **{name: value})


def test_accumulators_are_renewed_for_a_capture(device):
    x = nn.Parameter(torch.ones(2, device=device))
    loss, address = (x * x).sum(), x.data_ptr()
    old = torch.autograd.graph.get_gradient_edge(x).node
    renew_accumulators(loss)
    renew_accumulators(1.0)
    assert torch.autograd.graph.get_gradient_edge(x).node is not old
    assert (x.data_ptr(), x.dtype) == (address, torch.float32)


def test_loose_numbers_that_torch_takes():
    fit = valley(
        "cpu", max_iter=float("inf"), max_eval=1.25 * 50, tolerance_grad=-1, tolerance_change=-1
    )
    assert fit.step().evaluations <= 62
    assert fit.x.tolist() == pytest.approx([1, 1])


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


def test_stalled_run_goes_on_when_the_problem_changes(device):
    fit = Fit(None, [0.0], device)
    for bound, expected in ((1, 1), (1, 1), (5, 3)):
        fit.function = lambda x, bound=bound: (x.data.clamp_(0, bound), (x - 3) ** 2)[1]
        fit.step()
        assert fit.x.item() == pytest.approx(expected)


def test_unevaluated_fixed_step_is_taken_back_if_the_closure_raises_there(device):
    fit = Fit(lambda x: 10 * x - math.log(x.item()), [0.5], device, max_eval=1, line_search_fn=None)
    fit.step()
    with pytest.raises(ValueError, match=r"math domain error|positive input"):
        fit.step()
    assert fit.x.item() == 0.5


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


def test_settings_that_cannot_work():
    with pytest.raises(ValueError, match="cuda_graph needs CUDA parameters"):
        valley("cpu", cuda_graph=True).step()
    with pytest.raises(ValueError, match="wider than the parameters"):
        valley("cpu", torch.float32, history_dtype=torch.float64).step()
    with pytest.raises(ValueError, match="lr must be the same in every group"):
        valley("cpu").optimizer.add_param_group({"params": [torch.ones(1)], "lr": 0.5})


def test_history_is_reserved_as_it_can_be_filled(device):
    def reserved():
        return sum(len(part) for part in fit.optimizer.state[fit.x]["history"])

    fit, whole = valley(device, size=60, max_iter=20), valley(device, size=60, max_iter=140)
    counts = [(fit.step(), reserved())[1] for _ in range(7)]
    assert counts == [20, 40, 60, 90, 100, 100, 100]
    whole.step()
    torch.testing.assert_close(fit.x, whole.x, rtol=0, atol=1e-6)
    fit.optimizer.reset()
    fit.step()
    assert reserved() == 20


@pytest.mark.parametrize(
    "change", [{"history_size": 3}, {"history_size": 9}, {"history_dtype": torch.float32}], ids=str
)
def test_history_follows_changed_options(device, change):
    fit = valley(device, size=20, history_size=6)
    fit.step()
    fit.optimizer.param_groups[0].update(change)
    fit.step()
    parts = fit.optimizer.state[fit.x]["history"]
    assert sum(map(len, parts)) == change.get("history_size", 6)
    assert parts[0].dtype == change.get("history_dtype", torch.float64)
    assert fit.solve().loss < 4


@pytest.mark.cuda
def test_memory_is_the_history_and_five_vectors():
    curvatures = torch.logspace(0, 4, 2**22, device="cuda")
    x = torch.ones_like(curvatures, requires_grad=True)
    x.grad = torch.empty_like(x)
    optimizer = toc.LBFGS([x], history_size=10, max_iter=4)
    resident = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(5):
        optimizer.step(lambda: torch.dot(torch.mul(curvatures, x.data, out=x.grad), x.data) / 2)
    assert torch.cuda.max_memory_allocated() - resident <= 25.1 * x.nbytes


def test_result_does_not_depend_on_the_thread_count():
    curvatures, results = torch.logspace(0, 3, 100_003), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        fit = Fit(
            lambda x: curvatures * x**2, torch.ones(100_003), "cpu", torch.float32, **TORCH_DEFAULTS
        )
        fit.step()
        results.append(fit.x)
    assert_same(*results)


def test_deepcopy_continues_bit_for_bit(device):
    fit = valley(device, size=6)
    fit.step()
    twin = copy.deepcopy(fit)
    assert fit.step().loss == twin.step().loss
    assert_same(twin.x, fit.x)
