import pytest
import torch
from harness import (
    ADAHESSIAN,
    Twins,
    assert_same,
    closure_for,
    every_launcher,
    every_optimizer,
    give_gradients,
    make_params,
    regression,
    snapshot,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

import torch_optim_cuda as toc

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled_step(twins, backend):
    counter = CompileCounterWithBackend(backend)

    @torch.compile(backend=counter, fullgraph=True)
    def step(hessians):
        twins.case.step(twins.optimizer, hessians)

    return step, counter


@every_optimizer
@pytest.mark.parametrize(("tensor_lr", "graphs"), [(False, 2), (True, 1)])
@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler")
def test_fullgraph_with_a_scheduler(case, device, tensor_lr, graphs):
    params = make_params(device) + make_params(device, torch.bfloat16)
    twins = Twins(case, params, lr=0.5)
    if tensor_lr:
        twins.optimizer = case.ours(params, lr=torch.tensor(0.5, device=device))
    schedulers = [ExponentialLR(optimizer, 0.8) for optimizer in (twins.optimizer, twins.reference)]
    step, counter = compiled_step(twins, "inductor")
    for _ in range(12):
        twins.step(run=step)
        for scheduler in schedulers:
            scheduler.step()
    twins.check()
    assert counter.frame_count <= graphs


def test_scheduler_that_cycles_beta1(device):
    twins = Twins(ADAHESSIAN, make_params(device))
    schedulers = [OneCycleLR(o, 0.1, total_steps=20) for o in (twins.optimizer, twins.reference)]
    step, counter = compiled_step(twins, "aot_eager")
    for _ in range(12):
        twins.step(run=step)
        for scheduler in schedulers:
            scheduler.step()
    twins.check()
    assert counter.frame_count <= 2


@every_launcher
def test_compiled_step_notices_changes(case, device):
    twins = Twins(case, make_params(device))
    step, _ = compiled_step(twins, "aot_eager")
    for missing in [0, None, 2, None]:
        hessians = give_gradients(twins.params)
        if missing is not None:
            twins.params[missing].grad = None
        twins.step(hessians, step)
    twins.optimizer.state[twins.params[4]][case.moments[1]] = torch.ones_like(twins.params[4])
    twins.reference.state[twins.copies[4]][case.moments[1]].fill_(1)
    twins.step(run=step)
    twins.step()
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.step(run=step)
    twins.check()


@every_optimizer
def test_compiled_step_notices_a_replaced_parameter(case, device):
    twins = Twins(case, make_params(device))
    step, _ = compiled_step(twins, "aot_eager")
    twins.step(run=step)
    for optimizer, params in ((twins.optimizer, twins.params), (twins.reference, twins.copies)):
        params[1] = optimizer.param_groups[0]["params"][1] = torch.nn.Parameter(params[1] + 1)
    twins.step(run=step)
    twins.check()


@every_optimizer
def test_compiled_bound_method_bumps_versions(case, device):
    twins = Twins(case, make_params(device))
    step = torch.compile(twins.optimizer.step, backend="aot_eager", fullgraph=True)
    loss = twins.params[0].square().sum()
    twins.step(run=lambda hessians: step(hessian=hessians) if case is ADAHESSIAN else step())
    twins.check()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("update_each", [1, 2])
@pytest.mark.parametrize("whole_closure", [False, True])
def test_compiled_step_with_finite_differences(device, update_each, whole_closure):
    results = []
    for compiled in (False, True):
        model, x, y = regression(device)
        optimizer = toc.AdaHessian(model.parameters(), update_each=update_each)
        closure = closure_for(model, lambda: mse_loss(model(x), y))  # noqa: B023
        step = torch.compile(
            optimizer.step, backend="aot_eager", fullgraph=not whole_closure, disable=not compiled
        )
        for _ in range(12):
            if whole_closure:
                step(closure)
            else:
                model.zero_grad()
                optimizer.accumulate(closure)
                step()
        results.append(snapshot(optimizer))
    assert_same(results[1], results[0])


def test_functional_compiles(device):
    def arguments():
        torch.manual_seed(0)
        lists = [[torch.rand(shape).to(device) for shape in [(3, 4), (5,)]] for _ in range(4)]
        return [*lists, [torch.zeros((), device=device) for _ in range(2)]]

    eager, compiled = arguments(), arguments()
    toc.functional.adadelta(*eager, lr=0.3)
    torch.compile(toc.functional.adadelta, fullgraph=True)(*compiled, lr=0.3)
    assert_same(compiled, eager)


def test_compiled_step_on_views_of_one_buffer(device):
    flat = torch.rand(100).to(device)
    params = [torch.nn.Parameter(part) for part in flat.split([30, 50, 20])]
    twins = Twins(ADAHESSIAN, params)
    step, _ = compiled_step(twins, "inductor")
    for _ in range(2):
        twins.step(run=step)
    twins.check()
