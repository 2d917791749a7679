"""Problems with bounds, in float64. HS numbers are those of Hock and Schittkowski (1981)."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor
from torch.nn import functional

INF = math.inf


class Bounded(NamedTuple):
    name: str
    loss: Callable[[Tensor], Tensor]
    start: Tensor
    lower: Tensor | float = -INF
    upper: Tensor | float = INF


def vector(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64)


def rosenbrock(x: Tensor) -> Tensor:
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def table_of(name: str) -> tuple[Tensor, Tensor]:
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    return torch.from_numpy(features), torch.from_numpy(labels).double()


def standardised(features: Tensor) -> Tensor:
    return (features - features.mean(0)) / features.std(0).clamp_min(1e-12)


def least_squares(name: str, matrix: Tensor, target: Tensor, upper: float = INF) -> Bounded:
    return Bounded(
        name, lambda x: (matrix @ x - target).square().sum() / 2, zeros(matrix.shape[1]), 0, upper
    )


def on_real_data() -> Iterator[Bounded]:
    for name in ("diabetes", "wine", "breast_cancer", "digits"):
        features, labels = table_of(name)
        features, centred = standardised(features), labels - labels.mean()
        yield least_squares(f"NNLS, {name}", features, centred)
        signs = centred.sign()
        yield Bounded(
            f"logistic regression in a box, {name}",
            lambda w, a=features, s=signs: functional.softplus(-s * (a @ w)).sum(),
            zeros(features.shape[1]),
            -0.5,
            0.5,
        )
        rows, row_signs = features[:300], signs[:300]
        kernel = torch.cdist(rows, rows).square().div(-rows.shape[1]).exp()
        matrix = row_signs[:, None] * (kernel + 1) * row_signs
        yield Bounded(
            f"SVM dual, {name}", lambda a, q=matrix: a @ q @ a / 2 - a.sum(), zeros(len(rows)), 0, 1
        )
    digits = table_of("digits")[0] / 16
    for count in (30, 300):
        yield least_squares(f"NNLS, a digit from {count} others", digits[:count].T, digits[-1])
    photograph = torch.tensor(datasets.load_sample_image("china.jpg")).double().mean(2) / 255
    pixels = photograph[150:214, 150:214]
    offsets = torch.arange(64.0, dtype=torch.float64)
    blur = (offsets[:, None] - offsets).square().div(-2).exp() / math.sqrt(2 * math.pi)
    blurred = blur @ (2 * pixels - 0.4).clamp(0, 1) @ blur
    yield Bounded(
        "deblurring a photograph",
        lambda x: (blur @ x @ blur - blurred).square().sum() + 1e-2 * (x - 0.5).square().sum(),
        blurred,
        0,
        1,
    )


def membrane_energy(heights: Tensor) -> Tensor:
    """Of a square membrane whose edge is held at 0."""
    padded = functional.pad(heights, (1, 1, 1, 1))
    return (padded.diff(dim=0).square().sum() + padded.diff(dim=1).square().sum()) / 2


def obstacle(side: int, device: str = "cpu") -> Bounded:
    """A loaded membrane that rests on a bumpy floor."""
    axis = torch.linspace(0, 1, side + 2, dtype=torch.float64, device=device)[1:-1]
    floor = torch.outer(torch.sin(9.2 * axis), torch.sin(9.3 * axis)) ** 3
    return Bounded(
        f"obstacle, {side} × {side}",
        lambda u: membrane_energy(u) + u.sum() / (side + 1) ** 2,
        floor.clamp_min(0),
        floor,
    )


def torsion(side: int, angle: float) -> Bounded:
    """The stress in a twisted bar, which yields where it reaches the distance to the edge."""
    axis = torch.linspace(0, 1, side + 2, dtype=torch.float64)[1:-1]
    distance = torch.minimum(axis, 1 - axis)
    distance = torch.minimum(distance[:, None], distance)
    return Bounded(
        f"torsion, {side} × {side}, angle {angle}",
        lambda u: membrane_energy(u) - angle * u.sum() / (side + 1) ** 2,
        zeros(side, side),
        -distance,
        distance,
    )


def quadratics() -> Iterator[Bounded]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    size = 200
    for decades in (2, 4):
        basis = torch.linalg.qr(normal(size, size)).Q
        matrix = basis * torch.logspace(0, decades, size, dtype=torch.float64) @ basis.T
        centre, kinds = normal(size), torch.arange(size) % 4
        boxes = {
            "few active": (-2, 2),
            "most active": (-0.1, 0.1),
            "equal and infinite bounds": (
                vector(0.25, -INF, 0, -INF)[kinds],
                vector(0.25, 0, INF, INF)[kinds],
            ),
        }
        for name, box in boxes.items():
            yield Bounded(
                f"quadratic of condition 1e{decades}, {name}",
                lambda x, q=matrix, c=centre: (x - c) @ q @ (x - c) / 2,
                zeros(size),
                *box,
            )


def wood(x: Tensor) -> Tensor:
    first, second = x[1] - 1, x[3] - 1
    valleys = 100 * (x[1] - x[0] ** 2) ** 2 + 90 * (x[3] - x[2] ** 2) ** 2
    coupling = 10.1 * (first**2 + second**2) + 19.8 * first * second
    return valleys + (1 - x[0]) ** 2 + (1 - x[2]) ** 2 + coupling


def small() -> Iterator[Bounded]:
    yield Bounded("Rosenbrock below 0.5", rosenbrock, vector(-1.2, 1), upper=0.5)
    yield Bounded("Rosenbrock, infinite bounds", rosenbrock, vector(-1.2, 1))
    yield Bounded("Rosenbrock of 25 in a box", rosenbrock, zeros(25) + 3, 1.5, 4)
    yield Bounded("Rosenbrock of 100 below 0.8", rosenbrock, zeros(100), upper=0.8)
    yield Bounded("HS1", rosenbrock, vector(-2, 1), vector(-INF, -1.5))
    yield Bounded("HS2", rosenbrock, vector(2, 1), vector(-INF, 1.5))
    yield Bounded("HS3", lambda x: x[1] + 1e-5 * x.diff()[0] ** 2, vector(10, 1), vector(-INF, 0))
    yield Bounded("HS4", lambda x: (x[0] + 1) ** 3 / 3 + x[1], vector(1.125, 0.125), vector(1, 0))
    yield Bounded(
        "HS5",
        lambda x: x.sum().sin() + x.diff()[0] ** 2 - 1.5 * x[0] + 2.5 * x[1] + 1,
        zeros(2),
        vector(-1.5, -3),
        vector(4, 3),
    )
    yield Bounded("HS38", wood, vector(-3, -1, -3, -1), -10, 10)
    yield Bounded("HS45", lambda x: 2 - x.prod() / 120, zeros(5) + 2, 0, vector(1, 2, 3, 4, 5))
    yield Bounded(
        "HS110",
        lambda x: ((x - 2).log() ** 2 + (10 - x).log() ** 2).sum() - x.prod() ** 0.2,
        zeros(10) + 9,
        2.001,
        9.999,
    )


def bounded_problems() -> Iterator[Bounded]:
    yield from on_real_data()
    yield from (obstacle(30), obstacle(100), torsion(50, 5), torsion(50, 20))
    yield from quadratics()
    yield from small()
