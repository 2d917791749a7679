"""AdaHessian's sources of curvature, and how they fit into a training loop."""

import copy
import gc

import pytest
import references
import torch
from harness import ADAHESSIAN, Twins, assert_same, closure_for, make_params, regression, snapshot
from references import hutchinson
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import torch_optim_cuda as toc

WORKED = {"lr": 0.01, "eps": 1e-7, "delta": 1e-4, "bias_correction": False, "max_update": None}


def assert_worked_value(param):
    expected = [-999, 0.999684, 0.999842, 0.999965]
    assert param[[0, 1, 2, 9]].tolist() == pytest.approx(expected, rel=6e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_worked_value(device, dtype):
    index = torch.arange(10, dtype=dtype, device=device)
    param, grad = torch.ones_like(index), torch.full_like(index, 0.1)
    state = [[torch.zeros_like(index)] for _ in "mv"] + [[torch.zeros(()).to(device)] for _ in "st"]
    toc.functional.adahessian([param], [grad], [grad + 0.001 * index], *state, **WORKED)
    assert_worked_value(param)

    param = nn.Parameter(torch.ones_like(index))
    optimizer = toc.AdaHessian([param], **WORKED)
    optimizer.step(
        closure_for(optimizer, lambda: (0.1 * param + 5 * index * (param - 1) ** 2).sum())
    )
    assert_worked_value(param)


def by_closure(optimizer, loss, parts):
    optimizer.step(closure_for(optimizer, loss))


def by_double_backward(optimizer, loss, parts):
    optimizer.zero_grad()
    loss().backward(create_graph=optimizer.needs_curvature)
    optimizer.step()


def by_micro_batches(optimizer, loss, parts):
    optimizer.zero_grad()
    for part in parts:
        optimizer.accumulate(closure_for(optimizer, part))
    optimizer.step()


def by_micro_batches_that_do_not_zero(optimizer, loss, parts):
    optimizer.zero_grad(set_to_none=False)
    for part in parts[:-1]:
        optimizer.accumulate(lambda part=part: part().backward())
    optimizer.step(lambda: parts[-1]().backward())


SOURCES = [by_closure, by_double_backward, by_micro_batches, by_micro_batches_that_do_not_zero]


def losses(model, x, y):
    parts = zip(x.chunk(4), y.chunk(4), strict=True)
    return lambda: mse_loss(model(x), y), [
        lambda a=a, b=b: mse_loss(model(a), b) / 4 for a, b in parts
    ]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("n_samples", "update_each"), [(1, 1), (3, 1), (1, 3), (2, 2)])
