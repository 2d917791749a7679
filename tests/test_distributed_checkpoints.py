"""torch.distributed.checkpoint, also onto another number of ranks."""

import copy
import io
import pickle
import re
import warnings
from argparse import Namespace
from contextlib import redirect_stdout

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import through_file
from parallel_harness import (
    assert_same_weights,
    every_method,
    network,
    optimizer_for,
    parallel,
    train,
)
from ranks import for_ranks, on_ranks, run_on
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("ranks")


def contents(model, optimizer, options=None):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True)
    )


def restore(model, optimizer, saved, options=None):
    set_state_dict(
        model,
        optimizer,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
        options=options,
    )


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        function(*args, **kwargs)


def load(model, optimizer, folder, options=None):
    saved = contents(model, optimizer, options)
    quietly(dcp.load, saved, checkpoint_id=folder)
    restore(model, optimizer, saved, options)


def trained_alone(method, device, steps):
    model = network(device)
    train(model, optimizer_for(model, method), device, range(steps))
    return model


@for_ranks
def continue_run(method, engine, folder, stage, device):
    model = network(device) if engine is None else parallel(network(device), engine, device)
    optimizer = optimizer_for(model, method)
    if stage > 0:
        load(model, optimizer, folder / str(stage))
    train(model, optimizer, device, range(2 * stage, 2 * stage + 2))
    quietly(dcp.save, contents(model, optimizer), checkpoint_id=folder / str(stage + 1))
    assert_same_weights(model, trained_alone(method, device, 2 * stage + 2), 1e-7)


@every_method
def test_a_run_moves_between_numbers_of_ranks(method, device, tmp_path):
    run = {"method": method, "folder": tmp_path, "device": device}
    for stage, (count, engine) in enumerate([(2, "fsdp"), (3, "fsdp"), (0, None), (2, "ddp")]):
        if engine is None:
            continue_run(engine=engine, stage=stage, **run)
        else:
            run_on(count, continue_run, engine=engine, stage=stage, **run)


@pytest.mark.parametrize("method", ["adahessian", "simplex", "lbfgs", "lbfgs-fixed"])
@pytest.mark.parametrize("form", ["flat", "full", "own", "async"])
@on_ranks(3)
def test_other_forms_resume_bit_for_bit(form, method, device, count, tmp_path):
    options = StateDictOptions(
        flatten_optimizer_state_dict=form == "flat", full_state_dict=form == "full"
    )
    model, resumed = (parallel(network(device), "fsdp", device) for _ in range(2))
    first, second = (optimizer_for(m, method, lr=0.05) for m in (model, resumed))
    train(model, first, device, range(2))
    if form == "flat":
        dcp.save(contents(model, first, options), checkpoint_id=tmp_path)
        load(resumed, second, tmp_path, options)
    elif form == "async":
        dcp.async_save(contents(model, first), checkpoint_id=tmp_path).result()
        load(resumed, second, tmp_path)
    elif form == "full" and method != "simplex":  # torch cannot place a state with no tensors.
        restore(resumed, second, contents(model, first, options), options)
    else:
        resumed.load_state_dict(model.state_dict())
        second.load_state_dict(through_file(copy.deepcopy(first.state_dict()), device))
        assert len(pickle.loads(pickle.dumps(second)).state) == len(second.state)
    for pair in ((model, first), (resumed, second)):
        train(*pair, device, range(2, 4))
    assert_same_weights(resumed, model, 0)


@pytest.mark.parametrize("method", ["adahessian", "simplex", "delta", "lbfgs"])
def test_asking_for_state_before_the_first_step_changes_nothing(method, device):
    model = network(device)
    optimizer = optimizer_for(model, method)
    contents(model, optimizer)
    assert_same_weights(model, network(device), 0)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    train(model, optimizer, device, range(2))
    assert_same_weights(model, trained_alone(method, device, 2), 0)


