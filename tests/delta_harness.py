"""A network of DeltaLinear layers, beside torch's layers under a float64 reference."""

import pytest
import references
import torch
from references import wide
from torch import nn

import torch_optim_cuda as toc
from torch_optim_cuda.delta import owners
from torch_optim_cuda.delta.gradient import factors_of

ACTIVATIONS = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "relu": nn.ReLU, "none": nn.Identity}


@pytest.fixture(autouse=True)
def factors_at_any_size(monkeypatch):
    monkeypatch.setattr(owners, "LEAST_FACTORED", {"cpu": 1, "cuda": 1})


def plain_twin(layer):
    linear = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None).double()
    linear.load_state_dict(layer.state_dict())
    return nn.Sequential(linear, ACTIVATIONS[layer.activation]())


class Networks:
    """The first layer's factors pay for up to 11 samples. The square one runs twice."""

    def __init__(self, device, dtype=torch.float64, **options):
        first, shared = toc.nn.DeltaLinear(131, 68), toc.nn.DeltaLinear(68, 68, False, "sigmoid")
        self.ours = nn.Sequential(first, shared, shared).to(device, dtype)
        twin = plain_twin(shared)
        self.theirs = nn.Sequential(plain_twin(first), twin, twin)
        self.optimizer = toc.DeltaRule(self.ours.parameters(), **options)
        self.reference = references.DeltaRule(self.theirs.parameters(), **options)
        self.weight = first.weight

    def batch(self, *leading):
        return torch.randn(*leading, 131).to(self.weight)

    def backward(self, *leading):
        x = self.batch(*leading)
        self.ours(x).square().sum().backward()
        self.theirs(wide(x)).square().sum().backward()

    def both(self, function):
        return [function(model) for model in (self.ours, self.theirs)]

    def step(self):
        for optimizer in (self.optimizer, self.reference):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, *batch_sizes):
        for size in batch_sizes:
            self.backward(size)
            self.step()

    def has_factors(self):
        return factors_of(self.weight.grad) is not None

    def check(self):
        tolerance = 1e-10 if self.weight.dtype == torch.float64 else 3e-5
        ours, theirs = self.both(lambda model: [wide(param) for param in model.parameters()])
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def first_weight(model):
    return next(model.parameters())
