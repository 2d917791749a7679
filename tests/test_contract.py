"""What every optimizer owes its users, against a float64 reference."""

import copy
import warnings

import pytest
import torch
from harness import (
    DTYPES,
    Twins,
    assert_same,
    every_optimizer,
    give_gradients,
    make_params,
    snapshot,
    take_step,
)
from references import wide
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

pytestmark = every_optimizer


@pytest.mark.parametrize("variant", range(4))
@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64, torch.complex128], ids=str)
def test_matches_reference(case, device, dtype, variant):
    twins = Twins(case, make_params(device, dtype), **case.variants[variant])
    for _ in range(5):
        twins.step()
    twins.check()


@pytest.mark.kernels
def test_mixed_dtypes_and_devices_in_one_group(case, device):
    params = [p for where in ("cpu", device) for dtype in DTYPES for p in make_params(where, dtype)]
    twins = Twins(case, params, lr=1)
    twins.optimizer = case.ours(params, lr=torch.tensor(1, device=device))
    for _ in range(3):
        twins.step()
    twins.check()


@pytest.mark.kernels
def test_many_tensors_of_very_different_sizes(case, device):
    shapes = [(1 + i % 7,) for i in range(1400)] + [(300_001,), (70, 60, 3, 3), (0,)]
    twins = Twins(case, make_params(device, shapes=shapes))
    twins.step()
    twins.step()
    twins.check()


def test_result_does_not_depend_on_the_thread_count(case):
    results = []
    for threads in (3, 2, 1):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        params = make_params("cpu", shapes=[(70_001,), (91, 90, 3, 3), (5,)])
        optimizer = case.ours(params, **case.variants[0])
        take_step(case, optimizer)
        results.append(snapshot(optimizer))
    assert_same(results[1:], [results[0]] * 2)


def test_gradients_are_left_alone(case, device):
    params = make_params(device)
    hessians = give_gradients(params)
    before = copy.deepcopy(([param.grad for param in params], hessians))
    case.step(case.ours(params, **case.variants[1]), hessians)
    assert_same(([param.grad for param in params], hessians), before)


def test_gradients_that_come_and_go(case, device):
    twins = Twins(case, make_params(device))
    for missing in ([0, 2, 4], [0, 4], [1, 4], [0, 1, 2, 3, 4, 5], [3, 4]):
        hessians = give_gradients(twins.params)
        for index in missing:
            twins.params[index].grad = None
        twins.step(hessians)
    twins.check()
    assert twins.params[4] not in twins.optimizer.state


def test_add_param_group_and_changed_options(case, device):
    twins = Twins(case, make_params(device))
    twins.step()
    extra = make_params(device)
    twins.params += extra
    twins.copies += [wide(param).requires_grad_() for param in extra]
    twins.optimizer.add_param_group({"params": extra, **case.variants[1]})
    twins.reference.add_param_group({"params": twins.copies[-len(extra) :], **case.variants[1]})
    twins.step()
    for optimizer in (twins.optimizer, twins.reference):
        optimizer.param_groups[0].update(lr=0.01, weight_decay=0.5)
    twins.step()
    twins.check()


def replace_entry(optimizer, param, name):
    optimizer.state[param][name] = torch.full_like(param, 0.5)


def replace_entry_data(optimizer, param, name):
    optimizer.state[param][name].data = torch.full_like(param, 0.5)


def edit_entry_in_place(optimizer, param, name):
    optimizer.state[param][name].fill_(0.5)


def delete_state(optimizer, param, name):
    del optimizer.state[param]


def clear_all_state(optimizer, param, name):
    optimizer.state = type(optimizer.state)(dict)


def replace_data(optimizer, param, name):
    param.data = (param.data + 1).contiguous(memory_format=torch.channels_last)


def transpose_data_in_place(optimizer, param, name):
    param.data = param.data.transpose(2, 3)


@pytest.mark.parametrize(
    "edit",
    [
        replace_entry,
        replace_entry_data,
        edit_entry_in_place,
        delete_state,
        clear_all_state,
        replace_data,
        transpose_data_in_place,
    ],
)
def test_edits_between_steps_are_honoured(case, device, edit):
    twins = Twins(case, make_params(device))
    twins.step()
    twins.step()
    edit(twins.optimizer, twins.params[2], case.moments[1])
    edit(twins.reference, twins.copies[2], case.moments[1])
    twins.step()
    twins.step()
    twins.check()


def test_parameter_and_state_can_grow_together(case, device):
    """As Gaussian splatting does when it adds points."""
    twins = Twins(case, make_params(device))
    twins.step()
    twins.grow()
    twins.step()
    twins.check()


