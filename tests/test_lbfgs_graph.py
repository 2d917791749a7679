import gc

import pytest
import torch
from harness import assert_same, closure_for, regression
from lbfgs_harness import Fit, rosenbrock, valley
from torch import nn
from torch.nn.functional import dropout, mse_loss

import torch_optim_cuda as toc

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("cuda_graph", [True, "reuse"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_iter": 200},
        {"max_eval": 6},
        {"history_size": 5},
        {"line_search_fn": None, "lr": 0.1},
        {"callback": lambda result: result.iterations == 3},
    ],
)
def test_graph_equals_the_eager_loop(cuda_graph, options):
    eager, graphed = (
        valley("cuda", size=6, **options),
        valley("cuda", size=6, cuda_graph=cuda_graph, **options),
    )
    for _ in range(3):
        expected, found = eager.step(), graphed.step()
        assert repr(found) == repr(expected)
        assert_same(graphed.x, eager.x)
        if found.status == "max_iter":
            assert_same(graphed.x.grad, eager.x.grad)
    assert graphed.calls <= 8


def test_after_adam_with_dropout_and_new_batches():
    results = []
    for cuda_graph in (False, True):
        model, x, y = regression("cuda", torch.float32)
        x.requires_grad_()
        closure = closure_for(model, lambda: mse_loss(model(dropout(batch, 0.1)), y))  # noqa: B023
        batch = x
        still_alive = torch.optim.Adam(model.parameters()).step(closure)
        optimizer = toc.LBFGS(model.parameters(), cuda_graph=cuda_graph)
        for step in range(3):
            batch = x if step == 0 else x.detach() + step
            optimizer.step(closure)
        results.append((still_alive, list(model.parameters()), torch.rand(1, device="cuda")))
    assert_same(results[1], results[0])


@pytest.mark.parametrize("cuda_graph", [True, "reuse"])
def test_other_closures_and_options_are_noticed(cuda_graph):
    x = nn.Parameter(torch.zeros(3, device="cuda"))
    optimizer = toc.LBFGS([x], cuda_graph=cuda_graph, history_size=2)
    for target in (1, 2):
        closure = closure_for(optimizer, lambda target=target: (x - target).cosh().sum())
        optimizer.step(closure)
        assert x.tolist() == pytest.approx([target] * 3, abs=1e-4)
    x.data = torch.zeros_like(x)
    optimizer.param_groups[0]["max_iter"] = 1
    optimizer.step(closure)
    assert optimizer.result.iterations == 1
    assert x.min() > 0


def test_reuse_captures_once():
    fit = valley("cuda", size=20, cuda_graph="reuse", history_size=5)
    for _ in range(4):
        fit.step()
    assert fit.calls == 5


def test_waits_and_memory_do_not_grow_with_the_work():
    fit = valley("cuda", size=200, cuda_graph=True, history_size=5, max_iter=64)
    fit.step()
    fit.step()
    reserved = torch.cuda.memory_reserved()
    with torch.profiler.profile() as profile:
        fit.step()
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") >= 64
    assert sum("Synchronize" in name for name in calls) < 24
    for _ in range(5):
        fit.step()
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.parametrize(
    "spoil",
    [
        lambda loss: loss.item(),
        lambda loss: loss if loss > 0 else -loss,
        lambda loss: (torch.cuda.synchronize(), loss)[1],
        lambda loss: 1.0,
    ],
)
def test_closure_that_cannot_be_captured_is_named(spoil):
    fit = Fit(rosenbrock, [-1.2, 1], "cuda", cuda_graph=True)
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        fit.optimizer.step(lambda: spoil(fit.closure()))
    assert fit.x.tolist() == [-1.2, 1]
    assert torch.rand(1, device="cuda") < 1
    assert fit.solve().loss < 1e-10


def test_an_old_graph_is_not_collected_during_a_capture():
    def function(x):
        assert gc.isenabled() != torch.cuda.is_current_stream_capturing()
        return rosenbrock(x)

    assert Fit(function, [-1.2, 1], "cuda", cuda_graph=True).solve().converged
    assert gc.isenabled()
