"""Bad input to an optimizer gets an error that names the cause, and changes nothing."""

import pytest
import torch
from harness import (
    ADADELTA,
    ADAHESSIAN,
    DELTA,
    MIRROR,
    assert_same,
    every_optimizer,
    give_gradients,
    make_params,
    snapshot,
    take_step,
)
from torch import nn

import torch_optim_cuda as toc

NAN, INF = float("nan"), float("inf")
SHARED = {
    "lr": [-1, NAN, INF, "1", None, torch.ones(2), torch.tensor(-1.0), torch.tensor(1j)],
    "maximize": ["yes"],
}
DECAY = {"weight_decay": [-1, NAN]}
EPS = DECAY | {"eps": [-1e-9, NAN]}
ADAHESSIAN_ONLY = {
    "betas": [(1.0, 0.9), (0.9, -0.1), (NAN, 0.9), 0.9, (0.9,)],
    "hessian_power": [-1, NAN],
    "delta": [0, -1, NAN],
    "n_samples": [0, 1.5],
    "update_each": [0, NAN],
    "average": ["spatial", 0, True],
    "max_update": [0, -1, NAN],
    "seed": [-1, 0.5],
}
MIRROR_ONLY = {
    "mirror_map": ["entropy", None, (abs,), (abs, 1)],
    "simplex_dim": [0.5, True, (0, 1), 0],
    "momentum": [-0.1, 1.1, NAN],
    "floor": [-0.1, 1.1, NAN, 0.1],
    "p": [1, INF, NAN],
    "l1": [-1, NAN],
}
BAD_OPTIONS = [
    pytest.param(case, name, value, id=f"{case.ours.__name__}-{name}-{index}")
    for case, own in (
        (ADADELTA, EPS | {"rho": [-0.1, 1.1, NAN]}),
        (ADAHESSIAN, EPS | ADAHESSIAN_ONLY),
        (MIRROR, DECAY | MIRROR_ONLY),
        (DELTA, {"momentum": [-1, NAN], "factored": [None]}),
    )
    for name, values in (SHARED | own).items()
    for index, value in enumerate(values)
]


@pytest.mark.parametrize(("case", "name", "value"), BAD_OPTIONS)
def test_bad_option(case, name, value):
    params = make_params("cpu")
    with pytest.raises(ValueError, match=f"{case.ours.__name__}: {name} must be"):
        case.ours(params, **{name: value})
    optimizer = case.ours(params[:2])
    with pytest.raises(ValueError, match=f"{name} must be"):
        optimizer.add_param_group({"params": params[2:], name: value})
    assert len(optimizer.param_groups) == 1


def test_adahessian_groups_share_one_probe():
    first, second = make_params("cpu")[:2]
    with pytest.raises(ValueError, match="update_each must be the same in every group"):
        toc.AdaHessian([{"params": [first]}, {"params": [second], "update_each": 2}])


@every_optimizer
def test_integer_parameter(case, device):
    with pytest.raises(TypeError, match=r"parameter 1 has dtype torch\.int64"):
        case.ours([torch.ones(2, device=device), torch.arange(2, device=device)])


@every_optimizer
def test_overlapping_parameters(case, device):
    memory = torch.ones(10, device=device)
    left, right = nn.Parameter(memory[:6]), nn.Parameter(memory[5:])
    with pytest.raises(ValueError, match="parameters 0 and 1 overlap in memory"):
        case.ours([left, right])
    optimizer = case.ours([left])
    with pytest.raises(ValueError, match="parameters 0 and 1 overlap in memory"):
        optimizer.add_param_group({"params": [right]})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="elements of parameter 0 overlap"):
        case.ours([nn.Parameter(memory.expand(2, 10))])


def negative_lr(optimizer, param, group):
    optimizer.param_groups[group]["lr"] = -1.0


def nan_decay(optimizer, param, group):
    name = "weight_decay" if "weight_decay" in optimizer.defaults else "momentum"
    optimizer.param_groups[group][name] = NAN


def sparse_gradient(optimizer, param, group):
    param.grad = param.grad.to_sparse()


def resized_gradient(optimizer, param, group):
    param.grad.data = param.grad.data[:2]


def retyped_gradient(optimizer, param, group):
    param.grad.data = param.grad.data.double()


def tied_through_data(optimizer, param, group):
    param.data = optimizer.param_groups[1 - group]["params"][1].data


SPOILED = {
    negative_lr: "lr must be",
    nan_decay: "(weight_decay|momentum) must be",
    sparse_gradient: "gradient of parameter . is sparse",
    resized_gradient: r"gradient of parameter . has shape \[2\]",
    retyped_gradient: "gradient of parameter . has dtype torch.float64",
    tied_through_data: "overlap in memory",
}


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize(
    ("case", "spoil"),
    [
        pytest.param(case, spoil, id=f"{case.ours.__name__}-{spoil.__name__}")
        for case in (ADADELTA, ADAHESSIAN, MIRROR, DELTA)
        for spoil in SPOILED
        if not (case is ADADELTA and spoil is sparse_gradient)
    ],
)
def test_failed_step_changes_nothing(case, device, earlier_steps, group, spoil):
    params = make_params(device, shapes=[(5,)] * 4)
    optimizer = case.ours([{"params": params[:2]}, {"params": params[2:]}])
    for _ in range(earlier_steps):
        take_step(case, optimizer)
    hessians = give_gradients(params)
    spoil(optimizer, optimizer.param_groups[group]["params"][1], group)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=SPOILED[spoil]):
        case.step(optimizer, hessians)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([], "one tensor for each of the 3 parameters"),
        ([None], "hessian of parameter 2 is NoneType"),
        ([torch.ones(1)], r"hessian of parameter 2 has shape \[1\]"),
        ([torch.ones(5).double()], "hessian of parameter 2 has dtype"),
        ([torch.ones(5, device="meta")], "hessian of parameter 2 is on device meta"),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_bad_hessian_changes_nothing(earlier_steps, last, message, groups):
    params = make_params("cpu", shapes=[(5,)] * 3)
    split = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer = toc.AdaHessian(params if groups == 1 else split)
    for _ in range(earlier_steps):
        take_step(ADAHESSIAN, optimizer)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step(hessian=give_gradients(params)[:2] + last)
    assert_same(snapshot(optimizer), before)


@every_optimizer
@pytest.mark.parametrize("cut", [0, 1])
def test_parameter_that_is_cut_short_in_place_changes_nothing(case, device, cut):
    params = [*make_params(device, shapes=[(6, 4)]), *make_params(device, torch.float64, [(6, 4)])]
    optimizer = case.ours(params)
    take_step(case, optimizer)
    params[cut].grad, params[cut].data = None, params[cut].data[:3]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=rf"of parameter {cut} has shape \[6, 4\], but the"):
        take_step(case, optimizer)
    assert_same(snapshot(optimizer), before)


@every_optimizer
def test_cast_of_an_empty_parameter_is_noticed(case, device):
    params = make_params(device, shapes=[(0, 3), (5,)])
    optimizer = case.ours(params)
    take_step(case, optimizer)
    params[0].grad, params[0].data = None, params[0].data.double()
    take_step(case, optimizer)
    assert optimizer.state[params[0]][case.moments[0]].dtype == torch.float64
