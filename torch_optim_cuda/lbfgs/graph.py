"""Captures an evaluation and the machine's advance as one CUDA graph, and replays it."""

import gc
import math
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .._autograd import graph_nodes
from .._lbfgs_solver import Report, Settings, Solver

# Replays between two looks at the machine. Two such runs are in flight, so the GPU never waits.
_REPLAYS_PER_LOOK, _REPLAYS_PER_LOOK_AT_BATCH = 8, 4
_IDLE_POOL_BYTES = 2**28
# torch's generator, and the switches that a capture sets, belong to the whole process.
_capturing = threading.RLock()


class Recorder:
    """A stream to capture on, since the default one cannot be, and a memory pool for the graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._last: torch.cuda.CUDAGraph | None = None
        self.pool_bytes = 0

    @contextmanager
    def on_own_stream(self) -> Iterator["Recorder"]:
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield self
        finally:
            outer.wait_stream(self._stream)

    def capture(self, owner: str, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """The last graph must not be replayed again: its memory serves this one."""
        before = self._reserved()
        with _capturing:
            self._last = _capture(owner, work, self._last and self._last.pool())
        self.pool_bytes += self._reserved() - before
        return self._last

    def release_pool(self) -> None:
        self._last, self.pool_bytes = None, 0
        torch.cuda.empty_cache()

    def _reserved(self) -> int:
        return int(
            torch.cuda.memory_stats_as_nested_dict(self.device)["reserved_bytes"]["all"]["current"]
        )


_idle: defaultdict[torch.device, list[Recorder]] = defaultdict(list)


@contextmanager
def borrowed(device: torch.device) -> Iterator[Recorder]:
    """For one call. A new stream and pool would cost more, in allocations, than a short solve."""
    try:
        recorder = _idle[device].pop()
    except IndexError:
        recorder = Recorder(device)
    try:
        with recorder.on_own_stream():
            yield recorder
    finally:
        if recorder.pool_bytes > _IDLE_POOL_BYTES:
            recorder.release_pool()
        _idle[device].append(recorder)


def renew_accumulators(loss: object) -> None:
    """Makes autograd create new gradient accumulators for the leaves of the loss.

    While an earlier loss is still alive, as after a loop with Adam, the old ones stay tied to that
    loop's stream, and a capture cannot touch that. A change of dtype is what makes torch drop them.
    """
    for node in graph_nodes(loss):
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            data = leaf.data
            leaf.data = data.new_empty(
                0, dtype=torch.half if data.dtype != torch.half else torch.float
            )
            leaf.data = data


@contextmanager
def _refusing_to_synchronise() -> Iterator[None]:
    """Raises before `.item()` reaches CUDA, where it would spoil the capture for good."""
    own = threading.current_thread()
    if any(thread is not own and not thread.daemon for thread in threading.enumerate()):
        yield  # The mode would raise in the program's other threads too.
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """To free an old graph in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def _capture(owner: str, work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    """On the current stream. `torch.cuda.graph` would first empty the cache and collect garbage."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        with _refusing_to_synchronise():
            work()
    except BaseException as error:
        _abandon(graph)
        if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
            raise
        raise RuntimeError(
            f"{owner}: the closure cannot be captured in a CUDA graph: {error}\nIt must not wait "
            "for the GPU or copy from the CPU, as .item(), print(loss), a test of a tensor's value "
            "and torch.tensor(..., device='cuda') do. Log from `callback`, or use cuda_graph=False."
        ) from error
    graph.capture_end()
    return graph


def _abandon(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            # torch's generator believes that a spoilt capture goes on, until another ends well.
            with suppress(RuntimeError):
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin()
                empty.capture_end()


def replay_until_done(
    replay: Callable[[], None], solver: Solver, report: Report, settings: Settings
) -> Iterator[Report]:
    """Yields each look. Replays after the end change nothing.

    It stays within `max_iter` and `max_eval`, unless a batch ends unevenly.
    """
    per_look = _REPLAYS_PER_LOOK_AT_BATCH if solver.batched else _REPLAYS_PER_LOOK
    stream = torch.cuda.current_stream()
    in_flight: deque[tuple[int, Tensor, torch.cuda.Event]] = deque()
    while report.status == 0:
        room = min(
            settings.max_iter - report.iterations,
            (settings.max_eval or math.inf) - report.evaluations,
        ) - sum(count for count, _, _ in in_flight)
        if not in_flight or (room > 0 and len(in_flight) < 2):
            count = int(min(max(room, 1), per_look))
            for _ in range(count):
                replay()
            copy = solver.summary().to("cpu", non_blocking=True)
            in_flight.append((count, copy, stream.record_event()))
        else:
            _, copy, copied = in_flight.popleft()
            copied.synchronize()
            yield (report := Report.of(copy))
