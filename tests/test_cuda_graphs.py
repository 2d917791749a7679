import pytest
import torch
from harness import (
    Twins,
    closure_for,
    every_launcher,
    every_optimizer,
    give_gradients,
    make_params,
    random_like,
    regression,
    snapshot,
)
from torch import nn
from torch.nn.functional import mse_loss

import torch_optim_cuda as toc

pytestmark = pytest.mark.cuda


@every_launcher
@pytest.mark.parametrize("copies", [1, 200])
def test_replay_follows_gradients_and_a_tensor_lr(case, copies):
    twins = Twins(case, [param for _ in range(copies) for param in make_params("cuda")], lr=0.5)
    lr = torch.tensor(0.5, device="cuda")
    twins.optimizer = case.ours(twins.params, lr=lr)
    hessians = give_gradients(twins.params)
    twins.step(hessians)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        case.step(twins.optimizer, hessians)
    for rate in (0.25, 0.125):
        lr.fill_(rate)
        twins.reference.param_groups[0]["lr"] = rate
        for tensor in [param.grad for param in twins.params] + hessians:
            tensor.copy_(random_like(tensor))
        twins.step(hessians, lambda _: graph.replay())
    twins.check()


@every_optimizer
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_first_step_cannot_be_captured(case):
    params = make_params("cuda")
    optimizer, hessians = case.ours(params), give_gradients(params)
    with (
        pytest.raises(RuntimeError, match="Run one step before the capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        case.step(optimizer, hessians)


@every_optimizer
def test_step_on_a_side_stream_neither_synchronises_nor_allocates(case):
    twins = Twins(case, make_params("cuda", shapes=[(1000, 1000), (3,)]))
    twins.step()

    def step(hessians):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()  # It may fall, if earlier garbage is collected.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                case.step(twins.optimizer, hessians)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.max_memory_allocated() == before
        stream.synchronize()

    twins.step(run=step)
    twins.check()


def test_whole_finite_difference_step_can_be_captured():
    results = []
    for captured in (False, True):
        network, x, y = regression("cuda")
        model = nn.Sequential(network, nn.BatchNorm1d(2), nn.Dropout(0.2)).to(x)
        optimizer = toc.AdaHessian(model.parameters(), lr=0.01)
        closure = closure_for(model, lambda: mse_loss(model(x), y))  # noqa: B023
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            optimizer.step(closure)
            torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        if captured:
            with torch.cuda.graph(graph):
                optimizer.step(closure)
        for _ in range(4):
            graph.replay() if captured else optimizer.step(closure)
        results.append((snapshot(optimizer), model.state_dict()))
    torch.testing.assert_close(results[1], results[0])


def test_update_each_cannot_be_captured():
    param = nn.Parameter(torch.ones(2, device="cuda"))
    optimizer = toc.AdaHessian([param], update_each=2)
    closure = closure_for(optimizer, lambda: param.square().sum())
    optimizer.step(closure)
    with (
        pytest.raises(RuntimeError, match="needs update_each=1"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step(closure)
