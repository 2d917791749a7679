"""The duties of the finite-difference helper."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from harness import DTYPES, assert_same, closure_for, regression, snapshot
from references import hutchinson, probe
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import dropout, linear, mse_loss

import torch_optim_cuda as toc


def quadratic(param, curvature=3.0):
    def closure():
        param.grad = None
        loss = (curvature * param**2).sum() / 2
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("n_samples", [1, 4])
def test_estimate_is_the_signed_hutchinson_mean(device, n_samples):
    model, x, y = regression(device)
    params = list(model.parameters())
    closure = closure_for(model, lambda: mse_loss(model(x), y))
    found = toc.hessian_diagonal(closure, params, n_samples=n_samples, delta=1e-7, seed=2**64 - 3)
    expected = hutchinson(mse_loss(model(x), y), params, n_samples=n_samples, seed=2**64 - 3)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_many_samples_approach_the_diagonal(device):
    matrix = torch.tensor([[4.0, 1, 0], [1, -2, 1], [0, 1, 1]], device=device)
    param = nn.Parameter(torch.ones(3, device=device))
    closure = closure_for(nn.ParameterList([param]), lambda: param @ matrix @ param / 2)
    (found,) = toc.hessian_diagonal(closure, [param], n_samples=400, seed=0)
    assert found.tolist() == pytest.approx([4, -2, 1], abs=0.25)


def test_tied_unused_and_frozen_parameters(device):
    used, unused, frozen = (nn.Parameter(torch.ones(1, device=device)) for _ in range(3))
    found = toc.hessian_diagonal(
        quadratic(used), [used, unused, frozen.requires_grad_(False), used]
    )
    assert torch.cat(found).tolist() == pytest.approx([3, 0, 0, 3], rel=1e-3)


def test_named_parameters_are_refused():
    with pytest.raises(TypeError, match="parameter 0 is a tuple, not a tensor"):
        toc.hessian_diagonal(lambda: None, nn.Linear(1, 1).named_parameters())


def test_unseeded_calls_differ_and_leave_the_random_stream(device):
    model, x, y = regression(device)
    closure = closure_for(model, lambda: mse_loss(model(x), y))
    state = torch.get_rng_state()
    first, second = (toc.hessian_diagonal(closure, model.parameters())[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert_same(torch.get_rng_state(), state)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("failing_call", [None, 0, 1, 2])
def test_parameters_come_back_bit_for_bit(device, dtype, failing_call):
    special = torch.tensor([-0.0, 1e-40, 6e4, float("inf"), float("nan")])
    param = nn.Parameter(torch.cat([torch.randn(99), special]).to(device, dtype))
    before = param.detach().clone()
    calls = itertools.count()

    def closure():
        if next(calls) == failing_call:
            raise KeyboardInterrupt
        param[:99].square().sum().backward()

    if failing_call is None:
        toc.hessian_diagonal(closure, [param], n_samples=2)
        assert_same(param.grad[:99], 2 * before[:99])
    else:
        with pytest.raises(KeyboardInterrupt):
            toc.hessian_diagonal(closure, [param], n_samples=2)
    assert_same(param.detach().view(torch.uint8), before.view(torch.uint8))


def test_closure_sees_the_probe_and_then_the_parameters(device):
    param = nn.Parameter(torch.ones(40, device=device))
    seen = []

    def closure():
        seen.append(param.detach().clone())
        loss = param.sum()
        loss.backward()
        return loss

    toc.hessian_diagonal(closure, [param], delta=2**-6, seed=4)
    assert_same(seen, [1 + 2**-6 * probe((40,), seed=4).to(param), param.detach()])


@pytest.mark.parametrize(
    ("dtype", "value", "tolerance"),
    [(torch.bfloat16, 1.0, 0.1), (torch.float16, 300.0, 0.1), (torch.float32, 4e4, 0.02)],
)
def test_perturbation_does_not_round_away(device, dtype, value, tolerance):
    param = nn.Parameter(torch.full((16,), value, dtype=dtype, device=device))
    (found,) = toc.hessian_diagonal(lambda: (1.5 * param.float() ** 2).sum().backward(), [param])
    assert found.tolist() == pytest.approx([3] * 16, rel=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("around_the_call", [False, True])
def test_perturbation_survives_autocast(device, dtype, around_the_call):
    weight = nn.Parameter(torch.full((1, 8), 4.0, device=device))
    x = torch.eye(8, device=device)

    def closure():
        with torch.autocast(device, dtype):
            loss = linear(x, weight).float().square().sum()
        loss.backward()
        return loss

    with torch.autocast(device, dtype, enabled=around_the_call):
        linear(x, weight)
        (found,) = toc.hessian_diagonal(closure, [weight])
        assert (linear(x, weight) == 4).all()
    assert found[0].tolist() == pytest.approx([2] * 8, rel=0.15)
    assert (weight.grad == 8).all()


def test_every_pass_sees_the_same_random_draws(device):
    param = nn.Parameter(torch.ones(50, dtype=torch.float64, device=device))

    def draw():
        numbers = torch.rand(()) + random.random() + np.random.rand()
        return dropout(torch.ones_like(param)) * numbers.item()

    def seed():
        torch.manual_seed(3)
        random.seed(3)
        np.random.seed(3)

    seed()
    expected, following = draw(), draw()
    seed()
    closure = closure_for(nn.ParameterList([param]), lambda: (draw() * param**2).sum() / 2)
    torch.testing.assert_close(toc.hessian_diagonal(closure, [param], n_samples=2), [expected])
    assert_same(draw(), following)


def test_recurrent_dropout_repeats(device):
    model = nn.LSTM(3, 8, num_layers=2, dropout=0.5, device=device)
    x, outputs = torch.randn(5, 4, 3, device=device), []

    def loss():
        outputs.append(model(x)[0])
        return outputs[-1].square().mean()

    for _ in range(2):
        outputs.clear()
        toc.hessian_diagonal(closure_for(model, loss), model.parameters(), delta=1e-6)
        torch.testing.assert_close(outputs[0], outputs[-1], rtol=0, atol=1e-3)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.calls


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("how", ["eager", "compiled module", "compiled in place", "function"])
def test_buffers_advance_once_for_each_step(device, how):
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4, affine=False), Counting()
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(layers[0]), *layers[1:]).to(
        device
    )
    x, twin = torch.randn(8, 3, device=device), copy.deepcopy(model)
    hidden, buffers = {"run": model}, []
    if how == "compiled module":
        hidden["run"] = torch.compile(model, backend="aot_eager")
    elif how == "compiled in place":
        model.compile(backend="aot_eager")
    elif how == "function":
        hidden["run"], buffers = torch.compile(lambda x: model(x), backend="aot_eager"), [model]

    def names_the_model():
        model(x).cos().sum().backward()

    def hides_the_model():
        hidden["run"](x).cos().sum().backward()

    optimizer = toc.AdaHessian(model.parameters(), lr=0, n_samples=2, buffers=buffers)
    for _ in range(3):
        optimizer.step(names_the_model if how == "compiled in place" else hides_the_model)
        twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("table", torch.ones(1))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), 1.0 + torch.arange(len(x), device=x.device)
        return self.table * x**2 / 2


def test_cache_that_grows_in_the_closure(device):
    module, param = GrowingTable().to(device), nn.Parameter(torch.ones(3, device=device))
    (found,) = toc.hessian_diagonal(lambda: module(param).sum().backward(), [param])
    assert found.tolist() == pytest.approx([1, 2, 3], rel=1e-3)
    assert (module.length, module.table.tolist()) == (3, [1, 2, 3])


def test_functional_call_leaves_a_module_its_own_buffers():
    hidden, param = [GrowingTable()], nn.Parameter(torch.ones(1))
    own, lent = hidden[0].table, {"table": torch.full((1,), 5.0)}
    toc.hessian_diagonal(
        lambda: torch.func.functional_call(hidden[0], lent, param).backward(), [param]
    )
    assert hidden[0].table is own


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_model_compiles_once(device):
    model, x, y = regression(device)
    counter = CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    optimizer = toc.AdaHessian(model.parameters())
    for _ in range(12):
        optimizer.step(closure_for(model, lambda: mse_loss(compiled(x), y)))
    assert counter.frame_count == 1


def test_hook_that_clips_is_refused_and_one_that_masks_is_not(device):
    param = nn.Parameter(torch.full((2,), 5.0, dtype=torch.float64, device=device))
    with param.register_hook(lambda grad: grad * torch.arange(2, device=device)):
        assert toc.hessian_diagonal(quadratic(param), [param])[0].tolist() == pytest.approx([0, 3])
    param.register_hook(lambda grad: grad.clamp(-1, 1))
    with pytest.raises(RuntimeError, match="in a hook, as clipping does"):
        toc.hessian_diagonal(quadratic(param), [param])


def test_clipping_of_assigned_gradients_is_refused(device):
    param = nn.Parameter(torch.full((2,), 5.0, device=device))

    def closure():
        (param.grad,) = torch.autograd.grad(param.square().sum(), param)
        nn.utils.clip_grad_norm_([param], 1.0)

    with pytest.raises(RuntimeError, match="as clipping does"):
        toc.hessian_diagonal(closure, [param])


def test_loose_buffer_advances_once(device):
    param, count = nn.Parameter(torch.ones(1, device=device)), torch.zeros((), device=device)
    toc.hessian_diagonal(lambda: quadratic(param, count.add_(1))(), [param], buffers=[count])
    assert count == 1


def test_parameters_of_another_optimizer_get_one_gradient(device):
    model, x, y = regression(device)
    twin = copy.deepcopy(model)
    optimizer = toc.AdaHessian(model[0].parameters())
    for _ in range(2):
        optimizer.accumulate(lambda: mse_loss(model(x), y).backward())
        mse_loss(twin(x), y).backward()
    torch.testing.assert_close(model[2].weight.grad, twin[2].weight.grad)


@pytest.mark.parametrize(
    "clip",
    [
        lambda param: nn.utils.clip_grad_norm_([param], 0.1),
        lambda param: nn.utils.clip_grad_norm_([param], 1e9),
        lambda param: param.grad.data.clamp_(-0.1, 0.1),
        lambda param: setattr(param, "grad", param.grad.clamp(-0.1, 0.1)),
    ],
)
def test_closure_that_clips_is_refused(device, clip):
    param = nn.Parameter(torch.ones(2, device=device))
    optimizer = toc.AdaHessian([param])
    for _ in range(2):
        optimizer.step(quadratic(param))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"as clipping does.*accumulate\(closure\)"):
        optimizer.step(lambda: (quadratic(param)(), clip(param))[0])
    assert_same(snapshot(optimizer), before)


def test_closure_that_draws_a_new_batch_is_refused(device):
    model, x, y = regression(device)
    batches = itertools.cycle(zip(x.chunk(2), y.chunk(2), strict=True))

    def loss():
        inputs, targets = next(batches)
        return mse_loss(model(inputs), targets)

    optimizer = toc.AdaHessian(model.parameters())
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="draws a new batch"):
            optimizer.step(closure_for(model, loss))
    assert_same(snapshot(optimizer), before)


def test_closure_without_backward_is_refused(device):
    param = nn.Parameter(torch.ones(2, device=device))
    with pytest.raises(RuntimeError, match=r"must call backward\(\)"):
        toc.AdaHessian([param]).step(lambda: param.sum())


def test_closure_may_run_backward_twice_or_assign_gradients(device):
    param = nn.Parameter(torch.ones(2, dtype=torch.float64, device=device))
    memory = torch.empty_like(param)

    def twice():
        param.square().sum().backward()
        (param.square().sum() / 2).backward()

    def assigned():
        (param.grad,) = torch.autograd.grad(1.5 * param.square().sum(), param)

    def into_the_same_memory():
        param.grad = memory.copy_(3 * param.detach())

    for closure in (twice, assigned, into_the_same_memory):
        assert toc.hessian_diagonal(closure, [param])[0].tolist() == pytest.approx([3, 3])
