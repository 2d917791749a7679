"""Which standard problems each L-BFGS solves at its default tolerances, in how many evaluations."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import torch_optim_cuda as toc
from benchmarks.problems import PROBLEMS, logistic_regression
from benchmarks.tables import Row, distinct, markdown

Loss = Callable[[Tensor], Tensor]
MAX_ITER = 5000
# The paper's distant starts are these multiples of the standard one.
DISTANCES = {"standard start": [1], "distant starts": [10, 100]}


def with_optimizer(kind: Callable, dtype: torch.dtype, loss: Loss, start: Tensor) -> Tensor:
    x = start.to(dtype, copy=True).requires_grad_()
    optimizer = kind([x], max_iter=MAX_ITER, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        x.grad = None
        value = loss(x)
        value.backward()
        return value.detach()

    optimizer.step(closure)
    return x


def with_scipy(loss: Loss, start: Tensor) -> Tensor:
    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(point, requires_grad=True)
        value = loss(x)
        return value.item(), torch.autograd.grad(value, x)[0].numpy()

    found = scipy.optimize.minimize(value_and_gradient, start.numpy(), jac=True, method="L-BFGS-B")
    return torch.from_numpy(found.x)


SOLVERS = {
    "float64": {
        "ours": partial(with_optimizer, toc.LBFGS, torch.float64),
        "torch": partial(with_optimizer, torch.optim.LBFGS, torch.float64),
        "SciPy": with_scipy,
    },
    "float32": {
        "ours": partial(with_optimizer, toc.LBFGS, torch.float32),
        "torch": partial(with_optimizer, torch.optim.LBFGS, torch.float32),
    },
}


def cases() -> Iterator[tuple[str, str, object, Tensor]]:
    for kind, factors in DISTANCES.items():
        for factor in factors:
            for problem in PROBLEMS:
                start = torch.tensor(problem.start, dtype=torch.float64)
                start = factor * start if start.any() or factor == 1 else start + factor
                yield kind, f"{problem.name} × {factor}", problem, start
    problem = logistic_regression()
    yield problem.name, problem.name, problem, torch.tensor(problem.start, dtype=torch.float64)


def measure() -> Iterator[Row]:
    for kind, name, problem, start in cases():
        for dtype, by_name in SOLVERS.items():
            for contender, solve in by_name.items():
                calls = []

                def counted(x: Tensor, problem: object = problem, calls: list = calls) -> Tensor:
                    calls.append(None)
                    return problem.loss(x)

                try:
                    solved = problem.is_solved(solve(counted, start))
                except (RuntimeError, IndexError):
                    # An overflow at the start, or in torch's search.
                    solved = False
                yield {
                    "workload": f"{kind}, {dtype}",
                    "problem": name,
                    "contender": contender,
                    "solved": solved,
                    "evaluations": len(calls),
                }


def table(rows: list[Row]) -> str:
    contenders, lines = distinct(rows, "contender"), []
    for workload in distinct(rows, "workload"):
        runs = [row for row in rows if row["workload"] == workload]
        failed = {row["problem"] for row in runs if not row["solved"]}
        problems = distinct(runs, "problem")
        cells = []
        for contender in contenders:
            own = [row for row in runs if row["contender"] == contender]
            shared = sum(row["evaluations"] for row in own if row["problem"] not in failed)
            cells.append(f"{sum(row['solved'] for row in own)} ({shared:,})" if own else "")
        lines.append([workload, str(len(problems)), *cells])
    return markdown(["Solved (evaluations on those that all solve)", "of", *contenders], lines)
