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


def test_an_attribute_that_was_made_under_vmap_is_left_alone(device):
    model, x = nn.Linear(3, 1, device=device), torch.randn(4, 3, device=device)
    model.register_forward_hook(lambda module, _, y: setattr(module, "last", y.detach()))
    optimizer = toc.AdaHessian(model.parameters(), lr=0.01)
    closure = closure_for(model, lambda: torch.vmap(model)(x).square().sum())
    assert optimizer.step(closure) > optimizer.step(closure)


def test_a_buffer_beside_the_weights_in_one_storage_advances_once(device):
    model, flat = nn.Linear(3, 1, bias=False), torch.ones(4, device=device)
    model.weight = nn.Parameter(flat[None, :3])
    model.register_buffer("count", flat[3:].data)
    model.register_forward_pre_hook(lambda module, _: (module.count.add_(1), None)[1])
    closure = closure_for(model, lambda: model(flat.new_ones(3)).square().sum())
    toc.AdaHessian(model.parameters()).step(closure)
    assert model.count.item() == 2
