"""Every optimizer under DDP and FSDP2, against one process on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from harness import closure_for
from mirror_harness import SIMPLEX_MAPS
from parallel_harness import (
    OPTIMIZERS,
    assert_ranks_agree,
    assert_same_weights,
    batch,
    both_engines,
    closure_of,
    every_method,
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
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("ranks")


def compare(method, engine, device):
    reference = network(device)
    model = parallel(reference, engine, device)
    for trained in (reference, model):
        train(trained, optimizer_for(trained, method), device, range(4))
    assert_same_weights(model, reference)
    assert not torch.equal(weights(model)[0], weights(network(device))[0])
    assert_ranks_agree([tensor.tolist() for tensor in weights(model)])


@every_method
@both_engines
@on_ranks(1, 2, 3)
def test_gives_the_result_of_one_process(method, engine, device, count):
    compare(method, engine, device)


@every_method
@on_ranks(2)
def test_shards_along_other_dimensions(method, device, count):
    compare(method, "columns", device)


@every_method
@on_ranks(4)
def test_shards_with_copies(method, device, count):
    compare(method, "hsdp", device)


@pytest.mark.parametrize("method", ["adadelta", "adahessian", "mirror", "delta", "lbfgs"])
@on_ranks(3)
def test_ranks_with_problems_of_their_own_never_meet(method, device, count):
    rank, model, reference = dist.get_rank(), network(device), network(device)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(dist, "all_reduce")
        train(model, optimizer_for(model, method), device, range(rank, 2 * rank + 1))
        patch.setattr(dist, "is_initialized", lambda: False)
        train(reference, optimizer_for(reference, method), device, range(rank, 2 * rank + 1))
    assert_same_weights(model, reference, 0)


@both_engines
@pytest.mark.parametrize("method", ["adadelta", "adahessian", "mirror", "simplex", "delta"])
@on_ranks(3)
def test_a_nan_on_one_rank_leaves_the_ranks_together(method, engine, device, count):
    model = parallel(network(device), engine, device)
    optimizer = optimizer_for(model, method)
    for step in range(3):
        x, _ = own_rows(batch(device, step))
        factor = torch.nan if (step, dist.get_rank()) == (1, 1) else 1.0
        optimizer.step(closure_for(optimizer, lambda x=x, f=factor: f * model(x).square().mean()))
    assert_ranks_agree(repr([tensor.tolist() for tensor in weights(model)]))


def twins(device, shape, placement, dtype=torch.float64):
    values = torch.rand(shape, dtype=torch.float64).add_(0.1).to(device, dtype)
    sharded = distribute_tensor(values.clone(), mesh_of(device), [placement], src_data_rank=None)
    return nn.Parameter(sharded), nn.Parameter(values)


def give_gradient(sharded, plain):
    plain.grad = torch.randn(plain.shape, dtype=torch.float64).to(plain)
    sharded.grad = distribute_tensor(
        plain.grad, sharded.device_mesh, sharded.placements, src_data_rank=None
    )


SOFTMAX = (torch.log, lambda dual: dual.softmax(0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@on_ranks(3)
def test_a_simplex_across_shards(dtype, device, count):
    cases = [
        {"mirror_map": m, "simplex_dim": d, "floor": 0.01} for m in SIMPLEX_MAPS for d in (0, -1)
    ]
    for options in [*cases, {"mirror_map": SOFTMAX}]:
        pairs = [
            twins(device, shape, Shard(dim), dtype)
            for shape, dim in (((7, 5), 0), ((2,), 0), ((4, 5), 1))
        ]
        ours, reference = (
            toc.MirrorDescent(params, 0.3, momentum=0.5, **options)
            for params in zip(*pairs, strict=True)
        )
        for _ in range(3):
            for pair in pairs:
                give_gradient(*pair)
            ours.step()
            reference.step()
        for sharded, plain in pairs:
            torch.testing.assert_close(gathered(sharded), plain.detach())
            state = {name: gathered(value) for name, value in ours.state[sharded].items()}
            torch.testing.assert_close(state, reference.state[plain])


@on_ranks(3)
def test_a_start_outside_the_domain_is_refused_on_every_rank(device, count):
    values = torch.ones(6, device=device).index_fill(0, torch.tensor(5, device=device), -1)
    param = nn.Parameter(distribute_tensor(values, mesh_of(device), [Shard(0)]))
    with pytest.raises(ValueError, match="outside the domain"):
        toc.MirrorDescent([param], 0.1)


@on_ranks(2, 3)
def test_averaging_blocks_across_shards(device, count):
    shapes = [(7, 5), (2,), (6, 4), (4, 3, 6), (5, 2, 3, 3), (0, 3)]
    for average in ("kernel", None, 1, 2, 4, 6, 11, 1000):
        pairs = [
            twins(device, shape, placement)
            for shape in shapes
            for placement in (Replicate(), *map(Shard, range(len(shape))))
        ]
        ours, reference = (
            toc.AdaHessian(params, average=average) for params in zip(*pairs, strict=True)
        )
        for pair in pairs:
            give_gradient(*pair)
        hessians = [torch.randn_like(plain) for _, plain in pairs]
        ours.step(hessian=hessians)
        reference.step(hessian=hessians)
        for sharded, plain in pairs:
            name = "exp_hessian_diag_sq"
            torch.testing.assert_close(
                gathered(ours.state[sharded][name]), reference.state[plain][name]
            )


@on_ranks(2)
def test_a_gradient_that_is_a_partial_sum_is_completed(device, count):
    sharded, plain = twins(device, (5,), Replicate())
    ours, reference = toc.Adadelta([sharded]), toc.Adadelta([plain])
    for partial in (False, True, False):
        give_gradient(sharded, plain)
        if partial:
            share = plain.grad * (0.25, 0.75)[dist.get_rank()]
            sharded.grad = DTensor.from_local(share, sharded.device_mesh, [Partial()])
        ours.step()
        reference.step()
    torch.testing.assert_close(gathered(sharded), plain.detach())


@pytest.mark.parametrize("method", ["adadelta", "adahessian", "simplex", "delta", "lbfgs"])
@on_ranks(2)
def test_a_stale_backward_pass_fails(method, device, count):
    holder = nn.ParameterList([twins(device, (5,), Shard(0))[0]])
    optimizer = optimizer_for(holder, method)
    stale = holder[0].square().sum().full_tensor()
    optimizer.step(closure_for(optimizer, lambda: holder[0].pow(3).sum().full_tensor()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on_ranks(2)
def test_weights_that_are_loaded_between_steps_are_followed(device, count):
    reference = network(device)
    model = parallel(reference, "fsdp", device)
    for trained in (reference, model):
        optimizer = optimizer_for(trained, "adadelta")
        start = {name: value.clone() for name, value in trained.state_dict().items()}
        train(trained, optimizer, device, range(2))
        trained.load_state_dict(start)
        train(trained, optimizer, device, range(2))
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_compiled_step_under_fsdp(device, count):
    reference = network(device)
    model = parallel(reference, "fsdp", device)
    for trained in (reference, model):
        optimizer = optimizer_for(trained, "adadelta")
        step = optimizer.step
        if trained is model:
            step = torch.compile(step, fullgraph=True, backend="aot_eager")
        for index in range(3):
            closure_of(trained, optimizer, batch(device, index))()
            step()
    assert_same_weights(model, reference)


@both_engines
@on_ranks(2)
def test_a_large_delta_layer(engine, device, count):
    torch.manual_seed(0)
    width = 512
    layers = nn.Flatten(), nn.Linear(12, width), nn.Tanh(), toc.nn.DeltaLinear(width, width)
    reference = nn.Sequential(*layers, nn.Linear(width, 1)).to(device)
    model = parallel(reference, engine, device)
    for trained in (reference, model):
        optimizer = optimizer_for(trained, "delta", lr=1e-3, factored="always")
        train(trained, optimizer, device, range(3), torch.float32)
    assert_same_weights(model, reference, 1e-5)


@on_ranks(2)
def test_sparse_embeddings_under_ddp(device, count):
    reference = nn.Embedding(30, 4, sparse=True).to(device, torch.float64)
    model = parallel(reference, "ddp", device)
    lookups = torch.randint(30, (3, 8)).to(device)
    for trained in (reference, model):
        optimizer = toc.Adadelta(trained.parameters())
        for rows in lookups:
            own = rows if trained is reference else own_rows([rows])[0]
            optimizer.step(closure_for(optimizer, lambda m=trained, i=own: m(i).square().mean()))
    assert_same_weights(model, reference)


@pytest.mark.parametrize("method", ["adadelta", "mirror", "delta", "adahessian"])
@on_ranks(2)
def test_zero_redundancy_is_right_or_refused(method, device, count):
    reference = network(device)
    model = parallel(reference, "ddp", device)
    kind, options = OPTIMIZERS[method]
    optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **options)
    if method == "adahessian":
        with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
            train(model, optimizer, device, [0])
    else:
        train(model, optimizer, device, range(2))
        train(reference, optimizer_for(reference, method), device, range(2))
    assert_same_weights(model, reference)
