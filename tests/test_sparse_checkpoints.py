"""The decay that a sparse table's rows still owe survives checkpoints, copies and moves."""

import copy
import pickle

import pytest
import torch
from harness import assert_same, snapshot, through_file
from sparse_harness import TABLES, give, make_twins

import torch_optim_cuda as toc


def test_torch_goes_on_from_a_checkpoint(device):
    twins = make_twins(device)
    twins.train(5)
    saved = through_file(twins.optimizer.state_dict())
    twins.optimizer = torch.optim.Adadelta(twins.params)
    twins.optimizer.load_state_dict(saved)
    give(twins, "dense")
    twins.step()
    twins.check()


def by_checkpoint(optimizer, export=toc.Adadelta.state_dict):
    other = toc.Adadelta(copy.deepcopy(optimizer.param_groups[0]["params"]))
    other.load_state_dict(export(optimizer))
    return other


def by_unsettled_checkpoint(optimizer):
    return by_checkpoint(optimizer, torch.optim.Optimizer.state_dict)


def by_pickle(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


@pytest.mark.parametrize("sparse_decay", ["exact", "lazy"])
@pytest.mark.parametrize(
    "clone", [by_checkpoint, by_unsettled_checkpoint, by_pickle, copy.deepcopy]
)
def test_resume_is_bit_exact(device, clone, sparse_decay):
    twins = make_twins(device, torch.bfloat16)
    first = twins.optimizer = toc.Adadelta(twins.params, sparse_decay=sparse_decay)
    twins.train(4)
    second = clone(first)
    for optimizer in (first, second):
        torch.manual_seed(1)
        twins.params = optimizer.param_groups[0]["params"]
        for kind in ("dense", "sparse", "sparse"):
            give(twins, kind)
            optimizer.step()
    assert_same(snapshot(second), snapshot(first))


def test_checkpoint_and_pickle_from_before_sparse_decay():
    twins = make_twins("cpu")
    give(twins, "dense")
    twins.step()
    for options in (twins.optimizer.defaults, *twins.optimizer.param_groups):
        del options["sparse_decay"]
    for optimizer in (by_checkpoint(twins.optimizer), copy.deepcopy(twins.optimizer)):
        assert optimizer.param_groups[0]["sparse_decay"] == "exact"
        assert_same(snapshot(optimizer), snapshot(twins.optimizer))


def test_checkpoint_hooks_see_dense_state():
    twins = make_twins("cpu")
    twins.train(2)
    seen = []
    twins.optimizer.register_state_dict_post_hook(lambda _, saved: seen.extend(saved["state"][0]))
    twins.check()
    assert seen == ["step", "square_avg", "acc_delta"]


def test_missed_decay_follows_a_model_that_is_moved(device):
    twins = make_twins("cpu", torch.float64)
    twins.train(4)
    for param in twins.params:
        param.grad = None
        param.data = param.data.to(device, torch.float32)
    twins.train(4)
    twins.check()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_missed_decay_follows_state_to_another_optimizer(device, compiled):
    twins = make_twins(device, shapes=TABLES[:2])
    twins.train(4)
    state, twins.optimizer = twins.optimizer.state, toc.Adadelta(twins.params)
    twins.optimizer.state.update(state)
    give(twins, "dense")
    twins.step(torch.compile(twins.optimizer.step, backend="aot_eager", disable=not compiled))
    twins.check()


def test_table_can_grow_once_it_is_settled(device):
    twins = make_twins(device)
    twins.train(3)
    twins.optimizer.settle()
    twins.grow()
    twins.train(3)
    twins.check()
    twins.train(3)
    twins.grow()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Call optimizer\.settle\(\) before you resize"):
            twins.train(1)
