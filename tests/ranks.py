"""Runs a test's body on several ranks, which are started once and meet over loopback."""

import atexit
import datetime
import functools
import importlib
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch_optim_cuda", "pytest"]
)
_pools = {}
_PATIENCE = 300  # Seconds after which ranks count as hung.


def _gather(shard, count, group):
    """For DTensor, whose own all-gather over gloo crashes on CUDA tensors."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    parts = [torch.empty_like(shard) for _ in range(count)]
    dist.all_gather(parts, shard.contiguous(), group)
    return torch.cat(parts)


def _serve(rank, count, device, meeting, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    # NCCL wants a GPU for each rank.
    own_gpus = device == "cuda" and count <= torch.cuda.device_count()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if own_gpus else "gloo",
        init_method=f"file://{meeting}",
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=_PATIENCE),
    )
    if device == "cuda" and not own_gpus:
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", _gather)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"Rank {rank} of {count}: {traceback.format_exc()}")


class _Pool:
    def __init__(self, count, device):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = _context.Pipe()
            arguments = rank, count, device, f"{self.folder.name}/meeting", theirs
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
        atexit.register(self.stop)

    def run(self, job):
        """The first failure, if any."""
        for pipe in self.pipes:
            pipe.send(job)
        waiting = list(self.pipes)
        while waiting:
            if not (ready := multiprocessing.connection.wait(waiting, _PATIENCE)):
                return "The ranks hang."
            waiting.remove(ready[0])
            try:
                if failure := ready[0].recv():
                    return failure
            except EOFError:
                return f"A rank has died: {[process.exitcode for process in self.processes]}"
        return None

    def stop(self):
        for process in self.processes:
            process.kill()
        self.folder.cleanup()


def run_on(count, function, /, **arguments):
    """Calls a module-level function, marked by `on_ranks` or `for_ranks`, on each rank."""
    key = count, arguments["device"]
    if key not in _pools:
        _pools[key] = _Pool(*key)
    if failure := _pools[key].run((function.__module__, function.__name__, arguments)):
        _pools.pop(key).stop()  # The others may wait for the rank that failed.
        pytest.fail(failure, pytrace=False)


def for_ranks(body):
    body.body = body
    return body


def on_ranks(*counts):
    """The test takes `device` and `count`, and its arguments are sent to every rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_on(arguments["count"], test, **arguments)

        test.body = body
        return pytest.mark.parametrize("count", counts)(test)

    return decorate
