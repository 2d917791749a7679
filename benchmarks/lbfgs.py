"""L-BFGS's own time for an iteration, with the history full and the closure's time taken off."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.optimize
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import torch_optim_cuda as toc
from benchmarks import optax_peer
from benchmarks.tables import Row, number, pivot
from benchmarks.timing import Step, bytes_per_microsecond, captured, microseconds, wait

SIZES = {"cuda": (10_000, 1_000_000, 25_000_000), "cpu": (10_000, 1_000_000)}
HISTORIES = (10, 100)


def timed_iterations(curvatures: Tensor) -> int:
    if curvatures.is_cuda:
        return 200 if len(curvatures) <= 10**6 else 60
    return 200 if len(curvatures) <= 10**4 else 20


def own_time(
    kind: Callable, params: ParamsT, closure: Step, history: int, iterations: int, device: str
) -> float:
    """Less the closure's time. A GPU lags behind the host, so there the closure is timed apart."""
    spent: list[float] = []

    def clocked() -> object:
        start = time.perf_counter()
        loss = closure()
        spent.append(1e6 * (time.perf_counter() - start))
        return loss

    if on_gpu := device == "cuda":
        graphed = getattr(kind, "keywords", {}).get("cuda_graph")
        closure_us = microseconds(captured(closure) if graphed else closure, device, budget=0.02)
    limits = {"max_eval": 10**6, "tolerance_grad": 0, "tolerance_change": 0}
    optimizer = kind(params, history_size=history, line_search_fn="strong_wolfe", **limits)
    first = optimizer.param_groups[0]["params"][0]
    for count in (history + 1, iterations):
        for group in optimizer.param_groups:
            group["max_iter"] = count
        before = dict(optimizer.state[first])
        spent.clear()
        wait(device)
        start = time.perf_counter()
        optimizer.step(closure if on_gpu else clocked)
        wait(device)
        us = 1e6 * (time.perf_counter() - start)
    done, evaluations = (
        int(optimizer.state[first][key] - before[key]) for key in ("n_iter", "func_evals")
    )
    assert done == iterations, "the problem must not converge while timed"
    return (us - (evaluations * closure_us if on_gpu else sum(spent))) / iterations


def with_optimizer(kind: Callable, curvatures: Tensor, history: int) -> float:
    x = torch.ones_like(curvatures, requires_grad=True)
    x.grad, point = torch.empty_like(x), x.detach()

    def closure() -> Tensor:
        return torch.dot(torch.mul(curvatures, point, out=x.grad), point).mul_(0.5)

    return own_time(kind, [x], closure, history, timed_iterations(curvatures), x.device.type)


def two_loop(grad: Tensor, steps: list[Tensor], changes: list[Tensor]) -> Tensor:
    """The textbook recursion, as the peer of `lbfgs_direction`. It never waits for the device."""
    pairs = [(s, y, s @ y) for s, y in zip(steps, changes, strict=True)]
    direction, alphas = -grad, []
    for s, y, curvature in reversed(pairs):
        alphas.append(s @ direction / curvature)
        direction.addcmul_(y, alphas[-1], value=-1)
    direction *= pairs[-1][2] / (changes[-1] @ changes[-1])
    for s, y, curvature in pairs:
        direction.addcmul_(s, alphas.pop() - y @ direction / curvature)
    return direction


def with_optax(curvatures: Tensor, history: int) -> float:
    """The quadratic's evaluation cannot be taken out of the compiled loop, so it is included."""
    iterations = timed_iterations(curvatures)
    start, data = optax_peer.to_jax(torch.ones_like(curvatures)), optax_peer.to_jax(curvatures)
    seconds, _ = optax_peer.Solver(optax_peer.quadratic, history).solve(
        start, data, history + 1, iterations
    )
    return 1e6 * seconds / iterations


def with_scipy(curvatures: Tensor, history: int) -> float:
    diagonal, in_function, marks = curvatures.double().numpy(), [0.0], []

    def value_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        gradient = diagonal * x
        value = gradient @ x / 2
        in_function[0] += time.perf_counter() - start
        return value, gradient

    iterations = timed_iterations(curvatures)
    scipy.optimize.minimize(
        value_and_gradient,
        np.ones_like(diagonal),
        jac=True,
        method="L-BFGS-B",
        callback=lambda _: marks.append(time.perf_counter() - in_function[0]),
        options={"maxcor": history, "maxiter": history + 1 + iterations, "ftol": 0, "gtol": 0},
    )
    return 1e6 * (marks[history + iterations] - marks[history]) / iterations


def contenders(device: str) -> dict[str, Callable[[Tensor, int], float]]:
    def ours(**options: object) -> Callable[[Tensor, int], float]:
        return partial(with_optimizer, partial(toc.LBFGS, **options))

    return {
        "ours": ours(),
        **({"ours, graph": ours(cuda_graph="reuse")} if device == "cuda" else {}),
        "ours, float16 history": ours(history_dtype=torch.float16),
        "torch": partial(with_optimizer, torch.optim.LBFGS),
        "optax": with_optax,
        **({"SciPy, float64": with_scipy} if device == "cpu" else {}),
    }


def measure(device: str) -> Iterator[Row]:
    for size in SIZES[device]:
        curvatures = torch.logspace(0, 6, size, device=device)
        for history in HISTORIES:
            row = {"workload": f"n = {size:,}, m = {history}"}
            floor = (
                (4 * history + 10)
                * curvatures.nbytes
                / bytes_per_microsecond(device, in_place=False)
            )
            yield row | {"contender": "floor", "us": floor}
            if device == "cuda":
                yield row | {"contender": "target", "us": 1.15 * floor + 100}
            for contender, run in contenders(device).items():
                yield row | {"contender": contender, "us": run(curvatures, history)}
                torch.cuda.empty_cache()


def table(rows: list[Row]) -> str:
    return pivot(rows, "µs for an iteration", lambda row: number(row["us"]))
