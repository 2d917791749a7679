"""Least-squares test problems of Moré, Garbow and Hillstrom (1981), with their data and minima."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.datasets import load_breast_cancer
from torch import Tensor, cat, exp, stack


class Problem(NamedTuple):
    name: str
    loss: Callable[[Tensor], Tensor]
    start: list[float]
    minima: tuple[float, ...]
    """The global minimum's value, and those of the local ones that the paper lists."""

    def is_solved(self, x: Tensor) -> bool:
        """In float64: five digits of a minimum, or 1e-10 where the minimum is 0."""
        loss = self.loss(x.detach().double()).item()
        return any(abs(loss - minimum) <= (1e-5 * minimum or 1e-10) for minimum in self.minima)


PROBLEMS: list[Problem] = []


def problem(start: list[float], *minima: float) -> Callable[[Callable[[Tensor], Tensor]], None]:
    def register(residuals: Callable[[Tensor], Tensor]) -> None:
        name = residuals.__name__.replace("_", " ")
        PROBLEMS.append(Problem(name, lambda x: residuals(x).square().sum(), start, minima or (0,)))

    return register


def count(x: Tensor, last: int) -> Tensor:
    return torch.arange(1, last + 1).to(x)


@problem([-1.2, 1])
def rosenbrock(x: Tensor) -> Tensor:
    return stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


@problem([0.5, -2], 0, 48.98425)
def freudenstein_and_roth(x: Tensor) -> Tensor:
    a, b = x
    return stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@problem([0, 1])
def powell_badly_scaled(x: Tensor) -> Tensor:
    return stack([1e4 * x.prod() - 1, exp(-x).sum() - 1.0001])


@problem([1, 1])
def brown_badly_scaled(x: Tensor) -> Tensor:
    return stack([x[0] - 1e6, x[1] - 2e-6, x.prod() - 2])


@problem([1, 1])
def beale(x: Tensor) -> Tensor:
    return x.new_tensor([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** count(x, 3))


@problem([0.3, 0.4], 124.3622)
def jennrich_and_sampson(x: Tensor) -> Tensor:
    i = count(x, 10)
    return 2 + 2 * i - exp(i * x[0]) - exp(i * x[1])


@problem([-1, 0, 0])
def helical_valley(x: Tensor) -> Tensor:
    turns = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return stack([10 * (x[2] - 10 * turns), 10 * (x[:2].norm() - 1), x[2]])


@problem([1, 1, 1], 8.214877e-3, 17.42869)
def bard(x: Tensor) -> Tensor:
    y = [14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]
    u = count(x, 15)
    return x.new_tensor(y) / 100 - x[0] - u / ((16 - u) * x[1] + u.minimum(16 - u) * x[2])


@problem([0.4, 1, 0], 1.127933e-8)
def gaussian(x: Tensor) -> Tensor:
    side = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = x.new_tensor([*side, 3989, *side[::-1]]) / 1e4, (8 - count(x, 15)) / 2
    return x[0] * exp(-x[1] * (t - x[2]) ** 2 / 2) - y


@problem([0.02, 4000, 250], 87.94586)
def meyer(x: Tensor) -> Tensor:
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y += [8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return x[0] * exp(x[1] / (45 + 5 * count(x, 16) + x[2])) - x.new_tensor(y)


@problem([0, 10, 20])
def box_3d(x: Tensor) -> Tensor:
    t = count(x, 10) / 10
    return exp(-t * x[0]) - exp(-t * x[1]) - x[2] * (exp(-t) - exp(-10 * t))


@problem([3, -1, 0, 1])
def powell_singular(x: Tensor) -> Tensor:
    a, b, c, d = x
    return stack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@problem([-3, -1, -3, -1])
def wood(x: Tensor) -> Tensor:
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@problem([0.25, 0.39, 0.415, 0.39], 3.075056e-4, 1.027343e-3)
def kowalik_and_osborne(x: Tensor) -> Tensor:
    y = x.new_tensor([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = x.new_tensor([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.20)
def brown_and_dennis(x: Tensor) -> Tensor:
    t = count(x, 20) / 5
    return (x[0] + t * x[1] - exp(t)) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


@problem([1, 2, 1, 1, 1, 1], 0, 5.655650e-3)
def biggs_exp6(x: Tensor) -> Tensor:
    t = count(x, 13) / 10
    y = exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t)
    return x[2] * exp(-t * x[0]) - x[3] * exp(-t * x[1]) + x[5] * exp(-t * x[4]) - y


@problem([0] * 9, 1.399760e-6)
def watson(x: Tensor) -> Tensor:
    powers = (count(x, 29) / 29)[:, None] ** (count(x, 9) - 1)
    fit = powers[:, :-1] @ (count(x, 8) * x[1:]) - (powers @ x) ** 2 - 1
    return cat([fit, stack([x[0], x[1] - x[0] ** 2 - 1])])


@problem(list(range(1, 11)), 7.087651e-5)
def penalty_1(x: Tensor) -> Tensor:
    return cat([1e-5**0.5 * (x - 1), (x.square().sum() - 0.25)[None]])


@problem([1 - j / 10 for j in range(1, 11)])
def variably_dimensioned(x: Tensor) -> Tensor:
    total = count(x, 10) @ (x - 1)
    return cat([x - 1, stack([total, total**2])])


@problem([0.1] * 10, 0, 2.795056e-5)
def trigonometric(x: Tensor) -> Tensor:
    return 10 - x.cos().sum() + count(x, 10) * (1 - x.cos()) - x.sin()


def logistic_regression() -> Problem:
    """C = 1, on scikit-learn's raw breast cancer data (Wolberg, Street and Mangasarian)."""
    features, labels = map(torch.from_numpy, load_breast_cancer(return_X_y=True))

    def loss(x: Tensor) -> Tensor:
        logits = features.to(x) @ x[:-1] + x[-1]
        fit = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(x))
        return fit + x[:-1].square().sum() / (2 * len(labels))

    return Problem("unscaled logistic regression", loss, [0] * 31, (0.0945424,))