@pytest.mark.parametrize("method", ["lbfgs", "lbfgs-fixed"])
def test_lbfgs_goes_back_to_a_checkpoint_with_frozen_and_complex_parameters(
    method, device, tmp_path
):
    model = network(device)
    model[0].weight.requires_grad_(False)
    model.phase = nn.Parameter(torch.randn(3, dtype=torch.complex128, device=device))
    model.register_forward_hook(lambda m, _, out: out + m.phase.square().real.sum())
    optimizer = optimizer_for(model, method)
    train(model, optimizer, device, range(1))
    quietly(dcp.save, contents(model, optimizer), checkpoint_id=tmp_path)
    train(model, optimizer, device, range(1, 4))
    expected = [param.detach().clone() for param in model.parameters()]
    load(model, optimizer, tmp_path)
    train(model, optimizer, device, range(1, 4))
    torch.testing.assert_close(list(model.parameters()), expected, rtol=1e-12, atol=1e-12)


def test_factored_state_loads_into_a_new_optimizer(device, tmp_path):
    width = 512
    model, resumed = (toc.nn.DeltaLinear(width, width).to(device) for _ in range(2))
    first, second = (toc.DeltaRule(m.parameters(), factored="always") for m in (model, resumed))
    inputs = torch.randn(3, 2, width, device=device)

    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step(model, first, inputs[0])
    quietly(dcp.save, contents(model, first), checkpoint_id=tmp_path)
    assert "previous_inputs" in first.state[model.weight]
    load(resumed, second, tmp_path)
    for x in inputs[1:]:
        step(model, first, x)
        step(resumed, second, x)
    assert_same_weights(resumed, model, 1e-6)


@on_ranks(2)
def test_lbfgs_refuses_one_processs_checkpoint_for_shards(device, count):
    plain = network(device)
    single, sharded = (optimizer_for(m, "lbfgs") for m in (plain, parallel(plain, "fsdp", device)))
    train(plain, single, device, [0])
    with pytest.raises(ValueError, match="the parameters are sharded"):
        sharded.load_state_dict(single.state_dict())


@for_ranks
def run_example(folder, engine, least_before, device):
    from examples import distributed

    args = Namespace(engine=engine, optimizer="lbfgs", steps=6, checkpoint=folder)
    with redirect_stdout(io.StringIO()) as printed:
        distributed.train(args, device)
    if torch.distributed.get_rank() == 0:
        before, after = map(float, re.findall(r"([\d.]+)%", printed.getvalue()))
        assert before > least_before
        assert after > 88


def test_the_example_resumes_on_more_ranks(device, tmp_path):
    run = {"folder": tmp_path / "run", "device": device}
    run_on(1, run_example, engine="ddp", least_before=0, **run)
    run_on(2, run_example, engine="fsdp", least_before=88, **run)


@pytest.mark.parametrize("method", ["adahessian", "lbfgs"])
def test_the_optimizer_itself_is_handed_to_distributed_checkpoint(method, device, tmp_path):
    model, resumed = network(device), network(device)
    first, second = (optimizer_for(m, method) for m in (model, resumed))
    train(model, first, device, range(2))
    train(resumed, second, device, [9])  # Its state must exist, as for torch's optimizers.
    quietly(dcp.save, {"model": model, "optimizer": first}, checkpoint_id=tmp_path)
    quietly(dcp.load, {"model": resumed, "optimizer": second}, checkpoint_id=tmp_path)
    for pair in ((model, first), (resumed, second)):
        train(*pair, device, range(2, 4))
    assert_same_weights(resumed, model, 0)


def test_lbfgs_leaves_alone_a_frozen_parameter_that_is_loaded_after_it(device):
    model, resumed = network(device), network(device)
    model[0].weight.requires_grad_(False)
    resumed[0].weight.requires_grad_(False).zero_()
    first, second = (optimizer_for(m, "lbfgs-fixed") for m in (model, resumed))
    train(model, first, device, [0])
    restore(resumed, second, contents(model, first))
    for pair in ((model, first), (resumed, second)):
        train(*pair, device, [0, 0])
    assert_same_weights(resumed, model, 0)


def test_lbfgs_loads_its_fixed_form_beside_a_hooks_own_key(device):
    model = network(device)
    first, second = (optimizer_for(model, "lbfgs") for _ in range(2))
    train(model, first, device, range(1))
    saved = contents(model, first)
    second.register_load_state_dict_pre_hook(
        lambda _, loading: loading | {"state": {"own": 7} | loading["state"]}
    )
    restore(model, second, saved)
    assert second.state["own"] == 7
    train(model, second, device, range(1, 2))
    assert_same_weights(model, trained_alone("lbfgs", device, 2), 0)
