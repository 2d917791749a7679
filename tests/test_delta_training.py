"""Factored training gives the dense result, for any batches and across checkpoints and graphs."""

import copy
import gc

import pytest
import torch
from delta_harness import Networks, factors_at_any_size, first_weight  # noqa: F401
from harness import assert_same, through_file
from references import wide
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_optim_cuda as toc
from torch_optim_cuda.delta import gradient


@pytest.mark.parametrize("factored", [False, True])
def test_worked_value(device, factored, monkeypatch):
    for module in ("gradient", "layer", "store") if factored else ():
        monkeypatch.setattr(f"torch_optim_cuda.delta.{module}.most_rows", lambda *_: 1)
    layer = toc.nn.DeltaLinear(2, 1, bias=False, device=device)
    nn.init.zeros_(layer.weight)
    optimizer = toc.DeltaRule(layer.parameters())
    for x, expected in [([1.0, 2], [0.25, 0.5]), ([0.0, 0], [0.5, 1]), ([0.0, 0], [0.5, 1])]:
        optimizer.zero_grad()
        ((0.5 - layer(torch.tensor(x, device=device))) ** 2 / 2).backward()
        assert (gradient.factors_of(layer.weight.grad) is not None) == factored
        optimizer.step()
        assert layer.weight.tolist() == [expected]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options", [{"lr": 0.05}, {"lr": 0.02, "momentum": 0.3, "maximize": True}], ids=str
)
def test_batch_size_that_changes(device, dtype, options):
    networks = Networks(device, dtype, **options)
    for size in [1, 3, 11, 2, 12, 70, 4, 1, 0, 5]:
        networks.backward(size)
        assert networks.has_factors() == (size <= 11)
        networks.step()
        assert ("previous_grad" in networks.optimizer.state[networks.weight]) == (size > 11)
    networks.check()


def test_micro_batches_and_leading_dimensions(device):
    networks = Networks(device, lr=0.05)
    for shapes, factored in [
        ([(), (2, 1, 2), (3,)], True),
        ([(6,), (6,)], False),
        ([(20,), (1,)], False),
    ]:
        for shape in shapes:
            networks.backward(*shape)
        assert networks.has_factors() == factored
        networks.step()
    networks.check()


def test_edits_of_the_groups_and_the_state(device):
    networks = Networks(device, lr=0.05)
    networks.train(2)
    pairs = list(
        zip((networks.optimizer, networks.reference), networks.both(first_weight), strict=True)
    )
    for optimizer, weight in pairs:
        optimizer.state[weight]["previous_grad"] = torch.ones_like(weight)
    networks.train(2, 2)
    for optimizer, weight in pairs:
        del optimizer.param_groups[0]["params"][0], optimizer.state[weight]
    networks.train(2)
    assert networks.weight not in networks.optimizer.state
    networks.check()


def test_factors_can_be_turned_off(device):
    networks = Networks(device)
    networks.optimizer = toc.DeltaRule(networks.ours.parameters(), factored=False)
    networks.backward(1)
    assert type(networks.weight.grad) is torch.Tensor


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    networks = Networks(device, lr=0.05)
    x = networks.batch(3).requires_grad_()
    checkpoint(networks.ours, x, use_reentrant=reentrant).square().sum().backward()
    networks.theirs(wide(x.detach())).square().sum().backward()
    assert networks.has_factors()
    networks.step()
    networks.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", ["file", "direct", "deepcopy"])
@pytest.mark.parametrize("size", [3, 20])
def test_resume_is_bit_exact(device, dtype, way, size):
    first, second = Networks(device, dtype, lr=0.05), Networks(device, dtype)
    first.train(2, size)
    if way == "deepcopy":
        second.ours, second.optimizer = copy.deepcopy((first.ours, first.optimizer))
    else:
        saved = first.optimizer.state_dict()
        second.optimizer.load_state_dict(through_file(saved) if way == "file" else saved)
        second.ours.load_state_dict(first.ours.state_dict())
    for networks in (first, second):
        torch.manual_seed(1)
        networks.train(1, 4)
    assert_same(second.ours.state_dict(), first.ours.state_dict())


def test_state_follows_a_model_that_is_moved_and_cast(device):
    networks = Networks("cpu", torch.float32, lr=0.05)
    networks.train(2)
    networks.backward(2)
    networks.ours.to(device, torch.float64)
    networks.step()
    networks.train(2)
    networks.ours.float()
    networks.train(2)
    networks.check()


