import copy

import pytest
import torch
from harness import assert_same, through_file
from lbfgs_harness import TORCH_DEFAULTS, Fit, rosenbrock, valley


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"history_size": 4, "history_dtype": torch.float16}, TORCH_DEFAULTS | {"lr": 0.1}],
    ids=str,
)
@pytest.mark.parametrize("transport", [through_file, lambda saved: saved], ids=["file", "direct"])
def test_resume_is_bit_exact(device, dtype, options, transport):
    first = valley(device, dtype, size=10, max_iter=7, **options)
    first.step()
    second = Fit(rosenbrock, first.x.detach(), device, dtype)
    second.optimizer.load_state_dict(transport(first.optimizer.state_dict()))
    for fit in (first, second):
        fit.step()
        fit.step()
    assert_same(second.x, first.x)
    assert_same(second.optimizer.state[second.x], first.optimizer.state[first.x])


@pytest.mark.parametrize("saved_again", [False, True])
def test_checkpoint_from_torch_continues_its_iterates(device, saved_again):
    theirs = valley(device, size=10, kind=torch.optim.LBFGS, lr=0.1, max_iter=8, history_size=5)
    theirs.step()
    ours = valley(device, size=10)
    ours.optimizer.load_state_dict(through_file(theirs.optimizer.state_dict()))
    if saved_again:
        ours.optimizer.load_state_dict(through_file(ours.optimizer.state_dict()))
    ours.x.data.copy_(theirs.x)  # The weights may be loaded after the optimizer.
    theirs.step()
    ours.step()
    torch.testing.assert_close(ours.x, theirs.x)
    assert ours.optimizer.state_dict()["state"][0]["n_iter"] == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 4}, "another model"),
        ({"size": 4, "kind": torch.optim.LBFGS}, "another model"),
        ({"kind": torch.optim.Adam}, "another optimizer"),
    ],
)
def test_foreign_checkpoint_changes_nothing(device, options, message):
    fit, plain, other = valley(device), valley(device), valley(device, **options)
    for each in (fit, plain, other):
        each.step()
    with pytest.raises(ValueError, match=message):
        fit.optimizer.load_state_dict(other.optimizer.state_dict())
    assert fit.step().loss == plain.step().loss


def test_checkpoint_between_a_new_group_and_its_first_step(device):
    first = valley(device, max_iter=3)
    torch.optim.lr_scheduler.StepLR(first.optimizer, 5)  # It marks only the first group.
    first.step()
    second = Fit(rosenbrock, first.x.detach(), device, first.x.dtype)
    for fit in (first, second):
        fit.optimizer.add_param_group({"params": [torch.ones_like(fit.x, requires_grad=True)]})
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert second.step().loss == first.step().loss


def test_deepcopy_continues_bit_for_bit(device):
    fit = valley(device, size=6)
    fit.step()
    twin = copy.deepcopy(fit)
    assert fit.step().loss == twin.step().loss
    assert_same(twin.x, fit.x)
