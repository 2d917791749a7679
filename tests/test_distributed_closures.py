"""What AdaHessian and L-BFGS, which run the closure again, both need of DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from harness import closure_for
from parallel_harness import (
    assert_same_weights,
    batch,
    closure_of,
    network,
    optimizer_for,
    own_rows,
    parallel,
    train,
)
from ranks import on_ranks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.functional import mse_loss

pytestmark = pytest.mark.xdist_group("ranks")
both_methods = pytest.mark.parametrize("method", ["adahessian", "lbfgs"])


@both_methods
@pytest.mark.parametrize("how", ["one module", "all-reduce", "reduce_dtype", "earlier"])
@on_ranks(2)
def test_gradients_that_fsdp_holds_back_are_refused_and_dropped(how, method, device, count):
    policy = MixedPrecisionPolicy(torch.float32, torch.float64)
    options = {"mp_policy": policy} if how == "reduce_dtype" else {}
    engine = "hsdp" if how == "all-reduce" else "fsdp"
    model, untroubled = (parallel(network(device), engine, device, **options) for _ in range(2))
    optimizer = optimizer_for(model, method)
    closure = closure_of(model, optimizer, batch(device))
    if how == "all-reduce":
        model[3].set_requires_all_reduce(False)
    else:
        model[3].set_requires_gradient_sync(False)
    if how == "earlier":
        closure()
        model.set_requires_gradient_sync(True)
    with pytest.raises(RuntimeError, match="FSDP2 held gradients back"):
        optimizer.step(closure)
    model.set_requires_gradient_sync(True)
    optimizer.step(closure)
    train(untroubled, optimizer_for(untroubled, method), device, [0])
    assert_same_weights(model, untroubled)


@both_methods
@on_ranks(2)
def test_a_closure_may_sync_only_its_last_backward(method, device, count):
    reference = network(device)
    model = parallel(reference, "fsdp", device)
    optimizer = optimizer_for(model, method)

    def closure():
        optimizer.zero_grad()
        total = 0
        for last, (x, y) in enumerate(
            zip(*(t.chunk(2) for t in own_rows(batch(device))), strict=True)
        ):
            model.set_requires_gradient_sync(bool(last))
            loss = mse_loss(model(x), y) / 2
            loss.backward()
            total += loss.detach()
        model.set_requires_gradient_sync(False)
        return total

    optimizer.step(closure)
    train(reference, optimizer_for(reference, method), device, [0])
    assert_same_weights(model, reference)


@both_methods
@on_ranks(2)
def test_weights_that_fsdp_has_left_gathered_are_not_used(method, device, count):
    reference = network(device)
    model = parallel(reference, "fsdp", device)
    for trained in (reference, model):

        def validate(_=None, trained=trained):
            with torch.no_grad():
                trained(batch(device)[0])

        hidden = [trained]  # So that only running the closure shows the module.
        optimizer = optimizer_for(
            trained, method, **{"callback": validate} if method == "lbfgs" else {}
        )
        for step in range(3):
            validate()
            x, y = batch(device, step) if trained is reference else own_rows(batch(device, step))
            optimizer.step(closure_for(optimizer, lambda x=x, y=y, h=hidden: mse_loss(h[0](x), y)))
    assert_same_weights(model, reference)


@both_methods
@pytest.mark.parametrize("how", ["setting", "metric"])
@on_ranks(2)
def test_a_closure_that_leaves_weights_gathered(how, method, device, count):
    reference = network(device)
    model = parallel(reference, "fsdp", device)
    model.set_reshard_after_backward(how != "setting")
    x, outputs = batch(device)[0], []
    for trained in (reference, model):
        optimizer = optimizer_for(trained, method)
        train_once = closure_of(trained, optimizer, batch(device))

        def closure(trained=trained, train_once=train_once):
            loss = train_once()
            if how == "metric":
                with torch.no_grad():
                    trained(x)
            return loss

        for _ in range(2):
            optimizer.step(closure)
        with torch.no_grad():
            outputs.append(trained(x))
    torch.testing.assert_close(*outputs)
    assert_same_weights(model, reference)


@both_methods
@on_ranks(2)
def test_join_must_stop_all_ranks_together(method, device, count):
    reference = network(device)
    model = parallel(reference, "ddp", device)
    optimizer, steps = optimizer_for(model, method), range(2 + dist.get_rank())
    with pytest.raises(RuntimeError, match="under DDP's Join"), model.join():
        train(model, optimizer, device, steps)
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        train(model, optimizer, device, steps)
    train(reference, optimizer_for(reference, method), device, range(2))
    assert_same_weights(model, reference)


@both_methods
@on_ranks(2)
def test_low_rank_gradients_are_refused(method, device, count):
    model = parallel(network(device), "ddp", device)
    model.register_comm_hook(PowerSGDState(None), powerSGD_hook)
    with pytest.raises(RuntimeError, match="PowerSGD"):
        train(model, optimizer_for(model, method), device, [0])
