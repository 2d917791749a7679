"""Side streams, threads, forked processes and long runs change no result and leak nothing."""

import ctypes
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import jobs
import pytest
import torch
from arbitrary import Source
from delta_harness import factors_at_any_size  # noqa: F401
from harness import assert_same
from jobs import every_job
from op_table import TABLE
from torch import nn
from torch.utils.data import DataLoader

import torch_optim_cuda as toc

forks = pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:This DataLoader will create")


@pytest.mark.cuda
@every_job
def test_each_step_on_another_stream(kind):
    """Each stream lags, so that a launch on any other would read its inputs too early."""
    expected = kind("cuda").train(4)
    job = kind("cuda")
    job.in_closure = lambda: torch.cuda._sleep(5_000_000)
    last = torch.cuda.current_stream()
    for _ in range(4):
        stream = torch.cuda.Stream()
        stream.wait_stream(last)
        with torch.cuda.stream(stream):
            job.step()
        last = stream
    last.synchronize()
    assert_same(job.weights(), expected)


def side_by_side(*functions):
    barrier, interval = threading.Barrier(len(functions)), sys.getswitchinterval()

    def run(function):
        barrier.wait()
        return function()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(run, functions))
    finally:
        sys.setswitchinterval(interval)


@every_job
def test_two_threads_with_an_optimizer_each(kind, device):
    def train(width):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return kind(device, width).train(15)

    assert_same(side_by_side(lambda: train(16), lambda: train(40)), [train(16), train(40)])
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.cuda
def test_capture_leaves_other_threads_alone():
    def train(width, cuda_graph):
        with torch.cuda.stream(torch.cuda.Stream()):
            job = jobs.LBFGS("cuda", width)
            for group in job.optimizer.param_groups:
                group["cuda_graph"] = cuda_graph
            return job.train(15)

    runs = [lambda: train(16, True), lambda: train(40, True), lambda: train(16, False)]
    expected = [run() for run in runs]
    assert_same(side_by_side(*runs), expected)
    assert torch.cuda.get_sync_debug_mode() == 0
    assert gc.isenabled()


def solve_without_autograd(size):
    """After a fork, autograd refuses to run on a machine with a GPU."""
    x = torch.linspace(1, 2, size)

    def closure():
        x.grad = x - 3
        return x.grad.square().sum() / 2

    for optimizer in (toc.Adadelta([x]), toc.MirrorDescent([x], 0.1), toc.LBFGS([x], max_iter=1)):
        optimizer.step(closure)
    return x


@forks
def test_forked_data_loader_whose_workers_optimize_too(device):
    torch.set_num_threads(2)
    size = 200_000  # Enough for the parent to have started its thread pool.
    expected = solve_without_autograd(size)
    running = [kind(device) for kind in jobs.JOBS]
    loader = DataLoader(
        [size] * 2,
        batch_size=None,
        collate_fn=solve_without_autograd,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    gc.collect()  # A child must not be the one to free an earlier test's CUDA objects.
    for _ in range(2):
        for solution in loader:
            assert_same(solution, expected)
            for job in running:
                job.step()
    assert_same([job.weights() for job in running], [k(device).train(4) for k in jobs.JOBS])


@forks
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd then refuses a forked child")
def test_forked_child_goes_on_with_its_parents_optimizers():
    torch.set_num_threads(2)
    running = [kind("cpu") for kind in jobs.JOBS]
    for job in running:
        job.step()
    loader = DataLoader(
        running,
        batch_size=None,
        collate_fn=lambda job: job.train(2),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    in_child = list(loader)
    assert_same(in_child, [job.train(2) for job in running])


@every_job
def test_steps_leak_nothing(kind, device):
    """With the collector off, so that a cycle counts too: it would hold tensors for a while."""
    job, steps = kind(device), 40

    def usage():
        objects = len(gc.get_objects())
        for _ in range(steps):
            job.x = job.random(*job.x.shape)
            job.step()
        return len(
            gc.get_objects()
        ) - objects, torch.cuda.memory_allocated() if device == "cuda" else 0

    gc.disable()
    try:
        before, after = usage(), usage()
    finally:
        gc.enable()
    assert after[0] < steps / 2
    assert after[1] <= before[1]


class HeapInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


@pytest.mark.parametrize("name", TABLE)
def test_ops_leak_no_native_memory(name):
    if (heap_info := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("needs glibc 2.33")
    heap_info.restype, calls = HeapInfo, 500
    op = getattr(torch.ops.torch_optim_cuda, name).default
    args = TABLE[name].arguments(Source(Random(1), "tame", 8))

    def bytes_in_use():
        for _ in range(calls):
            op(**args)
        return heap_info().counts[7]

    usage = [bytes_in_use() for _ in range(4)]
    # The allocator's caches fill now and then, but a leak shows in every round.
    assert min(after - before for before, after in itertools.pairwise(usage)) < 8 * calls
