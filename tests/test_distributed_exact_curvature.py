"""AdaHessian's double backward serves ranks that work alone, and is refused on the others."""

import copy

import pytest
import torch
import torch.distributed as dist
from parallel_harness import (
    assert_ranks_agree,
    batch,
    both_engines,
    network,
    optimizer_for,
    own_rows,
    parallel,
)
from ranks import on_ranks
from torch import nn
from torch.nn.functional import mse_loss

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("ranks")


@both_engines
@on_ranks(2)
def test_exact_curvature_is_refused_by_name(engine, device, count):
    model = parallel(network(device), engine, device)
    optimizer = optimizer_for(model, "adahessian")
    x, y = own_rows(batch(device))
    loss, params = mse_loss(model(x), y), list(model.parameters())
    if engine == "ddp":
        for param, grad in zip(
            params, torch.autograd.grad(loss, params, create_graph=True), strict=True
        ):
            param.grad = grad
    else:
        loss.backward()
    with pytest.raises(RuntimeError, match="under DDP and FSDP2"):
        optimizer.step()


@on_ranks(2)
def test_exact_curvature_serves_ranks_that_work_alone(device, count):
    param = nn.Parameter(torch.ones(3, device=device))
    optimizer = toc.AdaHessian([param], lr=0.5, eps=0)
    ((1 + dist.get_rank()) * param.square().sum()).backward(create_graph=True)
    optimizer.step()
    assert_ranks_agree(param.tolist())
    assert param.tolist() == pytest.approx([0.5] * 3)


def exact_step(model, optimizer, data, edit):
    optimizer.zero_grad()
    mse_loss(model(data[0]), data[1]).backward(create_graph=True)
    for param in model.parameters():
        edit(param)
    optimizer.step()


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@pytest.mark.parametrize("how", ["grad", "data", "hook"])
@on_ranks(2)
def test_exact_curvature_of_gradients_averaged_by_hand_is_refused(how, device, count):
    def average(param):
        grad = param.grad if how == "grad" else param.grad.data
        dist.all_reduce(grad.div_(count))

    model = network(device)
    optimizer = optimizer_for(model, "adahessian")
    for param in model.parameters() if how == "hook" else ():
        param.register_post_accumulate_grad_hook(average)
    arguments = model, optimizer, own_rows(batch(device)), id if how == "hook" else average
    exact_step(*arguments)
    with pytest.raises(RuntimeError, match="averaged over the ranks"):
        exact_step(*arguments)


@pytest.mark.parametrize("how", ["clip and log", "decay"])
@on_ranks(2)
def test_ranks_that_work_alone_may_edit_gradients_with_a_graph(how, device, count):
    def edit(param):
        if how == "decay":
            param.grad.data.add_(param.data)
        else:
            nn.utils.clip_grad_value_(param, 0.01)
            dist.all_reduce(torch.ones(1, device=device))

    model = network(device)
    optimizer = optimizer_for(model, "adahessian")
    for step in range(3):
        exact_step(model, optimizer, own_rows(batch(device, step)), edit)
        copy.deepcopy(optimizer)
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
