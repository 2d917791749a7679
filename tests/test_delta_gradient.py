"""A factored gradient acts as the dense one, whatever happens between backward and step."""

import copy

import pytest
import torch
import torch.distributed as dist
from delta_harness import Networks, factors_at_any_size, first_weight  # noqa: F401
from harness import through_file
from references import wide
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import torch_optim_cuda as toc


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
