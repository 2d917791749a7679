"""The functional form of the row-sparse step, and the ops beneath it."""

import copy
import itertools

import pytest
import torch
from harness import DTYPES, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from references import wide

from torch_optim_cuda import functional

ops = torch.ops.torch_optim_cuda
GUARD = 7.0


class Table:
    """A table and its state between guard rows, and torch's Adadelta on a float64 copy."""

    def __init__(self, device, rows=10, width=4, dtype=torch.float32, offset=0, **options):
        self.options, self.guards = options, []
        real = torch.promote_types(dtype, torch.float32)

        def guarded(values):
            margin = 4 * width + offset
            memory = values.new_full((values.numel() + 2 * margin,), GUARD, device=device)
            self.guards += [memory[:margin], memory[-margin:]]
            return memory[margin:-margin].view_as(values).copy_(values)

        def state():
            return [guarded(torch.zeros(rows, width, dtype=real))]

        self.param = guarded(torch.randn(rows, width).to(dtype))
        self.state = {
            "square_avgs": state(),
            "acc_deltas": state(),
            "state_steps": [torch.zeros((), device=device)],
            "decay_logs": [guarded(functional.new_decay_log(self.param))],
            "compensations": state() if real != dtype else [],
        }
        self.twin = wide(self.param).requires_grad_()
        self.reference = torch.optim.Adadelta([self.twin], **options)

    def arguments(self, indices, counts=None):
        """The gradients are small integers, so that their sums do not depend on the order."""
        indices = torch.as_tensor(indices).to(self.param.device)
        grads = torch.randint(-8, 9, (len(indices), self.param.shape[1])).to(self.param)
        grads[indices == -1] = float("nan")
        counts = [] if counts is None else [torch.as_tensor(counts).to(indices)]
        lists = {"params": [self.param], "indices": [indices], "grads": [grads], "counts": counts}
        return lists | self.state | self.options

    def step(self, indices, counts=None, run=functional.sparse_adadelta):
        arguments = self.arguments(indices, counts)
        run(**arguments)
        indices, grads = arguments["indices"][0].cpu(), wide(arguments["grads"][0])
        if counts is not None:
            grads /= torch.as_tensor(counts)[:, None]
        real = indices != -1
        self.twin.grad = torch.zeros_like(self.twin).index_add_(0, indices[real], grads[real])
        self.reference.step()

    def check(self):
        names = "square_avgs", "acc_deltas", "decay_logs"
        functional.settle_adadelta(*(self.state[name] for name in names))
        expected = self.reference.state[self.twin]
        tolerance = 1e-12 if self.param.dtype == torch.float64 else 1e-5
        weight = wide(self.param) + sum(map(wide, self.state["compensations"]))
        torch.testing.assert_close(weight, self.twin.detach(), rtol=tolerance, atol=tolerance)
        for name in ("square_avg", "acc_delta"):
            actual = wide(self.state[f"{name}s"][0])
            torch.testing.assert_close(actual, expected[name], rtol=tolerance, atol=tolerance / 1e7)
        assert self.state["state_steps"][0].item() == expected["step"]
        assert (torch.cat([guard.double() for guard in self.guards]) == GUARD).all()


def shuffled_runs(lengths):
    """Row i - 1 comes lengths[i] times, so the first length is the padding's."""
    indices = torch.arange(-1, len(lengths) - 1).repeat_interleave(torch.tensor(lengths))
    return indices[torch.randperm(len(indices))]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "weight_decay"), [(1, 0), (35, 2**-6), (72, 0), (8, 2**-6)])
