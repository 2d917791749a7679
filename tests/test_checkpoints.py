import copy
import pickle

import pytest
import torch
from harness import (
    ADADELTA,
    DTYPES,
    SHAPES,
    Twins,
    assert_same,
    closure_for,
    every_launcher,
    every_optimizer,
    make_params,
    regression,
    snapshot,
    take_step,
    through_file,
)
from torch import nn
from torch.nn.functional import mse_loss

import torch_optim_cuda as toc


def continue_both(case, first, second):
    for optimizer in (first, second):
        torch.manual_seed(5)
        take_step(case, optimizer)
        take_step(case, optimizer)
    assert_same(snapshot(second), snapshot(first))


@every_launcher
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transport", [through_file, lambda saved: saved], ids=["file", "direct"])
def test_resume_is_bit_exact(case, device, dtype, transport):
    params = make_params(device, dtype)
    first = case.ours(params, **case.variants[1])
    take_step(case, first)
    second = case.ours(copy.deepcopy(params))
    second.load_state_dict(transport(first.state_dict()))
    continue_both(case, first, second)


@every_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_is_independent_and_bit_exact(case, device, clone):
    first = case.ours(make_params(device, torch.bfloat16), **case.variants[1])
    take_step(case, first)
    continue_both(case, first, clone(first))


@every_optimizer
def test_pickle_writes_each_state_tensor_once(case, device):
    optimizer = case.ours(make_params(device, shapes=[(5000,)] * 20))
    take_step(case, optimizer)
    saved = optimizer.state_dict()
    size = sum(value.nbytes for entry in saved["state"].values() for value in entry.values())
    assert len(pickle.dumps(saved)) < 1.1 * size
    assert len(pickle.dumps(optimizer)) < 2.2 * size
    for clone in (copy.deepcopy, through_file, lambda value: pickle.loads(pickle.dumps(value))):
        for name, value in clone(saved["state"][7]).items():
            assert_same(value.to(device), saved["state"][7][name])
            assert value.untyped_storage().nbytes() == value.nbytes


@every_optimizer
def test_state_stays_in_shared_memory(case):
    twins = Twins(case, make_params("cpu"))
    twins.step()
    state = twins.optimizer.state[twins.params[0].share_memory_()]
    earlier, expected = twins.optimizer.state_dict()["state"], snapshot(twins.optimizer)[1]
    for value in state.values():
        value.share_memory_()
    twins.step()
    twins.check()
    assert all(value.is_shared() for value in state.values())
    assert_same(earlier, expected)
    assert_same(twins.optimizer.state_dict()["state"][0], state)


@every_launcher
def test_resume_into_channels_last(case, device):
    twins = Twins(case, make_params(device, shapes=[(4, 5, 3, 3)]))
    twins.step()
    saved = twins.optimizer.state_dict()
    twins.params = [nn.Parameter(twins.params[0].detach().to(memory_format=torch.channels_last))]
    twins.optimizer = case.ours(twins.params)
    twins.optimizer.load_state_dict(saved)
    twins.step()
    twins.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("foreach", [False, True])
def test_adadelta_checkpoints_go_to_torch_and_back(device, dtype, foreach):
    options = ADADELTA.variants[1]
    twins = Twins(ADADELTA, make_params(device, dtype), foreach=foreach, **options)
    for kind in (torch.optim.Adadelta, toc.Adadelta):
        twins.step()
        saved = through_file(twins.optimizer.state_dict())
        twins.optimizer = kind(twins.params)
        twins.optimizer.load_state_dict(saved)
    twins.step()
    twins.check()


def test_adahessian_loads_the_authors_format(device):
    param = nn.Parameter(torch.ones(2, device=device))
    optimizer = toc.AdaHessian([param], max_update=None)
    moments = {"exp_avg": torch.ones(2), "exp_hessian_diag_sq": torch.full((2,), 4.0)}
    group = {"params": [0], "lr": 0.5, "betas": (0.9, 0.999), "eps": 0.0, "hessian_power": 1}
    optimizer.load_state_dict({"state": {0: {"step": 10**5, **moments}}, "param_groups": [group]})
    param.grad = torch.ones_like(param)
    optimizer.step(hessian=[torch.full_like(param, 2)])
    assert param.tolist() == pytest.approx([0.75, 0.75])
    assert optimizer.param_groups[0]["max_update"] is None


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("restart", ["file", "deepcopy"])
def test_adahessian_resumes_its_probes_and_its_cycle(device, autocast, restart):
    model, x, y = regression(device, torch.float32)

    def train(model, optimizer, steps):
        def loss():
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                return mse_loss(model(x).float(), y)

        for _ in range(steps):
            optimizer.step(closure_for(model, loss))

    first = toc.AdaHessian(model.parameters(), update_each=3, seed=11)
    train(model, first, 7)
    other, second = copy.deepcopy((model, first))
    if restart == "file":
        second = toc.AdaHessian(other.parameters())
        second.load_state_dict(through_file(first.state_dict()))
    train(model, first, 9)
    train(other, second, 9)
    assert_same(snapshot(second), snapshot(first))


def trained(case, params):
    optimizer = case.ours(params)
    take_step(case, optimizer)
    return optimizer


def from_adam(case):
    optimizer = torch.optim.Adam(make_params("cpu"))
    take_step(ADADELTA, optimizer)
    return optimizer.state_dict()


def with_negative_lr(case):
    saved = trained(case, make_params("cpu")).state_dict()
    saved["param_groups"][0]["lr"] = -1
    return saved


def from_model(shapes, dtype=torch.float32):
    return lambda case: trained(case, make_params("cpu", dtype, shapes)).state_dict()


@every_optimizer
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (from_model([*SHAPES[:4], (1031,), SHAPES[5]]), r"parameter 4 has shape \[1031\].*another"),
        (from_model([SHAPES[0], (5, 33), *SHAPES[2:]]), r"parameter 1 has shape \[5, 33\]"),
        (from_model(SHAPES[:3]), r"groups have sizes \[3\].*another model"),
        (from_model(SHAPES, torch.complex64), "is torch.complex64"),
        (from_adam, "another optimizer"),
        (with_negative_lr, "lr must be"),
    ],
)
def test_foreign_checkpoint_changes_nothing(case, device, make, message):
    optimizer = trained(case, make_params(device))
    before = snapshot(optimizer), repr(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make(case))
    assert_same(snapshot(optimizer), before[0])
    assert repr(optimizer) == before[1]
    take_step(case, optimizer)


@every_optimizer
def test_checkpoint_hooks_see_the_whole_state(case):
    source = trained(case, make_params("cpu"))
    target = case.ours(make_params("cpu"))
    seen = []

    def set_steps(optimizer, saved):
        return saved | {"state": {i: s | {"step": 9} for i, s in saved["state"].items()}}

    target.register_load_state_dict_pre_hook(set_steps)
    target.register_load_state_dict_post_hook(
        lambda optimizer: seen.extend(float(state["step"]) for state in optimizer.state.values())
    )
    target.load_state_dict(source.state_dict())
    assert seen == [9] * len(SHAPES)


@every_optimizer
def test_loading_leaves_only_options_in_the_groups(case):
    optimizer = case.ours(make_params("cpu"))
    take_step(case, optimizer)
    names = set(optimizer.param_groups[0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert set(optimizer.param_groups[0]) == names
