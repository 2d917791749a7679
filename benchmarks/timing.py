"""Wall-clock timing, and the memory rate that floors are computed from."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial

import torch

Step = Callable[[], object]


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def microseconds(step: Step, device: str, *, budget: float = 0.2, rounds: int = 5) -> float:
    """The median over `rounds` of the mean time of back-to-back calls, to their completion."""

    def run(calls: int) -> float:
        wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait(device)
        return (time.perf_counter() - start) / calls

    run(2)
    calls = max(1, round(budget / rounds / run(1)))
    return 1e6 * statistics.median(run(calls) for _ in range(rounds))


def with_peak_memory(measure: Callable[[], float], device: str) -> dict[str, float]:
    """The microseconds that `measure` returns and, on a GPU, the most bytes that it has added."""
    if device != "cuda":
        return {"us": measure()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return {"us": measure(), "bytes": torch.cuda.max_memory_allocated() - before}


def captured(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda keep_alive=step: graph.replay()


@cache
def bytes_per_microsecond(device: str, *, in_place: bool) -> float:
    """Read plus written, by the faster of a copy and an update in place or else a dot product.

    A CPU writes a line that it has just read almost for free, so the two rates differ there.
    """
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = source.clone()
    steps = partial(target.copy_, source), source.neg_ if in_place else partial(source.dot, target)
    return 2 * source.nbytes / min(microseconds(step, device) for step in steps)
