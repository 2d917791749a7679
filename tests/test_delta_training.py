"""Factored training gives the dense result, whatever happens between backward and step."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from delta_harness import Networks, factors_at_any_size  # noqa: F401
from harness import assert_same, through_file
from references import wide
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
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


def first_weight(model):
    return next(model.parameters())


def edit_data(model):
    first_weight(model).grad.data[3:].neg_()


def assign_data(model):
    grad = first_weight(model).grad
    grad.data = grad * 2


def write_through_an_alias(model):
    first_weight(model).grad.detach().mul_(3)


def copy_data(model):
    weight = first_weight(model)
    copied = torch.empty_like(weight)
    with torch.inference_mode():
        assert weight.grad.detach().shape == weight.shape
    copied.data = weight.grad.data
    weight.grad = copied


def penalty(model):
    first_weight(model).square().sum().backward()


def through_numpy(model):
    if first_weight(model).is_cpu:
        first_weight(model).grad.numpy()[0] = 1
    else:
        first_weight(model).grad[0] = 1


def replace_and_copy(model):
    weight = first_weight(model)
    weight.grad = through_file(copy.deepcopy(weight.grad)).to(weight.device) / 2


def transpose_memory(model):
    weight = first_weight(model)
    weight.data = weight.data.T.contiguous().T


EDITS = {
    "clip by norm": (lambda model: clip_grad_norm_(model.parameters(), 0.1), True),
    "clip, foreach": (lambda model: clip_grad_norm_(model.parameters(), 0.1, foreach=True), False),
    "clip by largest": (lambda model: clip_grad_norm_(model.parameters(), 0.1, "inf"), False),
    "clip by value": (lambda model: clip_grad_value_(model.parameters(), 0.01), False),
    "zero": (lambda model: model.zero_grad(set_to_none=False), True),
    "set to None": (lambda model: model.zero_grad(), False),
    "print": (lambda model: str(first_weight(model).grad), False),
    "divide": (lambda model: first_weight(model).grad.div_(4).shape, True),
    "alias": (write_through_an_alias, True),
    **{
        edit.__name__: (edit, False)
        for edit in (edit_data, assign_data, copy_data, penalty, through_numpy, replace_and_copy)
    },
    "transposed": (transpose_memory, None),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_between_backward_and_step(device, name):
    edit, keeps_factors = EDITS[name]
    networks = Networks(device, lr=0.05)
    for _ in range(3):
        networks.backward(2)
        ours, theirs = networks.both(edit)
        assert keeps_factors in (None, networks.has_factors())
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours.cpu(), theirs)
        networks.step()
        networks.train(1)
    networks.check()


@pytest.mark.parametrize("activation", ["tanh", "none"])
def test_input_and_output_gradient_changed_in_place_before_the_step(device, activation):
    layer = toc.nn.DeltaLinear(40, 30, activation=activation, device=device)
    optimizer = toc.DeltaRule(layer.parameters(), lr=1)
    x, grad = torch.randn(2, 40, device=device), torch.randn(2, 30, device=device)
    expected = layer.weight - torch.autograd.grad(layer(x), layer.weight, grad)[0]
    layer(x).backward(grad)
    x.data.zero_(), grad.zero_()
    optimizer.step()
    torch.testing.assert_close(layer.weight, expected)


def test_reaching_for_the_memory_raises(device):
    networks = Networks(device)
    networks.backward(1)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(networks.weight.grad)


def test_float16_gradient_is_scaled_as_a_whole(device):
    layer = toc.nn.DeltaLinear(40, 30, activation=None, device=device, dtype=torch.half)
    optimizer = toc.DeltaRule(layer.parameters())
    (100 * layer(layer.weight.new_full([40], 2**-7))).sum().backward()
    assert (layer.weight.grad.mul_(1024) == 800).all()
    del optimizer


def test_batched_gradients(device):
    networks = Networks(device)
    x, vectors = networks.batch(1), torch.randn(3, 1, 68).to(networks.weight)
    ours, theirs = networks.both(
        lambda model: torch.autograd.grad(
            model(x.to(first_weight(model))),
            first_weight(model),
            vectors.to(first_weight(model)),
            is_grads_batched=True,
        )[0].cpu()
    )
    torch.testing.assert_close(ours, theirs)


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


def test_gradient_of_the_input_alone_leaves_no_trace(device):
    networks = Networks(device, lr=0.05)
    x = networks.batch(2).requires_grad_()
    torch.autograd.grad(networks.ours(x).sum(), x)
    assert networks.weight.grad is None
    networks.train(2)
    networks.check()


@pytest.mark.parametrize("bucket_view", [False, True])
def test_ddp_and_collectives_see_the_gradient(bucket_view, monkeypatch):
    def halve(_, bucket):
        return (
            dist.all_reduce(bucket.buffer().div_(2), async_op=True)
            .get_future()
            .then(lambda done: done.value()[0])
        )

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        networks = Networks("cpu", lr=0.05)
        networks.backward(2)
        dist.all_reduce(networks.weight.grad)
        networks.step()
        networks.ours = nn.parallel.DistributedDataParallel(
            networks.ours, gradient_as_bucket_view=bucket_view
        )
        networks.ours.register_comm_hook(None, halve)
        for param in networks.theirs.parameters():
            param.register_hook(lambda grad: grad / 2)
        networks.train(2, 2, 2)
        networks.check()
    finally:
        dist.destroy_process_group()


def test_grad_scaler(device):
    networks, scaler = Networks(device, torch.float32, lr=0.05), torch.amp.GradScaler(device)
    for overflow in (False, True, False):
        x = networks.batch(2)
        scaler.scale(networks.ours(x).square().sum() * (1e38 if overflow else 1)).backward()
        scaler.step(networks.optimizer)
        scaler.update()
        networks.optimizer.zero_grad()
        if not overflow:
            networks.theirs(wide(x)).square().sum().backward()
        networks.step()
        networks.train(1)
    networks.check()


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