def test_state_follows_a_model_that_is_moved(case, device):
    twins = Twins(case, make_params("cpu", torch.float64))
    twins.step()
    for param in twins.params:
        param.grad = None
        param.data = param.data.to(device, torch.float32)
    twins.step()
    twins.check()


def test_tied_weight_listed_twice_is_updated_once(case, device):
    twins = Twins(case, make_params(device, shapes=[(5,)]))
    with pytest.warns(UserWarning, match="duplicate parameters"):
        twins.optimizer = case.ours(twins.params * 2)
    twins.step(run=lambda hessians: case.step(twins.optimizer, hessians * 2))
    twins.check()


def test_interleaved_parameters_do_not_count_as_overlapping(case, device):
    matrix = torch.randn(6, 4, device=device)
    views = [matrix[:, 0], matrix[::2, 1:], matrix[1::2, 1:3], matrix[1::2, 3]]
    twins = Twins(case, [nn.Parameter(view) for view in views])
    twins.step()
    twins.check()


def test_backward_through_stale_weights_is_refused(case, device):
    params = make_params(device)
    loss = params[0].square().sum()
    take_step(case, case.ours(params))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("lr_on_cpu", [True, False])
def test_tensor_learning_rate(case, device, dtype, lr_on_cpu):
    twins = Twins(case, make_params(device), lr=0.25)
    lr = torch.tensor([0.25], dtype=dtype, device="cpu" if lr_on_cpu else device)
    twins.optimizer = case.ours(twins.params, lr=lr)
    twins.step()
    lr.fill_(0.5)
    twins.reference.param_groups[0]["lr"] = 0.5
    twins.step()
    twins.check()


def test_scheduler_sees_the_step(case, device):
    optimizer = case.ours(make_params(device), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    take_step(case, optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_schedule_that_ends_at_zero(case, device):
    optimizer = case.ours(params := make_params(device), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=100)
    for _ in range(100):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0  # By rounding.
    before = copy.deepcopy(params)
    take_step(case, optimizer)
    assert_same(params, before)


def test_last_checkpoint_of_a_schedule_that_overshoots_loads(case):
    optimizer = case.ours(make_params("cpu"))
    options = {"total_steps": 10, "anneal_strategy": "linear", "cycle_momentum": False}
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, **options)
    for _ in range(10):
        take_step(case, optimizer)
        scheduler.step()
    resumed = case.ours(make_params("cpu"))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(snapshot(resumed)[1], snapshot(optimizer)[1])
    with pytest.raises(ValueError, match="lr must be"):
        take_step(case, resumed)


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_step_hooks_run_once(case, register):
    optimizer, calls = case.ours(make_params("cpu")), []
    with register(optimizer, lambda seen, args, kwargs: calls.append(seen)):
        take_step(case, optimizer)
    take_step(case, optimizer)
    assert calls == [optimizer]


def test_profiler_sees_the_step(case):
    optimizer = case.ours(make_params("cpu"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        take_step(case, optimizer)
    assert f"Optimizer.step#{case.ours.__name__}.step" in {e.name for e in profile.events()}


def test_grad_scaler_unscales_and_skips(case, device):
    twins = Twins(case, make_params(device))
    scaler = torch.amp.GradScaler(device, init_scale=1024)

    def scaled_step(hessians):
        for param in twins.params:
            param.grad = scaler.scale(param.grad)
        keywords = {"hessian": hessians} if hasattr(twins.optimizer, "accumulate") else {}
        scaler.step(twins.optimizer, **keywords)
        scaler.update()

    twins.step(run=scaled_step)
    assert_same(wide(twins.params[0].grad), twins.copies[0].grad)
    before = snapshot(twins.optimizer)
    hessians = give_gradients(twins.params)
    twins.params[1].grad[0, 0] = float("inf")
    scaled_step(hessians)
    assert_same(snapshot(twins.optimizer), before)
    assert scaler.get_scale() == 512
    twins.step(run=scaled_step)
    twins.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rewritten_weight_drops_its_compensation(case, device, dtype):
    params = [nn.Parameter(torch.full((64,), 100.0, dtype=dtype, device=device))]
    optimizer = case.ours(params)
    take_step(case, optimizer)
    assert optimizer.state[params[0]]["compensation"].abs().max() > 1e-4
    params[0].data.zero_()
    optimizer.param_groups[0]["lr"] = 0
    take_step(case, optimizer)
    assert not params[0].any()


def test_nan_gradient_reaches_its_own_element_only(case, device):
    params = make_params(device, torch.bfloat16, [(9,)])
    hessians = give_gradients(params)
    params[0].grad[4] = float("nan")
    case.step(case.ours(params), hessians)
    assert params[0].isnan().tolist() == [index == 4 for index in range(9)]
