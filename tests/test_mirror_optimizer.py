"""What the class adds to the steps: groups, checks of the start, and maps given as functions."""

import copy
import math

import pytest
import torch
from harness import Twins, assert_same, snapshot, take_step, through_file
from mirror_harness import ANY_MAP, MAPS, OWN_OPTIONS, SIMPLEX_MAPS, start, twins_for
from references import wide
from torch import nn

import torch_optim_cuda as toc

LOG_AND_EXP = (torch.log, torch.exp)


def test_each_group_has_its_own_map_and_options(device):
    options = [{"mirror_map": name, **OWN_OPTIONS.get(name, {})} for name in MAPS]
    options += [
        {"mirror_map": name, "simplex_dim": i % 2, "floor": i / 10, "momentum": i / 4}
        for i, name in enumerate(SIMPLEX_MAPS)
    ]
    twins = Twins(ANY_MAP, [start((3, 5), device) for _ in options], lr=0.1)
    twins.optimizer, twins.reference = (
        kind([{"params": [p], **own} for p, own in zip(params, options, strict=True)], lr=0.1)
        for kind, params in ((ANY_MAP.ours, twins.params), (ANY_MAP.reference, twins.copies))
    )
    for _ in range(3):
        twins.step()
    twins.check()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_state_follows_changed_options(device, compiled):
    twins = twins_for([start((4, 3), device)], "log_barrier", lr=0.1)
    run = torch.compile(twins.optimizer.step, backend="eager", fullgraph=True, disable=not compiled)
    for change, names in [
        ({}, set()),
        ({"momentum": 0.5}, {"momentum_buffer"}),
        ({"mirror_map": "negative_entropy"}, {"momentum_buffer", "log_remainder"}),
        ({"mirror_map": "euclidean", "simplex_dim": 1}, {"momentum_buffer"}),
    ]:
        for optimizer in (twins.optimizer, twins.reference):
            optimizer.param_groups[0].update(change)
        twins.step(run=lambda _: run())
        assert twins.optimizer.state[twins.params[0]].keys() == names
        torch.testing.assert_close(twins.params[0].cpu(), twins.copies[0].float())


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_step_follows_a_cycling_momentum(device):
    twins = twins_for([start((4, 3), device)], "negative_entropy", lr=0.1, simplex_dim=0)
    optimizers = twins.optimizer, twins.reference
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=20) for o in optimizers]
    run = torch.compile(twins.optimizer.step, backend="aot_eager", fullgraph=True)
    for _ in range(12):
        twins.step(run=lambda _: run())
        for scheduler in schedulers:
            scheduler.step()
    twins.check()


def test_checkpoint_keeps_an_underflowed_weight_and_the_map(device):
    param = nn.Parameter(torch.full((2,), 0.5, device=device))
    first = toc.MirrorDescent([param], 1, simplex_dim=0)
    param.grad = torch.tensor([200.0, 0], device=device)
    first.step()
    second = toc.MirrorDescent([param], 0.1, "euclidean")
    second.load_state_dict(through_file(first.state_dict()))
    param.grad.neg_()
    second.step()
    assert param.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


BAD_STARTS = [
    ([[1, -1]], {}, "domain of 'negative_entropy'.*non-negative, but the least is -1"),
    ([[1, 0]], {"mirror_map": "log_barrier"}, "must be positive, but the least is 0"),
    ([[1, -2]], {"mirror_map": "reverse_kl", "simplex_dim": 1}, "must be positive"),
    ([[1, math.nan]], {"mirror_map": "euclidean"}, "must be finite"),
    ([[1, math.inf]], {}, "must be finite"),
    ([[0, 0]], {"mirror_map": "signed_entropy"}, "it is all zeros"),
    ([[1, 0]], {"simplex_dim": 0}, "one of its rows is all zeros"),
    ([[1, 1e20]], {"simplex_dim": 1}, "Normalise it first"),
    ([[1, -1]], {"mirror_map": LOG_AND_EXP}, "image in the dual space must be finite"),
    ([1, 1], {"simplex_dim": 1}, r"from -1 to 0, got 1.*parameter 1 of shape \[2\]"),
    ([1, 1], {"simplex_dim": -2}, "out of range for parameter 1"),
]


