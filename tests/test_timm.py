"""timm's training loop is a script that its package lacks, so these drive the parts it calls."""

import pytest
import torch
from stack_harness import (
    ADAHESSIAN,
    FIRST_ORDER,
    ONE_WORKER,
    assert_same_model,
    batches,
    classify,
    clip_norm,
    clip_value,
    exact_loop,
    groups,
    network,
    plain_loop,
)

pytestmark = ONE_WORKER


@pytest.fixture
def timm():
    pytest.importorskip("timm.utils")
    return pytest.importorskip("timm")


def train(timm, model, optimizer, steps, mode, limit, scaler=None):
    second_order = getattr(optimizer, "is_second_order", False)
    for group in steps:
        for batch in group:
            loss, last = classify(model, batch) / len(group), batch is group[-1]
            if scaler:
                scaler(loss, optimizer, limit, mode, model.parameters(), second_order, last)
                continue
            loss.backward(create_graph=second_order)
            if last:
                timm.utils.dispatch_clip_grad(model.parameters(), limit, mode)
                optimizer.step()
        optimizer.zero_grad()


def doubles(device):
    return groups([(x.double(), y) for x, y in batches(device=device)], 3)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("mode", ["norm", "value", "agc"])
def test_exact_curvature_matches_a_plain_loop(timm, device, mode, scaled):
    model = network(device).double()
    scaler = timm.utils.NativeScaler(device) if scaled else None
    train(timm, model, ADAHESSIAN(model.parameters()), doubles(device), mode, 0.02, scaler)
    clips = {"norm": clip_norm(0.02), "value": clip_value(0.02)}
    clip = clips.get(mode, lambda params: timm.utils.adaptive_clip_grad(params, 0.02))
    expected = network(device).double()
    exact_loop(expected, doubles(device), clip)
    assert_same_model(model, expected)


def test_fp16_overflow_is_skipped(timm, device):
    model, scaler = network(device, noisy=False), timm.utils.NativeScaler(device)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**21})
    optimizer = ADAHESSIAN(model.parameters(), lr=0.01, eps=0.1)
    model.forward = torch.autocast(device, torch.float16)(model.forward)
    model.register_forward_hook(lambda _, inputs, output: output.float())
    data = batches(2, device)
    train(timm, model, optimizer, [data] * 8, "norm", 1.0, scaler)
    taken = int(optimizer.state[model[0].weight]["step"])
    assert 0 < taken < 8
    expected = network(device, noisy=False)
    exact_loop(expected, [data] * taken, clip_norm(1.0), lr=0.01, eps=0.1)
    assert_same_model(model, expected, 1e-3)


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_optimizers_match_a_plain_loop(timm, device, name):
    model, scaler = network(device).double(), timm.utils.NativeScaler(device)
    train(timm, model, FIRST_ORDER[name](model.parameters()), doubles(device), "norm", 0.5, scaler)
    expected = network(device).double()
    plain_loop(expected, FIRST_ORDER[name], doubles(device), clip=clip_norm(0.5))
    assert_same_model(model, expected)


def test_fused_attention_must_be_off(timm):
    model = timm.models.VisionTransformer(4, 2, embed_dim=8, depth=1, num_heads=1, num_classes=3)
    optimizer = ADAHESSIAN(model.parameters(), lr=0.01)
    batch = torch.randn(8, 3, 4, 4), torch.randint(3, (8,))
    with pytest.raises(RuntimeError, match="derivative"):
        train(timm, model, optimizer, [[batch]], "norm", 1.0)
    model.blocks[0].attn.fused_attn = False
    optimizer.zero_grad()
    before = classify(model, batch)
    train(timm, model, optimizer, [[batch]] * 5, "norm", 1.0)
    assert classify(model, batch) < before
