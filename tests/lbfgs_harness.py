"""Small problems for the L-BFGS tests."""

import torch
from torch import nn

import torch_optim_cuda as toc
from benchmarks.bounded_problems import rosenbrock

TORCH_DEFAULTS = {"line_search_fn": None, "tolerance_grad": 1e-7, "tolerance_change": 1e-9}


class Fit:
    """One parameter, a function of it, and an optimizer."""

    def __init__(self, function, start, device, dtype=torch.float64, kind=toc.LBFGS, **options):
        self.x = nn.Parameter(torch.as_tensor(start, dtype=dtype).to(device, copy=True))
        self.function, self.calls = function, 0
        self.optimizer = kind([self.x], **options)

    def closure(self):
        self.calls += 1
        self.optimizer.zero_grad()
        loss = self.function(self.x).sum()
        loss.backward()
        return loss

    def step(self):
        self.optimizer.step(self.closure)
        return getattr(self.optimizer, "result", None)

    def solve(self, steps=100):
        for _ in range(steps):
            if (result := self.step()).converged:
                return result
        raise AssertionError(f"no convergence: {result}")


def valley(device, dtype=torch.float64, size=2, **options):
    return Fit(rosenbrock, [-1.2, 1] * (size // 2), device, dtype, **options)
