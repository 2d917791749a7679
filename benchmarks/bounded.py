"""Problems with bounds: the minima, the evaluations and the time, beside SciPy's L-BFGS-B."""

import time
from collections.abc import Iterator

import numpy as np
import scipy.optimize
import torch

import torch_optim_cuda as toc
from benchmarks.bounded_problems import Bounded, bounded_problems, obstacle
from benchmarks.tables import Row, distinct, markdown
from benchmarks.timing import wait

HISTORIES = {"ours": None, "ours, history 10": 10}


def with_scipy(problem: Bounded, **options: float) -> scipy.optimize.OptimizeResult:
    start = problem.start

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(point).view(start.shape).requires_grad_()
        value = problem.loss(x)
        return value.item(), torch.autograd.grad(value, x)[0].flatten().numpy()

    sides = (
        torch.as_tensor(side, dtype=torch.float64).expand(start.shape).flatten().numpy()
        for side in (problem.lower, problem.upper)
    )
    return scipy.optimize.minimize(
        value_and_gradient,
        start.flatten().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(*sides),
        options=options,
    )


def ours(problem: Bounded, **options: object) -> toc.Result:
    return toc.minimize(
        problem.loss, problem.start, bounds=(problem.lower, problem.upper), **options
    )


def reaches(loss: float, minimum: float) -> bool:
    return loss <= minimum + 1e-9 * max(abs(minimum), 1)


def measure() -> Iterator[Row]:
    for problem in bounded_problems():
        peer = with_scipy(problem)
        row = {"problem": problem.name}
        yield row | {
            "contender": "SciPy",
            "reached": True,
            "evaluations": peer.nfev,
            "until": peer.nfev,
        }
        for contender, history in HISTORIES.items():
            course = []
            result = ours(problem, history_size=history, callback=course.append)
            until = [point.evaluations for point in course if reaches(point.loss, peer.fun)]
            yield row | {
                "contender": contender,
                "reached": bool(result.converged and reaches(result.loss, peer.fun)),
                "evaluations": result.evaluations,
                "until": min(until, default=result.evaluations),
            }


def table(rows: list[Row]) -> str:
    def line(contender: str) -> list[str]:
        own = [row for row in rows if row["contender"] == contender]
        totals = (sum(row[key] for row in own) for key in ("reached", "evaluations", "until"))
        return [contender, *(f"{total:,}" for total in totals)]

    count = len(distinct(rows, "problem"))
    header = [f"{count} problems", "Reach SciPy's minimum", "Evaluations", "until that minimum"]
    return markdown(header, map(line, distinct(rows, "contender")))


def measure_large() -> Iterator[Row]:
    problem = obstacle(1000, "cuda")
    ours(problem, max_iter=3, cuda_graph=True)
    for contender, history in HISTORIES.items():
        for suffix, graph in {"": False, ", graph": True}.items():
            wait("cuda")
            start = time.perf_counter()
            result = ours(problem, history_size=history, cuda_graph=graph)
            wait("cuda")
            yield large_row(contender + suffix, start, result.evaluations, result.loss)
    on_cpu, start = obstacle(1000), time.perf_counter()
    peer = with_scipy(on_cpu)
    yield large_row("SciPy", start, peer.nfev, peer.fun)


def large_row(contender: str, start: float, evaluations: int, loss: float) -> Row:
    seconds = time.perf_counter() - start
    return {"contender": contender, "s": seconds, "evaluations": evaluations, "loss": f"{loss:.9f}"}


def large_table(rows: list[Row]) -> str:
    return markdown(
        ["1,000 × 1,000, float64", "Seconds", "Evaluations", "Loss"],
        ([r["contender"], f"{r['s']:.2f}", f"{r['evaluations']:,}", r["loss"]] for r in rows),
    )