@pytest.mark.parametrize(("values", "options", "message"), BAD_STARTS)
def test_bad_start_is_refused_and_changes_nothing(device, values, options, message):
    good, bad = start((1, 2), device), nn.Parameter(torch.tensor(values, device=device).float())
    with pytest.raises(ValueError, match=message):
        toc.MirrorDescent([good, bad], 1, **options)

    optimizer = toc.MirrorDescent([good], 1)
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [bad], **options})
    assert len(optimizer.param_groups) == 1

    # Weights are often set after the optimizer is made.
    late = start((1, 2), device)
    optimizer.add_param_group({"params": [late], **options})
    late.data = bad.data
    before = good.clone()
    with pytest.raises(ValueError, match=message):
        take_step(ANY_MAP, optimizer)
    assert_same(good, before)
    assert not optimizer.state


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mirror_map": "entropy"}, "mirror_map must be one of 'negative_entropy'"),
        ({"mirror_map": "log_barrier"}, "outside the domain of 'log_barrier'"),
        ({"simplex_dim": 1}, "simplex_dim must be from -1 to 0"),
        ({"mirror_map": "p_norm", "simplex_dim": 0}, "'p_norm' has no simplex form"),
        ({"floor": 0.1}, "floor must be 0 without a simplex_dim"),
        ({"floor": 2.0}, "floor must be a number from 0 to 1"),
        ({"momentum": -0.5}, "momentum must be"),
    ],
)
def test_bad_change_of_options_changes_nothing(device, group, change, message):
    groups = [{"params": [start((50,), device, mirror_map="euclidean")]} for _ in range(2)]
    optimizer = toc.MirrorDescent(groups, 0.1, "euclidean")
    take_step(ANY_MAP, optimizer)
    before = snapshot(optimizer)
    optimizer.param_groups[group].update(change)
    with pytest.raises(ValueError, match=message):
        take_step(ANY_MAP, optimizer)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("option", [{"p": 3}, {"l1": 0.1}])
def test_option_that_no_map_uses_is_refused(option):
    with pytest.raises(ValueError, match="would have no effect"):
        toc.MirrorDescent([start(2, "cpu")], 1, **option)


def test_simplex_refuses_complex_parameters():
    with pytest.raises(ValueError, match="simplex_dim needs real parameters"):
        toc.MirrorDescent([torch.ones(2, dtype=torch.complex64)], 1, simplex_dim=0)


def test_lazy_parameters_are_checked_when_they_exist():
    model = nn.LazyLinear(20)
    optimizer = toc.MirrorDescent(model.parameters(), 1)
    model(torch.ones(3)).sum().backward()
    with pytest.raises(ValueError, match="outside the domain"):
        optimizer.step()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("dtype", "compiled"), [(torch.float64, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_pair_of_functions_is_the_map(device, dtype, compiled):
    options = {"lr": 0.01, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}
    twins = twins_for(
        [start(s, device, dtype) for s in [(5, 3), ()]], "negative_entropy", **options
    )
    optimizer = toc.MirrorDescent(twins.params, mirror_map=(torch.log_, torch.exp), **options)
    run = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True, disable=not compiled)
    for _ in range(5):
        twins.step(run=lambda _: run())
    for param, twin in zip(twins.params, twins.copies, strict=True):
        weight = wide(param + optimizer.state[param].get("compensation", param * 0).double())
        torch.testing.assert_close(weight, twin.detach(), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("back", "error", "message"),
    [
        (lambda dual: 1 / 0, ZeroDivisionError, "division"),
        (torch.sum, ValueError, r"second function has shape \[\]"),
    ],
)
def test_function_that_fails_changes_nothing(device, back, error, message):
    pairs = ["euclidean", LOG_AND_EXP, LOG_AND_EXP]
    groups = [{"params": [start(3, device)], "mirror_map": pair} for pair in pairs]
    optimizer = toc.MirrorDescent(groups, 0.1, momentum=0.5)
    take_step(ANY_MAP, optimizer)
    before = snapshot(optimizer)
    optimizer.param_groups[2]["mirror_map"] = (torch.log, back)
    with pytest.raises(error, match=message):
        take_step(ANY_MAP, optimizer)
    assert_same(snapshot(optimizer), before)


def test_checkpoint_holds_no_functions(device):
    pair, param = (lambda x: x.log(), lambda dual: dual.exp()), start(3, device)
    first = toc.MirrorDescent([param], 0.1, pair, momentum=0.5)
    take_step(ANY_MAP, first)
    saved = through_file(first.state_dict())
    with pytest.raises(ValueError, match="construct the optimizer with that pair"):
        toc.MirrorDescent([param], 1).load_state_dict(saved)
    second = toc.MirrorDescent([copy.deepcopy(param)], 1, pair)
    second.load_state_dict(saved)
    for optimizer in (first, second):
        torch.manual_seed(1)
        take_step(ANY_MAP, optimizer)
    assert_same(snapshot(second), snapshot(first))


@pytest.mark.cuda
@pytest.mark.parametrize("mirror_map", SIMPLEX_MAPS)
def test_teams_replay_in_a_graph_without_synchronising(mirror_map):
    params = [start(shape, "cuda", dim=0) for shape in [(30_000,), (600, 40), (600, 5)]]
    twins = twins_for(params, mirror_map, lr=0.1, simplex_dim=0, momentum=0.5)
    twins.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twins.optimizer.step()
    for _ in range(3):
        for param in params:
            param.grad.normal_()
        twins.step([torch.zeros(())], lambda _: graph.replay())
    twins.check()
