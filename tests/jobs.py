"""A small, deterministic training job for each optimizer and for `minimize`."""

import pytest
import torch
from torch import nn

import torch_optim_cuda as toc


class Job:
    """A network in two groups, on one batch. It uses no global random generator."""

    def __init__(self, device, width=16):
        self.generator = torch.Generator().manual_seed(3)
        self.device, self.width, self.in_closure = device, width, lambda: None
        self.params = [nn.Parameter(self.random(*shape)) for shape in self.shapes()]
        self.x = self.random(3, width)
        self.optimizer = self.create([{"params": self.params[:1]}, {"params": self.params[1:]}])

    def random(self, *shape):
        return torch.rand(shape, generator=self.generator).add(0.1).div(self.width).to(self.device)

    def shapes(self):
        return [(self.width, self.width), (self.width,)]

    def output(self, weight, bias):
        return nn.functional.linear(self.x, weight, bias).tanh()

    def loss(self, *params):
        self.in_closure()
        return (self.output(*params) - self.x).square().sum()

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.loss(*self.params)
        loss.backward()
        return loss

    def step(self):
        self.optimizer.step(self.closure)

    def train(self, steps):
        for _ in range(steps):
            self.step()
        return self.weights()

    def weights(self):
        return torch.cat([param.detach().flatten() for param in self.params]).cpu()


class Adadelta(Job):
    create = staticmethod(toc.Adadelta)


class SparseAdadelta(Job):
    def create(self, groups):
        return toc.Adadelta(groups[::-1])  # The table comes last, when something has moved.

    def output(self, weight, bias):
        rows = torch.arange(3, device=self.device) // 2
        return nn.functional.embedding(rows, weight, sparse=True) + bias


class AdaHessian(Job):
    def shapes(self):
        return [(self.width, self.width // 2, 2), (self.width,)]  # A kernel, to average over.

    def output(self, weight, bias):
        return super().output(weight.flatten(1), bias)

    def create(self, groups):
        return toc.AdaHessian([groups[0] | {"delta": 0.02}, groups[1]], lr=0.01)


class Accumulated(AdaHessian):
    def step(self):
        self.optimizer.zero_grad()
        self.optimizer.accumulate(self.closure)
        self.optimizer.step()


class MirrorDescent(Job):
    def create(self, groups):
        own_map = {"mirror_map": (torch.log, torch.exp)}
        groups = [groups[0] | {"simplex_dim": 1}, groups[1] | own_map]
        return toc.MirrorDescent(groups, lr=0.1, momentum=0.5)


class DeltaRule(Job):
    def create(self, groups):
        self.layer = toc.nn.DeltaLinear(self.width, self.width, device="meta")
        self.layer.weight, self.layer.bias = self.params
        return toc.DeltaRule(groups, lr=0.01)

    def output(self, weight, bias):
        return self.layer(self.x)


class LBFGS(Job):
    def create(self, groups):
        return toc.LBFGS(groups, max_iter=2, history_size=5, bounds=(-9, 9))


class Minimize(Job):
    """It goes on from where the last call ended."""

    def shapes(self):
        return [(self.width, self.width)]

    def create(self, groups):
        return None

    def step(self):
        start = self.params[0]
        self.params = [toc.minimize(lambda x: self.loss(x, None), start, max_iter=2).x]


JOBS = [
    Adadelta,
    SparseAdadelta,
    AdaHessian,
    Accumulated,
    MirrorDescent,
    DeltaRule,
    LBFGS,
    Minimize,
]
every_job = pytest.mark.parametrize("kind", JOBS, ids=lambda kind: kind.__name__)