def test_every_source_follows_the_reference(device, source, n_samples, update_each):
    model, x, y = regression(device)
    twin = copy.deepcopy(model)
    options = {"lr": 0.02, "average": 3, "weight_decay": 0.1}
    optimizer = toc.AdaHessian(
        model.parameters(),
        delta=1e-7,
        seed=7,
        n_samples=n_samples,
        update_each=update_each,
        **options,
    )
    reference = references.AdaHessian(twin.parameters(), **options)
    for step in range(7):
        source(optimizer, *losses(model, x, y))
        key = {"seed": 7, "draw": step // update_each, "n_samples": n_samples}
        hessian = hutchinson(mse_loss(twin(x), y), list(twin.parameters()), **key)
        closure_for(twin, losses(twin, x, y)[0])()
        reference.step(hessian if step % update_each == 0 else None)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
def test_other_dtypes_reach_the_minimum(device, source, dtype):
    param = nn.Parameter(torch.full((4,), 2, dtype=dtype, device=device))
    optimizer = toc.AdaHessian([param])

    def loss():
        return 2 * (param - 0.5).abs().square().sum()

    for _ in range(150):
        source(optimizer, loss, [lambda: loss() / 2] * 2)
    assert (param - 0.5).abs().max() < 0.02


@pytest.mark.parametrize("source", SOURCES)
def test_linear_unused_and_frozen_parameters(device, source):
    curved, linear, unused, frozen = (nn.Parameter(torch.ones(2, device=device)) for _ in range(4))
    optimizer = toc.AdaHessian([curved, linear, unused, frozen.requires_grad_(False)])

    def loss():
        return (frozen * curved**2 + 3 * linear).sum()

    source(optimizer, loss, [lambda: loss() / 2] * 2)
    assert curved.tolist() == pytest.approx([0.85, 0.85], abs=1e-3)
    assert linear.tolist() == pytest.approx([0.85, 0.85])  # The clamp times lr.
    assert unused.tolist() == frozen.tolist() == [1, 1]
    assert set(optimizer.state) == {curved, linear}


@pytest.mark.parametrize(
    ("size", "dtype", "expected"),
    [
        (9, torch.float32, 1e-2),
        (10**6, torch.float32, 3e-3),
        (10**7, torch.float32, 1e-3),
        (9, torch.float64, 1e-3),
    ],
)
def test_default_delta_follows_the_size_of_the_model(device, size, dtype, expected):
    param, seen = nn.Parameter(torch.zeros(size, dtype=dtype, device=device)), []
    toc.AdaHessian([param]).step(
        lambda: (seen.append(param[0].item()), param.exp().sum().backward())
    )
    assert abs(seen[0]) == pytest.approx(expected)


def test_parameter_that_joins_late_waits_for_its_curvature(device):
    early, late = (nn.Parameter(torch.ones(1, device=device)) for _ in range(2))
    optimizer = toc.AdaHessian([early, late], update_each=2)
    optimizer.step(closure_for(optimizer, lambda: early.square().sum()))
    both = closure_for(optimizer, lambda: (early.square() + late.square()).sum())
    optimizer.step(both)
    assert late.item() == 1
    optimizer.step(both)
    assert late.item() == pytest.approx(0.85, abs=1e-3)


@pytest.mark.parametrize(("heads", "update_each"), [(2, 2), (2, 10), (3, 2), (3, 3), (5, 10)])
def test_heads_that_take_turns_are_all_measured(device, heads, update_each):
    params = make_params(device, shapes=[(3,)] * heads)
    optimizer = toc.AdaHessian(params, update_each=update_each)
    for step in range(30 * update_each):
        optimizer.step(closure_for(optimizer, lambda x=params[step % heads]: x.square().sum()))
    measurements = [float(optimizer.state[param]["hessian_step"]) for param in params]
    assert min(measurements) >= 15 / heads
    assert sum(measurements) < 40


@pytest.mark.parametrize("exact", [False, True])
def test_heads_that_keep_zeroed_gradients_are_all_measured(device, exact):
    params = make_params(device, shapes=[(3,)] * 2)
    optimizer = toc.AdaHessian(params, update_each=2)
    for head in params * 6:
        optimizer.zero_grad(set_to_none=False)
        if exact:
            head.square().sum().backward(create_graph=optimizer.needs_curvature)
        else:
            optimizer.accumulate(lambda head=head: head.square().sum().backward())
        optimizer.step()
    assert all(optimizer.state[head]["exp_hessian_diag_sq"].min() > 1e-3 for head in params)


class OnceTanh(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(result := x.tanh())
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, grad):
        return grad * (1 - context.saved_tensors[0] ** 2)


UNSOUND = {
    "use_reentrant": lambda model, x: checkpoint(model[:2], x.requires_grad_(), use_reentrant=True),
    "once_differentiable": lambda model, x: OnceTanh.apply(model[0](x)),
    "weight_norm": lambda model, x: model[:2](x),
}


@pytest.mark.parametrize("cause", UNSOUND)
def test_exact_curvature_refuses_what_autograd_gets_wrong(device, cause):
    model, x, y = regression(device)
    if cause == "weight_norm":
        nn.utils.parametrizations.weight_norm(model[0])
    optimizer = toc.AdaHessian(model.parameters())
    before = snapshot(optimizer)
    mse_loss(model[2](UNSOUND[cause](model, x)), y).backward(create_graph=True)
    with pytest.raises(RuntimeError, match=f"{cause}.* wrong curvature"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_exact_curvature_does_not_mind_them_around_other_parameters(device):
    (model, x, y), critic = regression(device), nn.Linear(2, 2).to(device, torch.float64)
    found = []
    for plain in (True, False):
        if not plain:
            nn.utils.parametrizations.weight_norm(critic)
        optimizer = toc.AdaHessian(model[2].parameters(), lr=0)
        optimizer.zero_grad()
        hidden = model[:2](x) if plain else UNSOUND["use_reentrant"](model, x)
        mse_loss(critic(model[2](hidden)), y).backward(create_graph=True)
        optimizer.step()
        found.append(snapshot(optimizer))
    torch.testing.assert_close(*found)


def test_weight_norm_still_needs_that_refusal(device):
    inputs = make_params(device, torch.float64, [(3, 4), (3, 1)])
    assert not torch.autograd.gradgradcheck(torch._weight_norm, inputs, raise_exception=False)


def test_step_without_curvature_shows_the_three_ways(device):
    model, x, y = regression(device)
    optimizer = toc.AdaHessian(model.parameters())
    optimizer.accumulate(closure_for(model, lambda: mse_loss(model(x), y)))
    closure_for(model, lambda: mse_loss(model(x), y))()  # Discards the micro-batch.
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"(?s)step\(closure\).*create_graph=True.*hessian="):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_curvature_is_averaged_over_the_kernel(device, rank):
    param = nn.Parameter(torch.ones(3, 2, *[2] * rank, dtype=torch.float64, device=device))
    curvature = torch.rand_like(param)
    optimizer = toc.AdaHessian([param], betas=(0, 0))
    optimizer.step(closure_for(optimizer, lambda: (curvature * param**2).sum() / 2))
    expected = curvature.mean(tuple(range(2, 2 + rank)), keepdim=True).expand_as(param)
    torch.testing.assert_close(optimizer.state[param]["exp_hessian_diag_sq"].sqrt(), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("average", ["kernel", 2**15, 2**15 + 1, 70_001])
def test_long_blocks(device, average):
    params = make_params(device, shapes=[(2, 1, 40_000), (5,), (150_000,), (300, 2, 1, 130)])
    params[3] = nn.Parameter(params[3].detach().permute(2, 1, 0, 3))
    twins = Twins(ADAHESSIAN, params, average=average)
    twins.step()
    twins.check()


@pytest.mark.kernels
def test_a_huge_block_keeps_its_digits(device):
    param = nn.Parameter(torch.zeros(2**23 + 5, device=device))
    param.grad = torch.zeros_like(param)
    optimizer = toc.AdaHessian([param], betas=(0, 0), average=2**30)
    optimizer.step(hessian=[torch.full_like(param, 0.1)])
    extremes = optimizer.state[param]["exp_hessian_diag_sq"].sqrt().aminmax()
    assert [value.item() for value in extremes] == pytest.approx([0.1, 0.1], rel=1e-4)


@pytest.mark.parametrize("then", ["accumulate", "step"])
def test_gradients_that_were_replaced_after_accumulate_are_refused(device, then):
    param = nn.Parameter(torch.ones(1, dtype=torch.float64, device=device))
    optimizer = toc.AdaHessian([param], betas=(0, 0))
    closure = closure_for(optimizer, lambda: 1.5 * param.square().sum())
    optimizer.accumulate(closure)
    param.grad = param.grad.clamp(-1, 1)
    with pytest.raises(RuntimeError, match="have been replaced"):
        optimizer.accumulate(closure) if then == "accumulate" else optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    param.sum().backward()
    optimizer.accumulate(closure)
    optimizer.step()
    assert optimizer.state[param]["exp_hessian_diag_sq"].item() == pytest.approx(3**2)


def test_a_first_micro_batch_without_a_gradient_on_a_step_that_does_not_measure(device):
    param = nn.Parameter(torch.ones(1, device=device))
    optimizer = toc.AdaHessian([param], update_each=2)
    closure = closure_for(optimizer, lambda: param.square().sum())
    optimizer.step(closure)
    optimizer.zero_grad()
    optimizer.accumulate(lambda: None)
    optimizer.accumulate(closure)
    assert param.grad == 2 * param


def test_an_l1_loss_is_not_taken_for_autocast(device):
    """The bias's gradient is 129 / 512, which has just the digits of a bfloat16."""
    model = nn.Linear(3, 1, device=device)
    model.bias.data.fill_(100)
    x, y = torch.randn(1024, 3, device=device), torch.zeros(1024, 1, device=device)
    y[:383] = 200
    biases = []

    def loss():
        biases.append(model.bias.item())
        return (model(x) - y).abs().mean()

    toc.AdaHessian(model.parameters(), delta=1e-2).step(closure_for(model, loss))
    assert max(abs(bias - 100) for bias in biases) == pytest.approx(1e-2, rel=1e-2)


def test_clipping_after_accumulate_leaves_the_curvature(device):
    param = nn.Parameter(torch.full((1,), 10.0, dtype=torch.float64, device=device))
    optimizer = toc.AdaHessian([param], betas=(0, 0))
    optimizer.accumulate(closure_for(optimizer, lambda: 1.5 * param.square().sum()))
    nn.utils.clip_grad_norm_([param], 1.0)
    optimizer.step()
    state = optimizer.state[param]
    assert state["exp_avg"].item() == pytest.approx(1)
    assert state["exp_hessian_diag_sq"].item() == pytest.approx(9)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_the_curvature_too(device, set_to_none):
    model = nn.ParameterList([torch.ones(1, dtype=torch.float64, device=device)])
    optimizer = toc.AdaHessian(model.parameters(), betas=(0, 0))
    optimizer.accumulate(lambda: (50 * model[0] ** 2).backward())
    model.zero_grad(set_to_none)
    optimizer.accumulate(lambda: (1.5 * model[0] ** 2).backward())
    optimizer.step()
    assert optimizer.state[model[0]]["exp_hessian_diag_sq"].item() == pytest.approx(9)


@pytest.mark.parametrize("n_samples", [1, 2])
def test_failed_micro_batch_leaves_the_earlier_ones(device, n_samples):
    param = nn.Parameter(torch.ones(1, dtype=torch.float64, device=device))
    optimizer = toc.AdaHessian([param], betas=(0, 0), n_samples=n_samples)
    optimizer.accumulate(lambda: (1.5 * param**2).backward())

    def fails_last():
        (50 * param**2).backward()
        if param == 1:
            raise MemoryError

    with pytest.raises(MemoryError):
        optimizer.accumulate(fails_last)
    optimizer.step()
    state = optimizer.state[param]
    assert [state["exp_avg"].item(), state["exp_hessian_diag_sq"].item()] == pytest.approx([3, 9])


def scaled_closure(optimizer, scaler, loss):
    optimizer.step(closure_for(optimizer, lambda: scaler.scale(loss())))


def scaled_accumulate(optimizer, scaler, loss):
    optimizer.zero_grad()
    optimizer.accumulate(closure_for(optimizer, lambda: scaler.scale(loss())))
    scaler.step(optimizer)


def scaled_and_clipped(optimizer, scaler, loss):
    optimizer.zero_grad()
    optimizer.accumulate(closure_for(optimizer, lambda: scaler.scale(loss())))
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    scaler.step(optimizer)


def scaled_double_backward(optimizer, scaler, loss):
    optimizer.zero_grad()
    scaler.scale(loss()).backward(create_graph=True)
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("flow", "told"),
    [
        (scaled_closure, True),
        (scaled_accumulate, True),
        (scaled_accumulate, False),
        (scaled_and_clipped, True),
        (scaled_and_clipped, False),
        (scaled_double_backward, True),
        (scaled_double_backward, False),
    ],
)
def test_grad_scaler_changes_nothing_but_overflowed_steps(device, flow, told):
    results = []
    for enabled in (False, True):
        model, x, y = regression(device)
        scaler = torch.amp.GradScaler(device, enabled=enabled)
        optimizer = toc.AdaHessian(model.parameters(), grad_scaler=scaler if told else None)
        for factor in [1, float("inf"), 1, 1] if enabled else [1, 1, 1]:
            flow(optimizer, scaler, lambda: mse_loss(model(x), y) * factor)  # noqa: B023
            scaler.update()
        results.append(snapshot(optimizer))
    assert scaler.get_scale() == 2**15
    torch.testing.assert_close(results[1], results[0], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("flow", "told"), [(scaled_closure, True), (scaled_accumulate, False)])
def test_overflow_in_the_perturbed_pass_alone_lowers_the_scale(device, flow, told):
    param = nn.Parameter(torch.ones(2, device=device))
    scaler = torch.amp.GradScaler(device, init_scale=8)
    optimizer = toc.AdaHessian([param], grad_scaler=scaler if told else None)
    flow(optimizer, scaler, lambda: param.sum() * (1 if param[0] == 1 else float("inf")))
    scaler.update()
    assert param.tolist() == [1, 1]
    assert not optimizer.state
    assert scaler.get_scale() == 4


@pytest.mark.parametrize("source", [by_closure, by_micro_batches])
def test_perturbation_that_leaves_the_domain_writes_no_nan(device, source):
    param = nn.Parameter(torch.ones(32, device=device))
    optimizer = toc.AdaHessian([param], lr=1e-4)

    def loss():
        return (param.sqrt() - 0.1).square().sum()

    for _ in range(2):
        source(optimizer, loss, [loss])
    param.data.fill_(0.008)
    source(optimizer, loss, [loss])
    assert param.isfinite().all()
    assert optimizer.state[param]["exp_hessian_diag_sq"].isfinite().all()
    with pytest.raises(RuntimeError, match="smaller delta"):
        source(optimizer, loss, [loss])


def test_closure_that_adds_to_plain_gradients_is_refused(device):
    param = nn.Parameter(torch.ones(2, device=device))
    optimizer = toc.AdaHessian([param])
    param.square().sum().backward()
    optimizer.step(closure_for(optimizer, lambda: param.square().sum()))
    param.square().sum().backward()
    with pytest.raises(RuntimeError, match="every micro-batch to accumulate"):
        optimizer.step(lambda: param.square().sum().backward())


@pytest.mark.parametrize("source", SOURCES[:3])
def test_many_steps_leak_no_tensors(source):
    model, x, y = regression("cpu")
    optimizer = toc.AdaHessian(model.parameters(), lr=0.01)
    counts = []
    gc.collect()
    gc.disable()  # Memory must not depend on when the cycle collector happens to run.
    try:
        for steps in (5, 1000 if source is by_closure else 100):
            for _ in range(steps):
                source(optimizer, *losses(model, x, y))
            counts.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[1] == counts[0]
    assert all(param.grad.grad_fn is None for param in model.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize(("source", "buffers"), [(by_closure, 2), (by_micro_batches, 3)])
def test_extra_memory(source, buffers):
    params = [nn.Parameter(torch.randn(2**18, device="cuda")) for _ in range(64)]
    optimizer = toc.AdaHessian(params)

    def loss():
        return sum(torch.dot(param, param) for param in params)

    source(optimizer, loss, [loss] * 4)
    resident = torch.cuda.memory_allocated()  # With the parameters, the gradients, m and v.
    torch.cuda.reset_peak_memory_stats()
    for _ in range(4):
        source(optimizer, loss, [loss] * 4)
    assert torch.cuda.max_memory_allocated() - resident <= (buffers + 0.1) * 2**26