def test_runs_of_every_length(device, dtype, width, weight_decay):
    table = Table(device, 60, width, dtype, weight_decay=weight_decay)
    table.step(shuffled_runs([300, 256, 16, 0, 1, 15, 5000, 17, 255, 513, *range(40)]))
    table.step(torch.empty(0, dtype=torch.int32))
    table.step(shuffled_runs([0, 0, 0, 700]).int(), 2 ** torch.randint(3, (700,)))
    table.step([59, 0, -1], [1, 4, 0])
    table.check()


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 40) | st.integers(200, 600), min_size=2, max_size=8),
    width=st.integers(1, 9) | st.sampled_from([64, 513, 1028]),
    dtype=st.sampled_from(DTYPES),
    offset=st.integers(0, 1),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_runs_width_and_alignment(device, lengths, width, dtype, offset, index_dtype):
    torch.manual_seed(0)
    table = Table(device, 8, width, dtype, offset)
    for order in (lengths, [1, 1], lengths[::-1]):
        indices = shuffled_runs(order).to(index_dtype)
        table.step(indices, 2 ** torch.randint(2, indices.shape) if order is lengths else None)
    table.check()


@pytest.mark.parametrize("rows", [1, 254, 255, 256, 65_535, 65_536])
def test_last_row_and_padding_where_the_keys_gain_a_bit(device, rows):
    table = Table(device, rows, 1)
    table.step([rows - 1, -1, 0, rows - 1, rows // 2])
    table.check()


@pytest.mark.kernels
@pytest.mark.parametrize("lookups", [1023, 1024, 1025, 8192, 8193, 65_537, 2**18, 2**18 + 1])
def test_sizes_at_which_the_sort_changes(device, lookups):
    table = Table(device, 3000, 1)
    table.step((3001 ** torch.rand(lookups)).long() - 2)
    table.check()


def test_rounding_of_the_log_does_not_add_up(device):
    table = Table(device, dtype=torch.float64, rho=0.999)
    table.state["decay_logs"][0][:-1] = -1000  # As after 700,000 steps.
    table.step(range(10))
    for _ in range(300):
        table.step([0])
    table.check()


def test_very_wide_rows(device):
    table = Table(device, 3, 70_001)
    table.step(shuffled_runs([1, 1, 0, 33]))
    table.check()


def test_strided_indices_and_counts_that_are_not_powers_of_two(device):
    table = Table(device, dtype=torch.float64)
    pairs = torch.tensor([[3, 3], [-1, 0], [5, 7], [3, 1]], device=device)
    table.step(
        pairs[:, 0],
        pairs[:, 1].cpu(),
        lambda **arguments: functional.sparse_adadelta(**arguments | {"counts": [pairs[:, 1]]}),
    )
    table.check()


def test_table_that_is_not_aligned_on_the_cpu():
    table = Table("cpu")
    odd = torch.frombuffer(bytearray(161), dtype=torch.float32, offset=1).view(10, 4)
    table.param = odd.copy_(table.param)
    table.step([1, 9, 1])
    table.check()


def joined(*calls):
    """The lists of several calls as one call's."""
    return {name: [item for call in calls for item in call[name]] for name in calls[0]}


@pytest.mark.kernels
@pytest.mark.parametrize("dtypes", [DTYPES, [torch.float32] * 30], ids=["mixed", "many"])
def test_tables_of_one_call_do_not_disturb_each_other(device, dtypes):
    tables = [Table(device, 8 + i, 2 + i % 3, dtype) for i, dtype in enumerate(dtypes)]
    runs = [[3, 40, 1], [0, 0], [0, 600, 0, 2], [20, 1, 1, 1, 1, 1, 1, 1, 17]]
    calls = []
    for table, lengths in zip(tables, itertools.cycle(runs)):
        table.step(shuffled_runs(lengths), run=lambda **call: calls.append(call))
    functional.sparse_adadelta(**joined(*calls, calls[0]))  # The last is a tied weight.
    for table in tables:
        table.check()


def test_result_repeats_bit_for_bit(device):
    indices = (3000 ** torch.rand(20_000)).long()
    start = Table(device, 3001, 20).arguments(indices)
    start["grads"][0].normal_()
    results = [copy.deepcopy(start) for _ in range(3)]
    for threads, arguments in zip((3, 2, 1), results, strict=True):
        torch.set_num_threads(threads)
        functional.sparse_adadelta(**arguments)
    assert_same(results[1:], [results[0]] * 2)


@pytest.mark.xdist_group("large")
def test_offsets_past_two_to_the_32(device):
    table = Table(device, 3, 5, torch.bfloat16)
    memory = torch.empty(2**32 + 8, dtype=torch.bfloat16, device=device)
    table.param = memory.as_strided((3, 5), (2**31, 1)).copy_(table.param)
    table.step([2, 1, 2])
    table.check()


@pytest.mark.cuda
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(("rows", "width"), [(2**25 + 9, 64), (2**31 + 9, 1)])
def test_table_of_more_than_two_to_the_31_elements(rows, width, need_gpu_memory):
    need_gpu_memory(48)
    small = Table("cuda", 4, width)
    chosen = torch.tensor([0, rows // 2, rows - 2, rows - 1], device="cuda")
    param, *state = ([torch.zeros(rows, width, device="cuda")] for _ in range(3))
    param[0][chosen] = small.param
    logs, steps = [functional.new_decay_log(param[0])], [torch.zeros((), device="cuda")]

    def on_both(**call):
        functional.sparse_adadelta(**call)
        indices = [chosen[call["indices"][0]]]
        functional.sparse_adadelta(param, indices, call["grads"], *state, steps, logs)

    for indices in ([3, 0, 3, 1], [2], [3]):
        small.step(indices, run=on_both)
    small.check()
    functional.settle_adadelta(*state, logs)
    expected = [small.param, *small.state["square_avgs"], *small.state["acc_deltas"]]
    for (large,), values in zip((param, *state), expected, strict=True):
        assert_same(large[chosen], values)
        large[chosen] = 0
        assert not any(part.any() for part in large.chunk(16))


@pytest.mark.parametrize("lazy", [False, True])
def test_opcheck(device, lazy):
    call = Table(device, dtype=torch.bfloat16).arguments([1, 7, 1], [1, 2, 3])
    call = {name: [tensor.clone() for tensor in tensors] for name, tensors in call.items()}
    moments, logs = (call["square_avgs"], call["acc_deltas"]), call["decay_logs"]
    lists = [call[name] for name in ("params", "indices", "grads", "counts")]
    lists += [*moments, call["compensations"], call["state_steps"], [] if lazy else logs]
    for op, arguments in (
        (ops.sparse_adadelta_, (*lists, 1.0, None, 0.9, 1e-6, 0.0, False, lazy)),
        (ops.settle_adadelta_, (*moments, logs)),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_whole_for_any_number_of_lookups(device):
    table = Table(device)
    table.param = table.param.clone()
    table.state = {name: [t.clone() for t in tensors] for name, tensors in table.state.items()}
    step = torch.compile(functional.sparse_adadelta, fullgraph=True)
    for lookups in range(2, 14):
        table.step(torch.randint(-1, 10, (lookups,)), run=step)
    table.check()


def assert_refused(call, message):
    """On CUDA a fault in the data is raised by a later call, and only once."""

    def step_and_wait():
        functional.sparse_adadelta(**call)
        if call["params"][0].is_cuda:
            torch.cuda.synchronize()
            functional.check_lookups(call["params"], call["indices"])

    written = [call[name] for name in call if name not in ("indices", "grads", "counts")]
    before = copy.deepcopy(written)
    with pytest.raises(RuntimeError, match=message):
        step_and_wait()
    assert_same(written, before)


@pytest.mark.kernels
@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
@pytest.mark.parametrize(
    ("index", "count", "message"),
    [
        *[
            (index, 1, rf"indices\[1\] has the index {index} at position 2, .* of 10 rows")
            for index in (10, 11, -2, 2**32 + 1, -(2**63))
        ],
        (4, 0, r"counts\[1\] has the count 0 at position 2, for row 4"),
        (4, -1, "count must be at least 1"),
    ],
)
def test_bad_lookup_changes_no_table(device, index, count, message, weight_decay):
    tables = [Table(device) for _ in range(3)]
    for table in tables:
        table.step([1, 2])
    good, bad = ([3, 3], [1, 1]), ([0, -1, index, 9], [1, 0, count, 1])
    calls = [t.arguments(*lookups) for t, lookups in zip(tables, (good, bad, good), strict=True)]
    assert_refused(joined(*calls) | {"weight_decay": weight_decay}, message)
    for table in tables:
        table.step([1, 5])
        table.check()


@pytest.mark.cuda
def test_bad_lookup_in_a_replay_is_reported():
    table = Table("cuda")
    call = table.arguments([1, 2])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        functional.sparse_adadelta(**call)
    call["indices"][0][1] = 10
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="index 10 at position 1"):
        table.step([1])
    table.step([1])
    table.check()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("indices", lambda t: t[:2], r"grads\[0\] has shape \[3, 4\], but must .* \[2, 4\]"),
        ("indices", lambda t: t[:, None], "must be a vector"),
        ("indices", lambda t: t.float(), "must have dtype int32 or int64"),
        ("indices", lambda t: t.to_sparse(), "is sparse"),
        ("grads", lambda t: t[:, :3], r"has shape \[3, 3\]"),
        ("grads", lambda t: t.flatten(), r"has shape \[12\]"),
        ("grads", lambda t: t.double(), "has dtype float64"),
        ("counts", lambda t: t[:2], "but there are 3 indices"),
        ("counts", lambda t: t.float(), "must have dtype int32 or int64"),
        ("params", lambda t: t[0, 0], "must have rows"),
        ("square_avgs", lambda t: t[1:], r"has shape \[9, 4\]"),
        ("decay_logs", lambda t: t[1:], r"float64 and shape \[12\]"),
        ("decay_logs", lambda t: t.float(), "must have dtype float64"),
        ("decay_logs", lambda t: t.repeat(2)[::2], "must be contiguous"),
    ],
)
def test_mismatched_argument_is_refused(device, name, spoil, message):
    call = Table(device).arguments([1, 2, 1], [1, 1, 1])
    assert_refused(call | {name: [spoil(call[name][0])]}, message)


def test_other_bad_calls_are_refused(device):
    call = Table(device).arguments(range(10), [1] * 10)
    for name in ("indices", "grads", "square_avgs", "state_steps", "decay_logs"):
        assert_refused(call | {name: []}, "has length 0")
    assert_refused(call | {"rho": 1.5}, "rho must be between 0 and 1")
    assert_refused(call | {"grads": call["params"]}, "overlap in memory")
    assert_refused(call | {"grads": call["acc_deltas"]}, "overlap in memory")
    assert_refused(call | {"indices": [call["decay_logs"][0][2:].view(torch.int64)]}, "overlap")
    cubes = {name: [call[name][0].view(10, 2, 2).mT] for name in ("params", "grads")}
    cubes |= {name: [call[name][0].view(10, 2, 2)] for name in ("square_avgs", "acc_deltas")}
    assert_refused(call | cubes, "must be evenly spaced")
    with pytest.raises(RuntimeError, match="decay_logs must be empty for a lazy step"):
        functional.sparse_adadelta(**call, sparse_decay="lazy")
    with pytest.raises(RuntimeError, match="has dtype bfloat16, but must be float32"):
        functional.settle_adadelta(
            [call["square_avgs"][0].bfloat16()], call["acc_deltas"], call["decay_logs"]
        )
    too_many = torch.zeros((), dtype=torch.int32, device=device).expand(2**30)
    with pytest.raises(RuntimeError, match=r"fewer than 2\^30"):
        functional.check_lookups(call["params"], [too_many])
    with pytest.raises(RuntimeError, match=r"fewer than 2\^32 rows"):
        functional.check_lookups([call["params"][0][:1].expand(2**32, 4)], call["indices"])


@pytest.mark.cuda
@pytest.mark.parametrize(("main", "other"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_any_tensor_on_another_device_is_refused(main, other):
    for name, tensors in Table(other, dtype=torch.float16).arguments([1], [1]).items():
        call = Table(main, dtype=torch.float16).arguments([1], [1])
        assert_refused(call | {name: tensors}, "device")
