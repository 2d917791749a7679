"""AdaHessian with its defaults, on models that stop implementations built on double backward."""

import pytest
import torch
from harness import closure_for
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import torch_optim_cuda as toc


def fused_attention(device):
    model = nn.Linear(16, 48, device=device)
    x = torch.randn(4, 1, 8, 16, device=device)
    return model, lambda: F.mse_loss(F.scaled_dot_product_attention(*model(x).chunk(3, -1)), x)


def ctc(device):
    model = nn.Linear(16, 5, device=device)
    x, labels = torch.randn(6, 2, 16, device=device), torch.randint(1, 5, (2, 3), device=device)
    return model, lambda: F.ctc_loss(model(x).log_softmax(-1), labels, [6, 6], [3, 3])


def embedding_bag(device):
    model = nn.EmbeddingBag(20, 4, device=device)
    bags = torch.randint(20, (8, 3), device=device)
    return model, lambda: (model(bags) - 1).square().mean()


def hardsigmoid(device, run=lambda model, x: model(x)):
    model = nn.Sequential(nn.Linear(4, 8), nn.Hardsigmoid(), nn.Linear(8, 1)).to(device)
    x = torch.randn(32, 4, device=device, requires_grad=True)
    return model, lambda: F.mse_loss(run(model, x), x.detach().sum(1, keepdim=True))


def compiled(device):
    return hardsigmoid(device, torch.compile(lambda model, x: model(x), backend="aot_eager"))


def reentrant_checkpointing(device):
    return hardsigmoid(device, lambda model, x: checkpoint(model, x, use_reentrant=True))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "make", [fused_attention, ctc, embedding_bag, hardsigmoid, compiled, reentrant_checkpointing]
)
def test_trains(device, make):
    model, loss = make(device)
    optimizer = toc.AdaHessian(model.parameters())
    history = [optimizer.step(closure_for(optimizer, loss)).item() for _ in range(100)]
    assert history[-1] < 0.5 * history[0]


def test_relu_network_with_l1_loss_trains_as_adam_does(device):
    data = load_diabetes()
    x, y = (
        torch.tensor(scale(a), device=device).float() for a in (data.data, data.target[:, None])
    )
    final = []
    for kind in (torch.optim.Adam, toc.AdaHessian):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
        optimizer = kind(model.parameters())
        closure = closure_for(model, lambda model=model: F.l1_loss(model(x), y))
        history = [optimizer.step(closure).item() for _ in range(300)]
        assert max(history) < 3
        final.append(history[-1])
    assert final[1] < 1.1 * final[0]
