"""Mirror descent in float64 and in exact arithmetic. It shares no code with the package."""

import math
from decimal import Decimal
from fractions import Fraction

import torch
from references import reals

REMAINDERS = {
    "negative_entropy": "log_remainder",
    "signed_entropy": "log_remainder",
    "p_norm": "power_remainder",
    "elastic_net": "dual_remainder",
}


def project(y):
    """Onto the simplex along the last dimension, by sorting."""
    ordered = y.sort(descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, y.shape[-1] + 1, device=y.device)
    return (y - thresholds.amax(-1, keepdim=True)).clamp(min=0)


def solve_barrier(a, b):
    """a / (b + λ) with sum 1 along the last dimension, by bisection."""
    b = b - b.amin(-1, keepdim=True)
    low, high = (a - b).amax(-1, keepdim=True), a.sum(-1, keepdim=True)
    for _ in range(56):
        middle = (low * high).sqrt()
        heavy = (a / (b + middle)).sum(-1, keepdim=True) > 1
        low, high = middle.where(heavy, low), high.where(heavy, middle)
    return a / (b + low)


def on_simplex(mirror_map, x, step, dim):
    x, step = x.movedim(dim, -1), step.movedim(dim, -1)
    result = {
        "euclidean": lambda: project(x - step),
        "negative_entropy": lambda: (x.log() - step).softmax(-1),
        "log_barrier": lambda: solve_barrier(torch.ones_like(x), 1 / x + step),
        "reverse_kl": lambda: solve_barrier(x, 1 + step),
    }[mirror_map]()
    return result.movedim(-1, dim)


def elementwise(group, x, step, remainder):
    """Sets the remainder too, but only for the elastic net: nothing else here underflows."""
    mirror_map, p, l1 = group["mirror_map"], group["p"], group["l1"]
    if mirror_map == "euclidean":
        return x - step
    if mirror_map in ("negative_entropy", "signed_entropy"):
        return x * (-step * x.sign()).exp()
    if mirror_map in ("log_barrier", "reverse_kl"):
        denominator = 1 + (step * x if mirror_map == "log_barrier" else step)
        return x / denominator.where(denominator > 0, 0.5)
    if mirror_map == "p_norm":
        dual = x.sign() * x.abs() ** (p - 1) - step
        return dual.sign() * dual.abs() ** (1 / (p - 1))
    dual = remainder.where(x == 0, x + l1 * x.sign()) - step
    remainder.copy_(dual.where(dual.abs() <= l1, 0))
    return torch.nn.functional.softshrink(dual, l1)


class MirrorDescent(torch.optim.Optimizer):
    def __init__(self, params, **options):
        defaults = {
            "mirror_map": "negative_entropy",
            "simplex_dim": None,
            "momentum": 0,
            "weight_decay": 0,
            "floor": 0,
            "maximize": False,
            "p": 2,
            "l1": 0,
        }
        super().__init__(params, defaults | options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update(group, param)

    def _update(self, group, param):
        state, x, dim = self.state[param], reals(param), group["simplex_dim"]
        direction = reals(-param.grad if group["maximize"] else param.grad)
        direction = direction + group["weight_decay"] * x
        if group["momentum"]:
            buffer = reals(state.setdefault("momentum_buffer", torch.zeros_like(param)))
            direction = buffer.mul_(group["momentum"]).add_(direction)
        name = REMAINDERS.get(group["mirror_map"])
        remainder = reals(state.setdefault(name, torch.zeros_like(param))) if name else None
        step = group["lr"] * direction
        if dim is None:
            x.copy_(elementwise(group, x, step, remainder))
        elif x.numel() > 0:
            x, step = torch.atleast_1d(x, step)
            moved = on_simplex(group["mirror_map"], x, step, dim)
            x.copy_((1 - group["floor"]) * moved + group["floor"] / x.shape[dim])


def exact_on_simplex(mirror_map, x, step):
    """The minimiser of step·y + D(y, x) for one row of floats, however extreme they are."""
    x, step = list(map(Fraction, x)), list(map(Fraction, step))
    if mirror_map == "euclidean":
        y = [weight - s for weight, s in zip(x, step, strict=True)]
        ordered = sorted(y, reverse=True)
        threshold = max((sum(ordered[:k]) - 1) / k for k in range(1, len(y) + 1))
        return [float(max(value - threshold, 0)) for value in y]
    if mirror_map == "negative_entropy":
        logs = [
            math.log(weight) - float(min(s - min(step), 10**6))
            for weight, s in zip(x, step, strict=True)
        ]
        return torch.tensor(logs, dtype=torch.float64).softmax(0).tolist()
    if mirror_map == "log_barrier":
        a, b = [Fraction(1)] * len(x), [1 / weight + s for weight, s in zip(x, step, strict=True)]
    else:
        a, b = x, step
    a, b = (
        [Decimal(value.numerator) / value.denominator for value in values]
        for values in (a, [value - min(b) for value in b])
    )
    low, high = min(a), sum(a)
    for _ in range(70):
        middle = (low * high).sqrt()
        heavy = sum(top / (bottom + middle) for top, bottom in zip(a, b, strict=True)) > 1
        low, high = (middle, high) if heavy else (low, middle)
    return [float(top / (bottom + low)) for top, bottom in zip(a, b, strict=True)]
