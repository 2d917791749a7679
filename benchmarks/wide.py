"""Every optimizer, interface and dtype on unfamiliar inputs, ranked by its ratio to the best peer.

The full product would take hours. So each optimizer meets each input once, and the dtypes rotate
like the symbols of a Latin square: every pair of optimizer, input and dtype occurs.
"""

import gc
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_optim_cuda as toc
from benchmarks import delta, dense, lbfgs, mirror, sparse
from benchmarks.contest import Build, Grouping, timed
from benchmarks.tables import Row, markdown, number
from benchmarks.timing import bytes_per_microsecond, microseconds, with_peak_memory
from benchmarks.wide_inputs import DTYPES, Buffers, Input, dtype_of, inputs, lay_out

EFFORT = {"budget": 0.045, "rounds": 3}
HISTORY = 10
INTERFACES = ("ours", "ours, functional", "ours, compiled", "ours, graph")


class Method(NamedTuple):
    contenders: Callable[..., dict[str, Build]]
    """From a device and a `Grouping`."""
    streams: tuple[int, int]
    """Reads and writes for each element: in the parameter's dtype, and in the state's."""
    reference: str
    """The contender that, in float64, gives the right result."""
    gain: float = 1
    """For the check, the gradient is scaled so that the step stands out from rounding."""
    simplex: bool = False


def mirror_method(name: str) -> Method:
    builds = partial(mirror.contenders, mirror.options_of(name), mirror.FORMULAS[name])
    return Method(builds, (3, 0), "torch", gain=1e4)


def on_simplex(device: str, grouped: Grouping = list) -> dict[str, Build]:
    options = mirror.options_of("negative_entropy") | {"simplex_dim": -1}
    return mirror.contenders(options, partial(mirror.normalise, dim=-1), device, grouped)


METHODS = {
    "Adadelta": Method(dense.adadelta, (3, 4), "torch foreach"),
    "AdaHessian": Method(dense.adahessian, (4, 4), "ours"),  # Its peers have other formulas.
    "Delta rule": Method(delta.dense_contenders, (3, 2), "torch fused SGD", gain=1e4),
    "Entropy": mirror_method("negative_entropy"),
    "Entropy, simplex": Method(on_simplex, (3, 0), "torch", gain=1e4, simplex=True),
}
# These share their launcher with entropy, so one input each is enough.
OTHER_MAPS = ("euclidean", "log_barrier", "p_norm", "elastic_net")


@cache
def noise(device: str) -> Tensor:
    """Drawing every number afresh would take longer than the timing."""
    return torch.rand(2**20 + 7, generator=torch.Generator().manual_seed(0)).to(device)


def fill_with(buffer: Tensor, values: Tensor) -> None:
    whole = len(buffer) - len(buffer) % len(values)
    buffer[:whole].view(-1, len(values)).copy_(values)
    buffer[whole:] = values[: len(buffer) - whole]


