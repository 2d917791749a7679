"""AdaHessian's finite differences under DDP and FSDP2."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from harness import closure_for
from parallel_harness import (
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
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.mark.parametrize("dim", [0, 1])
@on_ranks(3)
def test_the_probe_follows_the_position_in_the_whole(dim, device, count):
    plain = nn.Parameter(torch.randn(7, 301, dtype=torch.float64).to(device))
    sharded = nn.Parameter(distribute_tensor(plain.detach(), mesh_of(device), [Shard(dim)]))
    ours, expected = (
        toc.hessian_diagonal(lambda p=p: gathered_loss(p).backward(), [p], seed=3)[0]
        for p in (sharded, plain)
    )
    assert ours.placements == sharded.placements
    torch.testing.assert_close(gathered(ours), expected)


def gathered_loss(param):
    return (param.full_tensor() if hasattr(param, "full_tensor") else param).sum().square()


@pytest.mark.parametrize("update_each", [1, 2])
@pytest.mark.parametrize("how", ["ddp", "no_sync", "no_sync inside", "compiled", "views", "fsdp"])
@on_ranks(2)
def test_micro_batches_with_clipping(how, update_each, device, count):
    reference = network(device)
    options = {"gradient_as_bucket_view": True} if how == "views" else {}
    wrapper = parallel(reference, "fsdp" if how == "fsdp" else "ddp", device, **options)
    model = torch.compile(wrapper, backend="eager") if how == "compiled" else wrapper
    ours, single = (
        optimizer_for(m, "adahessian", update_each=update_each) for m in (wrapper, reference)
    )
    for step in range(3):
        data = batch(device, step)
        single.zero_grad()
        single.accumulate(closure_of(reference, single, data))
        ours.zero_grad()
        for index, (x, y) in enumerate(zip(*(t.chunk(3) for t in own_rows(data)), strict=True)):
            context = nullcontext if index == 2 or how in ("ddp", "fsdp") else wrapper.no_sync
            inner, outer = (context, nullcontext)[
                :: 1 if how in ("no_sync inside", "compiled") else -1
            ]

            def closure(x=x, y=y, inner=inner):
                with inner():
                    loss = mse_loss(model(x), y) / 3
                    loss.backward()
                return loss

            with outer():
                ours.accumulate(closure)
        for trained, optimizer in ((reference, single), (wrapper, ours)):
            nn.utils.clip_grad_norm_(trained.parameters(), 0.1)
            optimizer.step()
    assert_same_weights(wrapper, reference)


@pytest.mark.parametrize("ignored", [False, True])
@on_ranks(2)
def test_fsdp_without_gradient_sync_is_refused(ignored, device, count):
    model = network(device)
    fully_shard(model, mesh=mesh_of(device), ignored_params={model[5].bias} if ignored else None)
    optimizer = optimizer_for(model, "adahessian")
    for step in range(3):  # Also where no audit is due.
        train(model, optimizer, device, [step])
    model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError, match="gradient sync"):
        optimizer.accumulate(closure_of(model, optimizer, batch(device)))


@pytest.mark.parametrize("how", ["policy", "autocast", "ddp"])
@on_ranks(3)
def test_mixed_precision_gets_a_step_that_it_can_see(how, device, count):
    """Around 64, bfloat16 is blind to the default δ."""
    layers = nn.Identity(), nn.Identity(), nn.Identity(), nn.Linear(1, 2, bias=False)
    plain = nn.Sequential(*layers).to(device)
    plain[3].weight.data = torch.tensor([[67.0], [-93.0]], device=device)
    options = (
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        if how == "policy"
        else {}
    )
    model = parallel(plain, "ddp" if how == "ddp" else "fsdp", device, **options)
    x = torch.full((1, 1), 1.0, device=device)

    def closure():
        with torch.autocast(device, torch.bfloat16, enabled=how != "policy"):
            loss = 1.5 * model(x).float().square().sum()
        loss.backward()
        return loss

    (found,) = toc.hessian_diagonal(closure, model.parameters(), seed=0)
    torch.testing.assert_close(
        gathered(found), torch.full_like(x, 3).expand(2, 1), rtol=0.2, atol=0
    )


@both_engines
@on_ranks(3)
def test_a_scaler_changes_nothing_and_an_overflow_skips_on_every_rank(engine, device, count):
    reference = network(device, torch.float32)
    model = parallel(reference, engine, device)
    train(reference, optimizer_for(reference, "adahessian", eps=0.1), device, [0, 2], torch.float32)
    scaler = torch.amp.GradScaler(device)
    optimizer = optimizer_for(model, "adahessian", eps=0.1)
    for step in range(3):
        x, y = own_rows(batch(device, step, torch.float32))
        factors = iter([torch.inf if (step, dist.get_rank()) == (1, 1) else 1.0])

        def closure(x=x, y=y, factors=factors):
            loss = mse_loss(model(x), y)
            scaler.scale(loss * next(factors, 1.0)).backward()  # Only the perturbed pass overflows.
            return loss

        optimizer.zero_grad()
        optimizer.accumulate(closure)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same_weights(model, reference, 2e-3)


@both_engines
@pytest.mark.parametrize("fault", ["clips", "draws", "leaves the domain"])
@on_ranks(3)
def test_a_fault_on_one_rank_is_an_error_on_all(fault, engine, device, count):
    model = parallel(network(device), engine, device)
    optimizer, before = optimizer_for(model, "adahessian"), weights(model)
    x, y = own_rows(batch(device))
    faulty, generator, calls = dist.get_rank() == 1, torch.Generator().manual_seed(0), []

    def closure():
        noise = torch.randn(y.shape, generator=generator).to(y) * (faulty and fault == "draws")
        loss = mse_loss(model(x), y + noise)
        loss.backward()
        if faulty and fault == "clips":
            next(model.parameters()).grad.mul_(0.5)
        calls.append(None)
        return (
            loss * torch.nan
            if faulty and fault == "leaves the domain" and len(calls) == 1
            else loss
        )

    message = {"clips": "changed the gradient", "draws": "new batch"}.get(fault, "left its domain")
    with pytest.raises(RuntimeError, match=message):
        optimizer.step(closure)
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@on_ranks(2)
def test_a_closure_that_averages_by_itself(device, count):
    model, reference = network(device), network(device)
    train(reference, optimizer_for(reference, "adahessian"), device, range(3))
    optimizer = optimizer_for(model, "adahessian")
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
    for step in range(3):
        x, y = own_rows(batch(device, step))
        optimizer.step(closure_for(optimizer, lambda x=x, y=y: mse_loss(model(x), y) / count))
    assert_same_weights(model, reference)


@on_ranks(2)
def test_ranks_that_are_seeded_apart_still_need_one_probe(device, count):
    model = parallel(nn.Linear(1, 40, bias=False).to(device, torch.float64), "ddp", device)
    torch.manual_seed(dist.get_rank())
    closure = closure_for(model, lambda: model(model.module.weight.new_ones(1)).square().sum())
    (found,) = toc.hessian_diagonal(closure, model.parameters())
    torch.testing.assert_close(found, torch.full_like(found, 2))
    with pytest.raises(RuntimeError, match="different probes"):
        toc.AdaHessian(model.parameters(), seed=dist.get_rank()).step(closure)


def accumulate_rows(model, optimizer, data):
    optimizer.zero_grad()
    for rows in zip(*(tensor.chunk(2) for tensor in data), strict=True):
        optimizer.accumulate(closure_of(model, optimizer, rows))
    optimizer.step()


@pytest.mark.parametrize("steps_in_cycle", [0, 1])
@on_ranks(2)
def test_bucket_views_do_not_overwrite_the_first_micro_batch(steps_in_cycle, device, count):
    reference = network(device)
    model = parallel(reference, "ddp", device, gradient_as_bucket_view=True)
    for trained in (reference, model):
        optimizer = optimizer_for(trained, "adahessian", update_each=2)
        saved = optimizer.state_dict()
        saved["param_groups"][0]["steps_in_cycle"] = steps_in_cycle
        optimizer.load_state_dict(saved)
        if steps_in_cycle:  # As after a warm-up, DDP's buckets have settled.
            for _ in range(2):
                closure_of(trained, optimizer, batch(device))()
        for step in range(2):
            accumulate_rows(trained, optimizer, batch(device, step))
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_static_graph(device, count):
    reference = network(device)
    model = parallel(reference, "ddp", device, static_graph=True)
    for trained in (reference, model):
        train(trained, optimizer_for(trained, "adahessian"), device, range(2))
    assert_same_weights(model, reference)


@on_ranks(2)
def test_micro_batches_under_tensor_parallelism(device, count):
    """The convolution's parameters stay plain."""
    reference, model = network(device), network(device)
    for layers in (reference, model):
        torch.manual_seed(2)
        layers[3], layers[5] = nn.Linear(20, 8), nn.Linear(8, 1)
        layers.to(device, torch.float64)
    parallelize_module(model, mesh_of(device), {"3": ColwiseParallel(), "5": RowwiseParallel()})
    for trained in (reference, model):
        optimizer = optimizer_for(trained, "adahessian-blocks")
        for step in range(2):
            accumulate_rows(trained, optimizer, batch(device, step))
    assert_same_weights(model, reference)


