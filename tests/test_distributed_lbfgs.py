"""L-BFGS across ranks."""

import pytest
import torch
import torch.distributed as dist
from harness import closure_for
from parallel_harness import (
    assert_ranks_agree,
    assert_same_weights,
    batch,
    both_engines,
    closure_of,
    gathered,
    mesh_of,
    network,
    optimizer_for,
    own_rows,
    parallel,
    train,
    weights,
)
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import mse_loss

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("ranks")


@both_engines
@on_ranks(3)
def test_an_evaluation_costs_one_small_all_reduce(engine, device, count):
    reference = network(device)
    model = parallel(reference, engine, device)
    single, ours = (optimizer_for(m, "lbfgs", max_iter=12) for m in (reference, model))
    train(reference, single, device, [0])
    sizes, all_reduce = [], dist.all_reduce

    def counting(tensor, *args, **kwargs):
        sizes.append(tensor.numel())
        return all_reduce(tensor, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", counting)
        train(model, ours, device, [0])
    assert sizes.pop(0) == 1  # The first step also checks for clipping.
    assert len(sizes) == ours.result.evaluations == single.result.evaluations
    assert set(sizes[1:]) == {1 if engine == "ddp" else 4 * 5 + 23 + 7 * count}
    assert ours.result.loss == pytest.approx(single.result.loss)
    assert_ranks_agree(repr(ours.result))


@on_ranks(3)
def test_each_rank_keeps_only_its_share_of_the_history(device, count):
    param = nn.Parameter(distribute_tensor(torch.rand(3072), mesh_of(device), [Shard(0)]))
    optimizer = toc.LBFGS([param], history_size=4)
    optimizer.step(closure_for(optimizer, lambda: param.pow(4).sum()))
    assert [part.shape for part in optimizer.state[param]["history"]] == [(4, 2, 1024)]


@pytest.mark.parametrize(
    ("dtype", "history_dtype"),
    [
        (torch.float64, None),
        (torch.float32, None),
        (torch.float32, torch.float16),
        (torch.float64, torch.bfloat16),
    ],
)
@on_ranks(3)
def test_shards_of_very_different_scales(dtype, history_dtype, device, count):
    """A long vector, so that the passes have many blocks, and a history that wraps."""
    target = torch.logspace(-3, 2, 40_001, dtype=dtype, device=device)
    curvature = torch.rand(40_001, dtype=dtype).add_(0.05).to(device)
    results = []
    for place in (torch.clone, lambda t: distribute_tensor(t, mesh_of(device), [Shard(0)])):
        param, goal, weight = (
            nn.Parameter(place(torch.zeros_like(target))),
            place(target),
            place(curvature),
        )
        optimizer = toc.LBFGS(
            [param],
            max_iter=6,
            history_size=7,
            history_dtype=history_dtype,
            process_group=None if place is torch.clone else "auto",
        )
        closure = closure_for(
            optimizer, lambda p=param, g=goal, w=weight: (w * (p - g).square()).sum()
        )
        optimizer.step(closure)
        optimizer.step(closure)
        optimizer.param_groups[0].update(history_size=3, max_iter=2)
        optimizer.step(closure)
        results.append(gathered(param))
    tolerance = 1e-9 if (dtype, history_dtype) == (torch.float64, None) else 2e-3
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@on_ranks(3)
def test_bounds_for_each_element(device, count):
    upper = torch.arange(14.0, device=device).view(7, 2)
    for bound in (upper, distribute_tensor(upper, mesh_of(device), [Shard(0)])):
        param = nn.Parameter(distribute_tensor(torch.zeros(7, 2), mesh_of(device), [Shard(0)]))
        optimizer = toc.LBFGS([param], bounds=(torch.tensor([0.0, 1.0]), bound), max_iter=50)
        optimizer.step(closure_for(optimizer, lambda p=param: (p - 6.5).square().sum()))
        torch.testing.assert_close(gathered(param), upper.clamp(max=6.5))


@both_engines
@pytest.mark.parametrize("at", [0, 2])
@on_ranks(3)
def test_a_nan_on_one_rank(at, engine, device, count):
    reference = network(device)
    model = parallel(reference, engine, device)
    for trained in (reference, model):
        optimizer, calls = optimizer_for(trained, "lbfgs"), iter(range(1000))
        x, y = batch(device) if trained is reference else own_rows(batch(device))
        hit = trained is reference or dist.get_rank() == 1

        def loss(trained=trained, x=x, y=y, calls=calls, hit=hit):
            return mse_loss(trained(x), y) + (torch.nan if next(calls) == at and hit else 0)

        if at == 0:
            with pytest.raises(RuntimeError, match="NaN or infinite at the starting point"):
                optimizer.step(closure_for(optimizer, loss))
        optimizer.step(closure_for(optimizer, loss))
    assert_same_weights(model, reference)


@both_engines
@on_ranks(3)
def test_a_callback_on_one_rank_stops_all(engine, device, count):
    reference = network(device)
    model = parallel(reference, engine, device)
    train(reference, optimizer_for(reference, "lbfgs", max_iter=2), device, [0])
    callback = (lambda result: result.iterations == 2) if dist.get_rank() == 1 else None
    optimizer = optimizer_for(model, "lbfgs", max_iter=9, callback=callback)
    train(model, optimizer, device, [0])
    assert optimizer.result.status == "stopped_by_callback"
    assert_same_weights(model, reference)


@both_engines
@on_ranks(3)
def test_a_run_to_the_end_with_gradients_that_are_zeroed_in_place(engine, device, count):
    model = parallel(network(device, torch.float32), engine, device)
    optimizer = optimizer_for(model, "lbfgs", max_iter=500, history_size=30)
    x, y = own_rows(batch(device, dtype=torch.float32))

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = mse_loss(model(x * 0), y)
        loss.backward()
        return loss.item()

    for _ in range(2):
        optimizer.step(closure)
        assert optimizer.result.converged
    assert optimizer.result.loss == pytest.approx(batch(device)[1].var(correction=0).item())


@on_ranks(2)
def test_settings_that_cannot_be_right_are_refused(device, count):
    plain = network(device)
    sharded = parallel(plain, "fsdp", device)
    with pytest.raises(ValueError, match="process_group is needed"):
        toc.LBFGS(plain.parameters())
    with pytest.raises(TypeError, match="process_group must be"):
        toc.LBFGS(plain.parameters(), process_group="world")
    with pytest.raises(ValueError, match="sharded over 2 ranks"):
        toc.LBFGS(sharded.parameters(), process_group=None)
    with pytest.raises(ValueError, match="sharded over the same ranks"):
        toc.LBFGS([*sharded.parameters(), *plain.parameters()])
    optimizer = toc.LBFGS(sharded.parameters(), cuda_graph=True)
    with pytest.raises(ValueError, match="cuda_graph cannot be used"):
        optimizer.step(closure_of(sharded, optimizer, batch(device)))

    optimizer = toc.LBFGS(plain.parameters(), process_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="different parameters or gradients"):
        optimizer.step(closure_of(plain, optimizer, own_rows(batch(device))))
    torch.testing.assert_close(weights(plain), weights(network(device)), rtol=0, atol=0)


@both_engines
@on_ranks(3)
def test_clipping_is_an_error_on_all_ranks(engine, device, count):
    model = parallel(network(device), engine, device)
    optimizer = optimizer_for(model, "lbfgs")
    plain = closure_of(model, optimizer, batch(device))

    def closure():
        loss = plain()
        if engine == "fsdp" or dist.get_rank() == 1:  # Of shards, the norm is a collective.
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return loss

    with pytest.raises(RuntimeError, match="clips" if engine == "fsdp" else "different param"):
        optimizer.step(closure)
    assert_same_weights(model, network(device), 0)


@pytest.mark.parametrize("engine", ["by hand", "fsdp"])
@on_ranks(2)
def test_a_closure_may_average_or_scale_the_gradient(engine, device, count):
    reference = network(device)
    model = parallel(reference, engine, device) if engine == "fsdp" else network(device)
    optimizer = optimizer_for(model, "lbfgs", process_group=dist.group.WORLD)
    x, y = own_rows(batch(device))

    def closure():
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        (loss * (count if engine == "fsdp" else 1)).backward()
        for param in model.parameters():
            if engine == "by hand":
                dist.all_reduce(param.grad)
            param.grad /= count
        return loss

    optimizer.step(closure)
    train(reference, optimizer_for(reference, "lbfgs"), device, [0])
    assert_same_weights(model, reference)