def copied(param: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    result = nn.Parameter(copy(param.detach()))
    result.grad = copy(param.grad)
    return result


def make_params(
    method: Method, source: Input, dtype: str, device: str, gain: float = 1
) -> list[Tensor]:
    def fill(buffers: Buffers) -> None:
        fill_with(buffers.weights, 0.05 * noise(device) + 0.05)
        fill_with(buffers.grads, gain * (noise(device)[1:].flip(0) * 4 - 2))

    params, _ = lay_out(source, dtype, device, fill)
    if source.gap == 0:  # As in a model, each has memory of its own.
        params = [copied(param, torch.clone) for param in params]
    if method.simplex:
        for x in map(Tensor.detach, params):
            x /= x.sum(-1, keepdim=True)
    return params


def check(method: Method, source: Input, dtype: str, device: str) -> None:
    def joined(params: list[Tensor]) -> Tensor:
        return torch.cat([param.detach().flatten() for param in params])

    fresh = partial(make_params, method, source, dtype, device, method.gain)
    copies = [copied(param, lambda x: x.double().contiguous()) for param in fresh()]
    method.contenders(device)[method.reference](copies)()
    expected = joined(copies)
    tolerance = max(torch.finfo(dtype_of((1, 1), dtype)).eps, 1e-6) * expected.norm()
    for name in INTERFACES[:2]:
        method.contenders(device, source.grouped)[name](params := fresh())()
        assert (joined(params) - expected).norm() < tolerance, (name, source.name, dtype)


def least_bytes(source: Input, dtype: str, streams: tuple[int, int]) -> int:
    total = 0
    for shape in source.shapes:
        size = dtype_of(shape, dtype).itemsize
        compensation = 8 if size == 2 else 0
        total += math.prod(shape) * (streams[0] * size + streams[1] * max(size, 4) + compensation)
    return total


def updates(method: Method, source: Input, dtype: str, device: str) -> Iterator[Row]:
    check(method, source, dtype, device)
    traffic = least_bytes(source, dtype, method.streams)
    yield {"contender": "floor", "us": traffic / bytes_per_microsecond(device, in_place=True)}
    fresh = partial(make_params, method, source, dtype, device)
    for name, build in method.contenders(device, source.grouped).items():
        # Compiling takes seconds, timm is never the best peer, and a function has no groups.
        if name == "ours, compiled":
            wanted = len(source.shapes) <= 10
        else:
            wanted = name not in ("torch, compiled", "timm")
        if wanted and (name != "ours, functional" or source.grouped is list):
            yield timed(name, lambda build=build: build(fresh()), traffic, device, **EFFORT)


def lbfgs_time(kind: Callable, source: Input, dtype: str, device: str) -> float:
    params, buffers = lay_out(source, dtype, device, lambda pair: pair.weights.zero_())
    for param in params:
        param.detach().fill_(1)
    curvatures = [torch.empty_like(pair.weights) for pair in buffers]
    for curvature in curvatures:
        fill_with(curvature, 1e4 ** noise(device))

    def closure() -> Tensor:
        loss = 0
        for (x, grad), curvature in zip(buffers, curvatures, strict=True):
            wide = torch.promote_types(x.dtype, torch.float32)
            loss = loss + torch.mul(curvature, x, out=grad).to(wide) @ x.to(wide)
        return loss / 2

    start, iterations = float(closure()), 20 if device == "cuda" else 4
    us = lbfgs.own_time(kind, source.grouped(params), closure, HISTORY, iterations, device)
    assert closure() < 0.01 * start
    return us


def lbfgs_iterations(source: Input, dtype: str, device: str) -> Iterator[Row]:
    """torch's takes neither groups nor channels_last, and overflows in 16 bits: it gets none."""
    wide = dtype if dtype == "float64" else "float32"
    traffic = least_bytes(source, wide, (0, 4 * HISTORY + 10))
    yield {"contender": "floor", "us": traffic / bytes_per_microsecond(device, in_place=False)}
    graph = {"ours, graph": partial(toc.LBFGS, cuda_graph="reuse")} if device == "cuda" else {}
    for name, kind in ({"ours": toc.LBFGS} | graph).items():
        yield {"contender": name, "us": lbfgs_time(kind, source, dtype, device)}
    yield {"contender": "torch", "us": lbfgs_time(torch.optim.LBFGS, source.plain(), wide, device)}


def directions(size: int, pairs: int, device: str) -> Iterator[Row]:
    grad, *steps = torch.randn(pairs + 1, size, device=device)
    arguments = grad, steps, [step * (1 + torch.rand_like(step)) for step in steps]
    contenders = {"ours, functional": toc.functional.lbfgs_direction, "torch": lbfgs.two_loop}
    results = [function(*arguments) for function in contenders.values()]
    assert (results[0] - results[1]).norm() < 1e-4 * results[1].norm()
    floor = (4 * pairs + 3) * grad.nbytes / bytes_per_microsecond(device, in_place=False)
    yield {"contender": "floor", "us": floor}
    for name, function in contenders.items():
        us = microseconds(partial(function, *arguments), device, **EFFORT)
        yield {"contender": name, "us": us}


def update_time(method: Method, source: Input, dtype: str, device: str) -> float:
    step = method.contenders(device)["ours"](make_params(method, source, dtype, device))
    return microseconds(step, device, **EFFORT)


def growth(time: Callable[[Input, str, str], float], source: Input, device: str) -> Iterator[Row]:
    for factor in (1, 10):
        gc.collect()
        row = with_peak_memory(partial(time, source.times(factor), "float32", device), device)
        yield {"contender": "ours", "factor": factor} | row


def cells(device: str) -> Iterator[tuple[str, str, Iterator[Row]]]:
    sources = inputs(device)
    runs = {name: partial(updates, method) for name, method in METHODS.items()}
    for shift, (name, run) in enumerate((runs | {"L-BFGS": lbfgs_iterations}).items()):
        for index, source in enumerate(sources):
            dtype = DTYPES[(index + shift) % len(DTYPES)]
            yield name, f"{source.name}, {dtype}", run(source, dtype, device)
    for name, source, dtype in zip(OTHER_MAPS, sources, DTYPES, strict=False):
        yield name, f"{source.name}, {dtype}", updates(mirror_method(name), source, dtype, device)

    rows = 10**6 if device == "cuda" else 50_000
    for dtype, width in zip(DTYPES, (300, 96, 129, 17), strict=False):
        name = f"{rows:,} × {width}, {dtype}"
        workload = sparse.Workload(rows, width, rows // 10, sparse.zipf, 1, getattr(torch, dtype))
        yield "Sparse rows", name, sparse.run(name, workload, device)
    for dtype, widths, batch in zip(
        DTYPES, ([2048, 2048], [1500, 6000], [3001, 3001], [1000, 999]), (1, 4, 2, 3), strict=False
    ):
        name = f"{widths[1]:,} × {widths[0]:,}, batch {batch}, {dtype}"
        steps = delta.whole_steps(device, widths, batch, name, getattr(torch, dtype))
        yield "Delta layer", name, steps
    for size, pairs in ((1001, 5), (10**6 + 3, 20)):
        yield "lbfgs_direction", f"n = {size:,}, m = {pairs}", directions(size, pairs, device)

    for name, method in METHODS.items():
        yield name, sources[3].name, growth(partial(update_time, method), sources[3], device)
    yield "L-BFGS", sources[3].name, growth(partial(lbfgs_time, toc.LBFGS), sources[3], device)


def measure(device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    for optimizer, workload, rows in cells(device):
        for row in rows:
            yield row | {"optimizer": optimizer, "workload": workload}


def ranked_line(times: dict[str, float]) -> tuple[float, list[str]]:
    """A graph may meet a peer's graph. The compiled form has no compiled peer, so is not ranked."""
    peers = {name: us for name, us in times.items() if name not in ("floor", *INTERFACES)}
    eager = min((name for name in peers if "graph" not in name), key=peers.__getitem__)
    ratios = [times[name] / peers[eager] for name in INTERFACES[:2] if name in times]
    ratios.append(times.get("ours, graph", 0) / min(peers.values()))
    graph = min((us for name, us in peers.items() if "graph" in name), default=None)
    best = min(times[name] for name in INTERFACES if name in times)
    return max(ratios), [
        *(number(times[name]) if name in times else "" for name in INTERFACES),
        f"{number(peers[eager])} ({eager})",
        number(graph) if graph else "",
        f"{max(ratios):.2f}",
        f"{best / times['floor']:.2f}" if "floor" in times else "",
    ]


def table(rows: list[Row]) -> str:
    times, sizes = {}, {}
    for row in rows:
        if "factor" in row:
            sizes.setdefault(row["optimizer"], []).append(row)
        else:
            cell = f"{row['optimizer']}: {row['workload']}"
            times.setdefault(cell, {})[row["contender"]] = row["us"]
    ranked = sorted(((*ranked_line(own), cell) for cell, own in times.items()), reverse=True)
    header = ["µs", "class", "functional", "compiled", "graph", "best eager peer", "peer's graph"]
    lines = [[*header, "worst / peer", "best / floor"]]
    lines += [[cell, *line] for _, line, cell in ranked]
    used = [column for column in zip(*lines, strict=True) if any(column[1:])]
    header, *lines = map(list, zip(*used, strict=True))
    measures = {"us": "time", "bytes": "peak memory"}
    grown = [
        [title, *(f"{large[key] / small[key]:.1f}" for small, large in sizes.values())]
        for key, title in measures.items()
        if key in rows[-1]
    ]
    return f"{markdown(header, lines)}\n\n{markdown(['Ten times the size', *sizes], grown)}"
