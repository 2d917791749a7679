"""Adadelta with sparse gradients. The exact mode must equal torch's with dense ones."""

import pytest
import torch
from harness import ADADELTA, DTYPES, assert_same, make_params, random_like, snapshot, through_file
from hypothesis import given
from hypothesis import strategies as st
from references import wide
from sparse_harness import TABLES, SparseTwins, densified, give, make_twins, sparse_gradient
from torch import nn

import torch_optim_cuda as toc


@pytest.mark.parametrize("variant", [*ADADELTA.variants, {"rho": 1.0}], ids=str)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
def test_equals_dense(device, dtype, variant):
    twins = make_twins(device, dtype, **variant)
    twins.train(12)
    twins.check()


class Bags(nn.Module):
    def __init__(self, sparse, mode):
        super().__init__()
        self.words = nn.Embedding(30, 4, padding_idx=2, sparse=sparse)
        self.bags = nn.EmbeddingBag(40, 4, mode=mode, padding_idx=0, sparse=sparse)
        self.head = nn.Linear(4, 1)

    def forward(self, tokens):
        features = self.words(tokens).sum(1) * self.bags(tokens) + self.words(tokens[:, 0])
        return (self.head(features) - 1).square().mean()


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("weight_decay", [0, 0.01])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_loop_with_accumulation_scaler_and_scheduler(
    device, mode, weight_decay, set_to_none
):
    results = []
    for kind, sparse in ((torch.optim.Adadelta, False), (toc.Adadelta, True)):
        torch.manual_seed(0)
        model = Bags(sparse, mode).to(device, torch.float64)
        optimizer = kind(model.parameters(), weight_decay=weight_decay)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler(device, init_scale=256)
        for step in range(10):
            optimizer.zero_grad(set_to_none)
            for tokens in torch.randint(30, (2, 3, 4)).to(device):
                overflow = float("inf") if step == 4 else 1
                scaler.scale(model(tokens) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        assert model.words.weight.grad.is_sparse == sparse
        assert scaler.get_scale() == 128
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(results[1], results[0], rtol=1e-11, atol=1e-15, check_device=False)


@given(
    st.lists(
        st.sampled_from(["sparse"] * 4 + ["empty", "elements", "dense", "none"])
        | st.fixed_dictionaries({"rho": st.sampled_from([0.0, 0.5, 0.99, 1.0])})
        | st.fixed_dictionaries({"weight_decay": st.sampled_from([0.0, 0.1])})
        | st.sampled_from([torch.optim.Adadelta, toc.Adadelta]),
        min_size=6,
        max_size=16,
    )
)
def test_any_history_equals_dense(device, history):
    """Kinds of gradient, changed options, and checkpoints that pass through either class."""
    torch.manual_seed(0)
    twins = make_twins(device, torch.float64, TABLES[:2])
    for event in history:
        if isinstance(event, str):
            give(twins, event)
            twins.step()
        elif isinstance(event, dict):
            twins.set_options(**event)
        else:
            other = event(twins.params)
            other.load_state_dict(through_file(twins.optimizer.state_dict()))
            twins.optimizer = toc.Adadelta(twins.params)
            twins.optimizer.load_state_dict(other.state_dict())
    twins.check()


def test_sparse_dense_and_missing_gradients_in_one_group(device):
    twins = make_twins(device, shapes=[(9, 4)] * 3)
    for step in range(9):
        twins.give_gradients(2)
        twins.params[step % 3].grad = random_like(twins.params[0])
        twins.params[step // 3].grad = None
        twins.step()
    twins.check()


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_lazy_rows_are_optimizers_of_their_own(device, weight_decay):
    (table,) = make_params(device, torch.float64, [(12, 5)])
    rows = [row.clone().requires_grad_() for row in wide(table)]
    optimizer = toc.Adadelta([table], weight_decay=weight_decay, sparse_decay="lazy")
    reference = torch.optim.Adadelta(rows, weight_decay=weight_decay)
    for indices in torch.randint(12, (10, 4)):
        table.grad = sparse_gradient(table, indices)
        for index, grad in enumerate(densified(table.grad)):
            rows[index].grad = grad if index in indices else None
        optimizer.step()
        reference.step()
    torch.testing.assert_close(wide(table), torch.stack(rows).detach(), rtol=1e-12, atol=0)
    assert optimizer.state[table].keys() == {"step", "square_avg", "acc_delta"}


def test_switch_to_lazy_keeps_the_decay_so_far(device):
    twins = make_twins(device)
    twins.train(5)
    twins.optimizer.param_groups[0]["sparse_decay"] = "lazy"
    for param in twins.params:
        param.grad = sparse_gradient(param, range(len(param)))
    twins.step()
    twins.check()


def test_decay_goes_on_where_a_float32_step_count_stops(device):
    twins = make_twins(device)
    twins.train(1)
    for optimizer in (twins.optimizer, twins.reference):
        for entry in optimizer.state.values():
            entry["step"].fill_(2**24)
    twins.train(6)
    twins.check()


def test_row_that_overflowed_long_ago_stays_as_in_a_dense_step(device):
    (table,) = make_params(device, shapes=[(2, 4)])
    optimizer = toc.Adadelta([table], rho=1e-30)
    before = table.detach().clone()
    for row, size in ((0, 1e30), (1, 1), (1, 1), (0, 1)):
        table.grad = sparse_gradient(table, [row], table.new_full((1, 4), size))
        optimizer.step()
    assert_same(table.detach()[0], before[0])


def test_float16_duplicates_are_summed_in_float32(device):
    twins = make_twins(device, torch.float16, [(3, 4)])
    (table,) = twins.params
    table.grad = sparse_gradient(table, [1] * 5, table.new_full((5, 4), 60000))
    twins.step()
    twins.check()


@pytest.mark.parametrize(
    "make",
    [
        lambda memory: memory.view(12, 20).T,
        lambda memory: memory.view(20, 12)[::2, 1:9],
        lambda memory: memory.view(20, 12)[:, ::3],
        lambda memory: memory.view(10, 4, 6).transpose(1, 2),
    ],
)
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_table_and_gradient_with_strides(device, make, weight_decay):
    table = nn.Parameter(make(torch.randn(240, device=device)))
    twins = SparseTwins([table], weight_decay=weight_decay)
    for _ in range(3):
        transposed = random_like(table.new_empty(*table.shape[:0:-1], 5))
        transposed = transposed.permute(*reversed(range(table.dim())))
        for values in (transposed, table.new_ones(()).expand_as(transposed)):
            table.grad = sparse_gradient(table, torch.randint(len(table), (5,)), values)
            twins.step()
    twins.check()


def test_only_the_log_is_added_to_the_state(device):
    twins = make_twins(device, shapes=[(1000, 4)])
    twins.train(2)
    assert twins.optimizer.state[twins.params[0]]["decay_log"].nbytes == 8 * 1002


def test_gradient_is_left_alone_and_stale_backward_is_refused(device):
    twins = make_twins(device)
    twins.give_gradients()
    grad = twins.params[0].grad
    before = grad._indices().clone(), grad._values().clone()
    loss = twins.params[0].square().sum()
    twins.step()
    assert twins.params[0].grad is grad
    assert_same((grad._indices(), grad._values()), before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_step_breaks_the_graph_for_tables(device):
    twins = make_twins(device, shapes=TABLES[:2])
    step = torch.compile(twins.optimizer.step, backend="aot_eager")
    for kind in ("dense", "sparse", "sparse", "dense", "sparse", "dense"):
        give(twins, kind)
        twins.step(step)
    twins.check()


@pytest.mark.cuda
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_cuda_graph_follows_indices_and_learning_rate(weight_decay):
    twins = make_twins("cuda", shapes=[(5000, 8), (9, 3)], weight_decay=weight_decay)
    lr = twins.optimizer.param_groups[0]["lr"] = torch.ones((), device="cuda")
    twins.train(1, lookups=6000)
    grads = [param.grad for param in twins.params]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twins.optimizer.step()
    for step in range(6):
        twins.reference.param_groups[0]["lr"] = lr.mul_(0.5).item()
        for param, grad in zip(twins.params, grads, strict=True):
            grad._indices().random_(len(param))
            param.grad = grad
        twins.step(graph.replay)
        if step == 1:
            twins.check()
        if step == 3:
            give(twins, "dense")
            twins.step()
    twins.check()


@pytest.mark.cuda
def test_log_is_not_created_during_a_capture():
    twins = make_twins("cuda")
    give(twins, "dense")
    twins.step()
    twins.give_gradients()
    refusal = pytest.raises(RuntimeError, match="one step with a sparse gradient before")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        twins.optimizer.step()


@pytest.mark.cuda
def test_step_neither_waits_nor_takes_memory_that_follows_the_table():
    (table,) = make_params("cuda", shapes=[(10**6, 16)])
    table.grad = sparse_gradient(table, torch.randint(10**6, (10**4,)))
    optimizer = toc.Adadelta([table], weight_decay=0.1)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(10**9)
    asleep = torch.cuda.current_stream().record_event()
    optimizer.step()
    assert not asleep.query()
    assert torch.cuda.max_memory_allocated() - before < table.grad._values().nbytes


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("spoiled", [0, 2, 3])
@pytest.mark.parametrize("index", [9, -2])
def test_index_out_of_range_changes_nothing_on_the_cpu(earlier_steps, spoiled, index):
    twins = make_twins("cpu", shapes=[(9, 4)] * 4)
    twins.optimizer = toc.Adadelta([{"params": twins.params[:3]}, {"params": twins.params[3:]}])
    twins.train(earlier_steps)
    twins.give_gradients()
    twins.params[1].grad = random_like(twins.params[1])
    twins.params[spoiled].grad = sparse_gradient(twins.params[spoiled], [0, index])
    before = snapshot(twins.optimizer)
    message = f"parameter {spoiled}.* index {index} at position 1.* out of range .* 9 rows"
    with pytest.raises(RuntimeError, match=message):
        twins.optimizer.step()
    assert_same(snapshot(twins.optimizer), before)


@pytest.mark.cuda
def test_index_out_of_range_is_raised_by_the_next_step_on_cuda():
    twins = make_twins("cuda", shapes=[(9, 4)] * 2)
    twins.train(2)
    dense, table = twins.params
    dense.grad, table.grad = None, sparse_gradient(table, [0, 9])
    twins.optimizer.step()
    torch.cuda.synchronize()
    dense.grad, table.grad = random_like(dense), sparse_gradient(table, [0, 1])
    with pytest.raises(RuntimeError, match=r"index 9 at position 1.* earlier sparse step"):
        twins.optimizer.step()
    twins.train(2)
    twins.check()


def test_gradient_of_another_table_changes_nothing(device):
    twins = make_twins(device, shapes=[(9, 4)] * 2)
    twins.train(2)
    before = snapshot(twins.optimizer)
    twins.params[1].grad.sparse_resize_((12, 4), 1, 1)
    with pytest.raises(ValueError, match=r"gradient of parameter 1 has shape \[12, 4\]"):
        twins.optimizer.step()
    assert_same(snapshot(twins.optimizer), before)


def test_bad_sparse_decay_and_what_lazy_cannot_do():
    (table,) = make_params("cpu", shapes=[(3, 2)])
    with pytest.raises(ValueError, match="sparse_decay must be 'exact' or 'lazy', got 'none'"):
        toc.Adadelta([table], sparse_decay="none")
    optimizer = toc.Adadelta([table], sparse_decay="lazy")
    table.grad = torch.ones(3, 2).to_sparse()
    with pytest.raises(ValueError, match="'lazy' needs a gradient with one sparse dimension"):
        optimizer.step()
    table.grad = torch.ones(3, 2).to_sparse(1)
    optimizer.step()
    optimizer.param_groups[0]["sparse_decay"] = "Lazy"
    with pytest.raises(ValueError, match="sparse_decay must be"):
        optimizer.step()
