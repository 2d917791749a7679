"""What a module changes in its forward pass advances once for each finite-difference step."""

import pytest
import torch
from harness import assert_same, closure_for
from torch import nn

import torch_optim_cuda as toc


class Counting(nn.Linear):
    def __init__(self, device):
        super().__init__(3, 1, device=device)
        self.register_buffer("rebound", torch.zeros((), device=device))
        self.register_buffer("grown", torch.zeros(0, device=device))
        self.register_buffer("alias", self.weight.detach()[0])
        self.attribute, self.bias_alias = torch.zeros((), device=device), self.bias.detach()
        self.teacher = nn.Parameter(torch.zeros((), device=device), requires_grad=False)
        self.listed = nn.Parameter(torch.zeros((), device=device), requires_grad=False)

    def forward(self, x):
        self.rebound.data = self.rebound.data + 1
        self.grown.resize_(len(self.grown) + 1).zero_()
        self.attribute += 1
        self.teacher.data = self.teacher.data + 1
        self.listed.data += 1
        return super().forward(x) * self.rebound


@pytest.mark.parametrize("named", [False, True])
def test_state_of_every_kind_advances_once(device, named):
    model, x = Counting(device), torch.randn(4, 3, device=device)
    optimizer = toc.AdaHessian(model.parameters(), lr=0, buffers=[model.listed, *[model] * named])
    hidden, before = [model], [model.weight.clone(), model.bias.clone()]
    for _ in range(5):
        optimizer.step(closure_for(optimizer, lambda: hidden[0](x).square().mean()))
    counts = model.rebound, len(model.grown), model.attribute, model.teacher, model.listed
    assert list(map(float, counts)) == [5] * 5
    assert_same([model.weight, model.bias], before)


def test_a_lazy_module_of_another_optimizer_keeps_its_sizes(device):
    model, critic = nn.Linear(3, 4, device=device), nn.LazyLinear(2, device=device)
    optimizer, x = toc.AdaHessian(model.parameters()), torch.ones(1, 3, device=device)
    optimizer.step(closure_for(optimizer, lambda: critic(model(x)).square().sum()))
    assert critic.in_features == 4
