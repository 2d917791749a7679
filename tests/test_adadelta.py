import inspect

import pytest
import torch
from harness import assert_same
from torch import nn

import torch_optim_cuda as toc


@pytest.mark.parametrize(
    ("dtype", "start", "grad", "steps", "options", "expected"),
    [
        (torch.bfloat16, 4, 1, 100, {}, 3.594),
        (torch.float16, 0, 1000, 50, {}, -0.1869),
        (torch.float16, 1, 0, 1, {"eps": 1e-8}, 1),
    ],
)
def test_16_bit_weights_that_torch_gets_wrong(device, dtype, start, grad, steps, options, expected):
    param = nn.Parameter(torch.full((1,), start, dtype=dtype, device=device))
    optimizer = toc.Adadelta([param], **options)
    param.grad = torch.full_like(param, grad)
    for _ in range(steps):
        optimizer.step()
    assert param.item() == pytest.approx(expected, rel=5e-4)
    assert all(value.isfinite().all() for value in optimizer.state[param].values())


def test_arguments_and_groups_are_torchs():
    def arguments(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    extra = ("sparse_decay", inspect.Parameter.KEYWORD_ONLY, "exact")
    assert arguments(toc.Adadelta) == [*arguments(torch.optim.Adadelta), extra]
    named = list(nn.Linear(2, 2).named_parameters())
    saved = toc.Adadelta(named).state_dict()
    assert saved["param_groups"][0].pop("sparse_decay") == "exact"
    del saved["format_version"]
    assert saved == torch.optim.Adadelta(named).state_dict()


def test_closure_runs_with_gradients_enabled(device):
    param = nn.Parameter(torch.ones(2, device=device))

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert toc.Adadelta([param]).step(closure) == 2
    assert (param < 1).all()


def test_infinite_mask_weight_stays_infinite(device):
    param = nn.Parameter(torch.tensor([-float("inf"), 1], device=device))
    param.grad = torch.tensor([0.0, 1.0], device=device)
    toc.Adadelta([param]).step()
    assert param[0] == -float("inf")


def test_differentiable_step_gives_torchs_hypergradient(device):
    results = []
    for kind in (torch.optim.Adadelta, toc.Adadelta):
        grad = torch.tensor([0.5, -2.0], dtype=torch.float64, device=device, requires_grad=True)
        param = torch.ones_like(grad, requires_grad=True).clone()
        param.grad = grad
        optimizer = kind([param], eps=0.1, differentiable=True)
        optimizer.step()
        results.append((param.detach(), torch.autograd.grad(param.sum(), grad)))
    assert_same(results[1], results[0])


def test_lazy_module_can_be_given_before_it_has_weights(device):
    model = nn.LazyLinear(2, device=device)
    optimizer = toc.Adadelta([*model.parameters(), *nn.LazyLinear(2).parameters()])
    model(torch.ones(1, 3, device=device)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["square_avg"].shape == (2, 3)
