"""A small network, its batches, and the plain loop that every training library must match."""

from functools import partial

import pytest
import torch
from harness import closure_for
from torch import nn

import torch_optim_cuda as toc

# The libraries take seconds to import, so one worker runs all of their tests.
ONE_WORKER = pytest.mark.xdist_group("stacks")

ADAHESSIAN = partial(toc.AdaHessian, lr=0.05)
LBFGS = partial(toc.LBFGS, max_iter=3, bounds=(-1.0, None))
FIRST_ORDER = {
    "Adadelta": toc.Adadelta,
    "MirrorDescent": partial(toc.MirrorDescent, lr=0.1, mirror_map="p_norm", p=1.5, momentum=0.5),
    "DeltaRule": partial(toc.DeltaRule, lr=0.01),
}
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}

loss_fn = nn.functional.cross_entropy


def network(device="cpu", *, noisy=True):
    torch.manual_seed(1)
    middle = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if noisy else []
    layers = nn.Linear(6, 16, bias=not noisy), *middle, nn.Tanh(), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(device)


def wide_network(device="cpu"):
    """Its middle layer is large enough for DeltaRule's factored gradient."""
    torch.manual_seed(1)
    width = 512 if device == "cpu" else 2048
    layers = nn.Linear(6, width), toc.nn.DeltaLinear(width, width), nn.Linear(width, 3)
    return nn.Sequential(*layers).to(device)


def batches(count=7, device="cpu"):
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(count, 8, 6, generator=generator).to(device)
    return list(zip(x, x[..., :3].argmax(-1), strict=True))


def groups(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def clip_norm(limit):
    return lambda params: nn.utils.clip_grad_norm_(params, limit)


def clip_value(limit):
    return lambda params: nn.utils.clip_grad_value_(params, limit)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def classify(model, batch, _group=None):
    return loss_fn(model(batch[0]), batch[1])


def plain_loop(
    model,
    make_optimizer,
    steps,
    *,
    loss_of=classify,
    divisor=None,
    clip=None,
    schedule=None,
    precision=None,
    scaler=None,
    schedule_skipped_steps=True,
):
    """Takes a step for each group of batches. Returns the optimizer and each batch's loss."""
    device = next(model.parameters()).device.type
    optimizer = make_optimizer(model.parameters())
    scheduler = schedule and schedule(optimizer)
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    losses = []

    def closure(batch, group):
        with torch.autocast(device, AUTOCAST.get(precision), enabled=precision is not None):
            loss = loss_of(model, batch, group)
        scaler.scale(loss / (divisor or len(group))).backward()
        return loss

    for group in steps:
        optimizer.zero_grad()
        for batch in group:
            run = partial(closure, batch, group)
            loss = optimizer.accumulate(run) if hasattr(optimizer, "accumulate") else run()
            losses.append(loss.item())
        scaler.unscale_(optimizer)
        if clip:
            clip(list(model.parameters()))
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if scheduler and (schedule_skipped_steps or scaler.get_scale() >= scale):
            scheduler.step()
    return optimizer, losses


def closure_loop(model, make_optimizer, data):
    optimizer = make_optimizer(model.parameters())
    for batch in data:
        optimizer.step(closure_for(optimizer, partial(classify, model, batch)))


def exact_loop(model, steps, clip=None, **options):
    """AdaHessian with one backward pass over each whole group."""
    optimizer = ADAHESSIAN(model.parameters(), **options)
    for group in steps:
        optimizer.zero_grad()
        (sum(classify(model, batch) for batch in group) / len(group)).backward(create_graph=True)
        if clip:
            clip(list(model.parameters()))
        optimizer.step()


def reset_accelerate():
    """It keeps its settings in singletons."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def give_scaler(accelerator, scaler):
    """Accelerate would make none on the CPU."""
    accelerator.scaler, accelerator.native_amp = scaler, True


def assert_same_model(model, reference, tolerance=1e-6):
    """Buffers too, so batch norm must have seen each batch once."""
    torch.testing.assert_close(
        dict(model.state_dict()),
        dict(reference.state_dict()),
        rtol=tolerance,
        atol=tolerance,
        check_device=False,
    )
