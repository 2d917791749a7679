"""L-BFGS as a torch optimizer."""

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