@on_ranks(2)
def test_one_rank_alone_measures_the_module_inside_ddp(device, count):
    reference = network(device)
    model, (x, y) = parallel(reference, "ddp", device), batch(device)
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(dist, "all_reduce")
            found = toc.hessian_diagonal(
                lambda: mse_loss(model.module(x), y).backward(), model.parameters(), seed=0
            )
        expected = toc.hessian_diagonal(
            lambda: mse_loss(reference(x), y).backward(), reference.parameters(), seed=0
        )
        torch.testing.assert_close(found, expected)


class Experts(nn.ModuleList):
    def forward(self, x, choice):
        return self[choice % 4](x.flatten(1)).tanh()


@pytest.mark.parametrize("update_each", [1, 2])
@on_ranks(2)
def test_parameters_that_only_some_micro_batches_use(update_each, device, count):
    reference = Experts(nn.Linear(12, 1) for _ in range(4)).to(device, torch.float64)
    model = parallel(reference, "ddp", device, find_unused_parameters=True)
    for trained, shares in ((reference, (0, 1)), (model, [dist.get_rank()])):
        optimizer = optimizer_for(trained, "adahessian", update_each=update_each, weight_decay=0.1)
        for index in range(6):
            x, y = (tensor.chunk(2) for tensor in batch(device, index))

            def loss(trained=trained, shares=shares, x=x, y=y, index=index):
                return sum(mse_loss(trained(x[i], index + i), y[i]) for i in shares) / len(shares)

            with nullcontext() if index % 2 else model.no_sync():
                optimizer.accumulate(closure_for(optimizer, loss))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_no_sync_needs_to_see_the_model(device, count):
    reference = network(device)
    model = parallel(reference, "ddp", device)
    compiled = torch.compile(lambda x, y: mse_loss(model(x), y), backend="eager")

    def accumulate(optimizer, step):
        optimizer.accumulate(
            closure_for(optimizer, lambda: compiled(*own_rows(batch(device, step))))
        )

    with pytest.raises(RuntimeError, match=r"buffers=\[model\]"), model.no_sync():
        accumulate(optimizer_for(model, "adahessian"), 0)
    ours, single = (optimizer_for(m, "adahessian", buffers=[m]) for m in (model, reference))
    for step in range(2):
        single.accumulate(closure_of(reference, single, batch(device, step)))
        with nullcontext() if step else model.no_sync():
            accumulate(ours, step)
    ours.step()
    single.step()
    assert_same_weights(model, reference)
