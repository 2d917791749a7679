from functools import partial

import pytest
import torch
from stack_harness import (
    ADAHESSIAN,
    FIRST_ORDER,
    LBFGS,
    ONE_WORKER,
    assert_same_model,
    batches,
    classify,
    clip_norm,
    closure_loop,
    exact_loop,
    give_scaler,
    groups,
    halving,
    loss_fn,
    network,
    plain_loop,
    reset_accelerate,
    wide_network,
)

pytestmark = ONE_WORKER


@pytest.fixture
def start(device):
    accelerate = pytest.importorskip("accelerate")

    def start(size=1, precision=None, scaler=None):
        accelerator = accelerate.Accelerator(
            cpu=device == "cpu", gradient_accumulation_steps=size, mixed_precision=precision or "no"
        )
        if scaler:
            give_scaler(accelerator, scaler)
        return accelerator

    yield start
    reset_accelerate()


def train(accelerator, model, make, source, clip=None, epochs=1):
    """Accelerate's usual loop, with each way of giving a batch to the optimizer."""
    optimizer = make(model.parameters())
    loader = torch.utils.data.DataLoader(batches(), batch_size=None, generator=torch.Generator())
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, loader, halving(optimizer)
    )

    def closure(batch, **options):
        if source == "closure":
            optimizer.zero_grad()
        loss = classify(model, batch)
        accelerator.backward(loss, **options)
        return loss

    for batch in (batch for _ in range(epochs) for batch in loader):
        with accelerator.accumulate(model):
            if source == "accumulate":
                optimizer.optimizer.accumulate(partial(closure, batch))
            elif source != "closure":
                closure(batch, create_graph=source == "graph")
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step(partial(closure, batch) if source == "closure" else None)
            if source in ("accumulate", "backward"):
                scheduler.step()
            optimizer.zero_grad()
    return optimizer


def float32_loss(model, batch, _group):
    """Accelerate's autocast covers only the model, whose output it widens."""
    logits = model(batch[0]).float()
    with torch.autocast(logits.device.type, enabled=False):
        return loss_fn(logits, batch[1])


def plain(model, make, device, size, epochs=1, **options):
    steps = groups(batches(device=device), size) * epochs
    options |= {"divisor": size, "schedule": halving, "schedule_skipped_steps": False}
    plain_loop(model, make, steps, loss_of=float32_loss, **options)
    return model


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_accumulate_matches_a_plain_loop(start, device, precision):
    scaler, expected_scaler = (
        torch.amp.GradScaler(device, 2.0**20) if precision == "fp16" else None for _ in range(2)
    )
    model = network()
    optimizer = train(start(3, precision, scaler), model, ADAHESSIAN, "accumulate", 0.1, epochs=3)
    options = {"clip": clip_norm(0.1), "precision": precision, "scaler": expected_scaler}
    assert_same_model(model, plain(network(device), ADAHESSIAN, device, 3, 3, **options))
    assert optimizer.state[model[0].weight]["step"] in (range(1, 9) if scaler else [9])


def test_exact_curvature_matches_a_plain_loop(start, device):
    model = network().double()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    train(start(7), model, ADAHESSIAN, "graph", 0.1, epochs=2)
    expected = network(device).double()
    data = [(x.double(), y) for x, y in batches(device=device)]
    exact_loop(expected, [data] * 2, clip_norm(0.1))
    assert_same_model(model, expected)


@pytest.mark.parametrize("make", [ADAHESSIAN, LBFGS], ids=["AdaHessian", "LBFGS"])
def test_step_with_a_closure_matches_a_plain_loop(start, device, make):
    model, expected = network(noisy=False), network(device, noisy=False)
    train(start(), model, make, "closure")
    closure_loop(expected, make, batches(device=device))
    assert_same_model(model, expected)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_optimizers_match_a_plain_loop(start, device, name, precision):
    scaler, expected_scaler = (precision and torch.amp.GradScaler(device) for _ in range(2))
    make_model = network if precision else wide_network
    model = make_model(device)
    train(start(3, precision, scaler), model, FIRST_ORDER[name], "backward", 0.5)
    options = {"clip": clip_norm(0.5), "precision": precision, "scaler": expected_scaler}
    assert_same_model(model, plain(make_model(device), FIRST_ORDER[name], device, 3, **options))


@pytest.mark.parametrize("name", ["AdaHessian", "LBFGS", *FIRST_ORDER])
def test_prepare_and_checkpoints_keep_the_state(start, device, name, tmp_path):
    make = ({"AdaHessian": ADAHESSIAN, "LBFGS": LBFGS} | FIRST_ORDER)[name]
    data, accelerator = batches(6, device), start()
    model, expected = network(device, noisy=False), network(device, noisy=False)
    optimizer = make(model.parameters())
    closure_loop(model, lambda _: optimizer, data[:2])
    prepared, wrapped = accelerator.prepare(model, optimizer)
    closure_loop(prepared, lambda _: wrapped, data[2:4])
    accelerator.save_state(tmp_path)
    closure_loop(prepared, lambda _: wrapped, data)
    accelerator.load_state(tmp_path)
    closure_loop(prepared, lambda _: wrapped, data[4:])
    closure_loop(expected, make, data)
    assert_same_model(model, expected)


@pytest.mark.parametrize(
    ("make", "source", "size", "precision", "message"),
    [
        (ADAHESSIAN, "backward", 2, None, "optimizer.optimizer.accumulate"),
        (ADAHESSIAN, "closure", 2, None, "drops the closures.*optimizer.optimizer.accumulate"),
        (ADAHESSIAN, "closure", 1, "fp16", "fp16.*optimizer.optimizer.accumulate"),
        (LBFGS, "closure", 2, None, "drops the closures"),
        (LBFGS, "closure", 1, "fp16", "fp16"),
        (LBFGS, "backward", 1, None, "needs a closure"),
    ],
)
def test_what_would_be_wrong_is_refused(start, device, make, source, size, precision, message):
    model = network(device, noisy=False)
    accelerator = start(size, precision, precision and torch.amp.GradScaler(device))
    if precision:  # Without old gradients, the scaler itself raises before the step.
        accelerator.scaler.scale(classify(model, batches(1, device)[0]) / 1e4).backward()
    with pytest.raises((RuntimeError, TypeError), match=message):
        train(accelerator, model, make, source)
    assert_same_model(model, network(noisy=False), 0)