def test_checkpoint_of_another_model_changes_nothing(device):
    networks, other = Networks(device, lr=0.05), Networks(device)
    networks.train(2), other.train(2)
    saved = other.optimizer.state_dict()
    saved["state"][0]["previous_inputs"] = torch.zeros(11, 5)
    with pytest.raises(ValueError, match=r"'previous_inputs' of parameter 0 has shape \[11, 5\]"):
        networks.optimizer.load_state_dict(saved)
    networks.train(2)
    networks.check()


def test_bad_option_changes_nothing(device):
    networks = Networks(device, lr=0.05)
    networks.train(2)
    networks.backward(20)
    networks.optimizer.param_groups[0]["momentum"] = -1
    with pytest.raises(ValueError, match="DeltaRule: momentum must be"):
        networks.optimizer.step()
    assert "previous_inputs" in networks.optimizer.state[networks.weight]
    networks.optimizer.param_groups[0]["momentum"] = 1
    networks.step()
    networks.check()


@pytest.mark.parametrize("kind", [torch.optim.Adam, toc.Adadelta])
@pytest.mark.parametrize("still_owned", [False, True])
def test_under_another_optimizer(device, kind, still_owned):
    networks = Networks(device)
    kept = networks.optimizer if still_owned else None
    networks.optimizer, networks.reference = networks.both(lambda model: kind(model.parameters()))
    gc.collect()
    networks.backward(2)
    assert (type(networks.weight.grad) is torch.Tensor) == (kept is None)
    networks.step()
    networks.check()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiled_after_factored_steps(device, compiled):
    networks = Networks(device, lr=0.05)
    networks.train(2)
    if compiled == "model":
        networks.ours.compile(fullgraph=True, backend="aot_eager")
    else:
        networks.optimizer.step = torch.compile(networks.optimizer.step, backend="aot_eager")
    networks.train(2, 2, 20, 20, 2)
    networks.check()


@pytest.mark.cuda
def test_whole_step_in_a_graph_between_eager_steps_of_other_sizes():
    networks = Networks("cuda", lr=0.05)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        networks.train(1)
    x, graph = networks.batch(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        networks.ours(x).square().sum().backward()
        networks.optimizer.step()
    for size in (3, 1, 2):
        for _ in range(2):
            x.normal_()
            graph.replay()
            networks.optimizer.zero_grad()
            networks.theirs(wide(x)).square().sum().backward()
            networks.step()
        networks.train(size)
    networks.check()


@pytest.mark.cuda
def test_graph_of_part_of_the_step_is_right_or_refused():
    networks, stream = Networks("cuda", lr=0.05), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        networks.train(1)
        networks.backward(1)

    def capture(function):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            x.mul_(1)
            function()
        return graph

    x = networks.batch(1)
    with pytest.raises(RuntimeError, match="edge of a CUDA graph"):
        capture(networks.optimizer.step)
    networks.step()
    graph = capture(lambda: networks.ours(x).square().sum().backward())
    for _ in range(2):
        x.normal_()
        graph.replay()
        networks.theirs(wide(x)).square().sum().backward()
        networks.optimizer.step()
        networks.reference.step()
        networks.reference.zero_grad()
    networks.check()
    grad = networks.weight.grad
    for use in (grad.isfinite, lambda: grad.mul_(2), lambda: capture(lambda: grad.add_(grad))):
        with pytest.raises(RuntimeError, match="edge of a CUDA graph"):
            use()


@pytest.mark.parametrize("factored", [True, "always"])
@pytest.mark.cuda
def test_always_gives_factors_to_a_smaller_weight(factored, monkeypatch):
    monkeypatch.setattr(toc.delta.owners, "LEAST_FACTORED", {"cpu": 1, "cuda": 999})
    layer = toc.nn.DeltaLinear(20, 30, device="cuda")
    optimizer = toc.DeltaRule(layer.parameters(), factored=factored)
    layer(torch.randn(1, 20, device="cuda")).sum().backward()
    assert (type(layer.weight.grad) is not torch.Tensor) == (factored == "always")
    optimizer.step()


@pytest.mark.cuda
def test_peak_memory_is_little_more_than_the_weights():
    layer = toc.nn.DeltaLinear(4096, 4096, device="cuda")
    optimizer, x = toc.DeltaRule(layer.parameters()), torch.randn(1, 4096, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 0.1 * layer.weight.nbytes
