"""A closure that clips is refused, and one whose edits keep the gradient true is taken."""

import pytest
import torch
from lbfgs_harness import TORCH_DEFAULTS, Fit, valley
from torch import nn

import torch_optim_cuda as toc
from benchmarks.bounded_problems import rosenbrock

EDITS = {
    "norm": lambda x: nn.utils.clip_grad_norm_(x, 1.0),
    "a limit that only a trial point would reach": lambda x: nn.utils.clip_grad_norm_(x, 500.0),
    "value": lambda x: nn.utils.clip_grad_value_(x, 100.0),
    "through data": lambda x: x.grad.data.clamp_(-1, 1),
    "anew": lambda x: setattr(x, "grad", x.grad.clamp(-1e-6, 1e-6)),
}


def editing(fit, edit):
    return lambda: (fit.closure(), edit(fit.x))[0]


@pytest.mark.parametrize("how", [*EDITS, "hook", "post-accumulate hook"])
def test_clipping_is_refused(device, how):
    fit = valley(device)
    if how == "hook":
        fit.x.register_hook(lambda grad: grad.clamp(-1, 1))
    elif how == "post-accumulate hook":
        fit.x.register_post_accumulate_grad_hook(lambda x: nn.utils.clip_grad_value_(x, 1.0))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="clips the gradient"):
            fit.optimizer.step(editing(fit, EDITS.get(how, id)))
    assert fit.x.tolist() == [-1.2, 1]


@pytest.mark.parametrize("max_eval", [3, 12])
def test_the_check_keeps_within_max_eval(device, max_eval):
    fit, calls = valley(device, max_eval=max_eval), []
    fit.optimizer.step(editing(fit, lambda x: calls.append(x.grad.mul_(1))))
    assert len(calls) == max_eval == fit.optimizer.state[fit.x]["func_evals"]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 1e6])
def test_a_penalty_a_loss_scale_and_a_mask_by_hand(device, penalty):
    mask = torch.tensor([1, 1, 0, 1], device=device).bool()

    def noisy(x):
        return rosenbrock(x) * (1 + torch.rand((), device=device))

    def whole(x):
        return noisy(x.where(mask, x.detach())) + penalty / 2 * x[mask].square().sum()

    start = [-1.2, 1] * 2
    ours = Fit(lambda x: 1024 * noisy(x), start, device, max_iter=3)
    expected = Fit(whole, start, device, max_iter=3)

    def closure():
        loss, x = ours.closure() / 1024, ours.x.detach()
        ours.x.grad.div_(1024).add_(x, alpha=penalty).mul_(mask)
        return loss + penalty / 2 * x[mask].square().sum()

    for step in (lambda: ours.optimizer.step(closure), expected.step):
        torch.manual_seed(0)
        step(), step()
    torch.testing.assert_close(ours.x, expected.x)


def test_a_distant_limit_is_taken(device):
    fit = valley(device, max_iter=100)
    fit.optimizer.step(editing(fit, lambda x: nn.utils.clip_grad_norm_(x, 1e4)))
    assert fit.x.tolist() == pytest.approx([1, 1], abs=1e-4)


def test_a_hook_that_only_reads_sees_no_zero(device):
    fit = valley(device, max_iter=100)
    fit.x.register_hook(lambda grad: None if grad.norm() > 0 or fit.x[0] > 0 else pytest.fail("0"))
    assert fit.step().converged


def test_float16_gradients_may_be_cleaned_of_overflow(device):
    fit = Fit(lambda x: 50 * x.square().sum(), [1.0, 2.0], device, torch.float16)
    fit.optimizer.step(editing(fit, lambda x: x.grad.nan_to_num_(0, 0, 0)))
    assert fit.x.abs().max() < 1e-3


def test_gradients_by_hand_in_inference_mode(device):
    x = torch.ones(2, device=device, requires_grad=True)

    def closure():
        x.grad = x.detach() - 3
        return x.grad.square().sum() / 2

    with torch.inference_mode():
        toc.LBFGS([x]).step(closure)
    assert x.tolist() == pytest.approx([3, 3])


def test_fixed_steps_clip_as_torchs_do(device):
    options = TORCH_DEFAULTS | {"lr": 0.01, "max_iter": 3}
    ours, expected = valley(device, **options), valley(device, kind=torch.optim.LBFGS, **options)
    for fit in (ours, expected):
        fit.optimizer.step(editing(fit, EDITS["value"]))
    torch.testing.assert_close(ours.x, expected.x)


def test_adahessian_refuses_clipping_in_a_post_accumulate_hook(device):
    fit = valley(device, kind=toc.AdaHessian)
    fit.x.register_post_accumulate_grad_hook(lambda x: nn.utils.clip_grad_value_(x, 1.0))
    with pytest.raises(RuntimeError, match="a hook clips"):
        fit.step()
    assert fit.x.tolist() == [-1.2, 1]


def test_the_check_lets_compiled_autograd_run():
    ours, expected = (Fit(torch.cosh, [1.0, 2.0], "cpu") for _ in range(2))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        ours.step()
    expected.step()
    torch.testing.assert_close(ours.x, expected.x)
