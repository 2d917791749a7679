"""The models that the benchmarks train, and the shapes of their parameters."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 64
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class GPT(nn.Module):
    """GPT-2's architecture. The default size is its smallest, with the vocabulary padded."""

    def __init__(
        self, vocabulary: int = 50304, context: int = 1024, width: int = 768, layers: int = 12
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        x = self.blocks(F.embedding(text[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(x, self.tokens).flatten(0, 1), text[:, 1:].flatten())


def resnet50() -> nn.Module:
    from torchvision.models import resnet50  # Slow to import, and few benchmarks need it.

    return resnet50()


def parameter_shapes() -> dict[str, list[torch.Size]]:
    with torch.device("meta"):
        models = {"ResNet-50": resnet50(), "GPT-2": GPT()}
    return {
        "10 small tensors": [torch.Size([32, 32]), torch.Size([32])] * 5,
        **{name: [param.shape for param in model.parameters()] for name, model in models.items()},
        "2,000 tensors": [torch.Size([900 + 37 * index % 200]) for index in range(2000)],
    }
