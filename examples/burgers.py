"""Solves Burgers' equation with a physics-informed network: Adam first, then L-BFGS.

u_t + u·u_x = ν·u_xx on −1 ≤ x ≤ 1, 0 ≤ t ≤ 1, with u(0, x) = −sin πx and u(t, ±1) = 0

python -m examples.burgers
"""

import argparse
import math
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm, trange

import torch_optim_cuda as toc
from examples.options import positive

VISCOSITY = 0.01 / math.pi
WIDTHS = (2, 50, 50, 50, 50, 1)
ITERATIONS_PER_STEP = 500


class Points(NamedTuple):
    """Rows of (t, x)."""

    inside: Tensor
    edge: Tensor
    edge_values: Tensor


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(WIDTHS):
        linear = nn.Linear(inputs, outputs)
        nn.init.xavier_normal_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def sample(count: int, device: str) -> Points:
    inside = torch.rand(count, 2) * torch.tensor([1, 2]) - torch.tensor([0, 1])
    x, t = torch.linspace(-1, 1, 200), torch.linspace(0, 1, 100)
    edge = torch.stack([torch.cat([0 * x, t, t]), torch.cat([x, 0 * t - 1, 0 * t + 1])], 1)
    values = torch.cat([-torch.sin(math.pi * x), 0 * t, 0 * t])[:, None]
    return Points(inside.to(device), edge.to(device), values.to(device))


def closure_for(model: nn.Module, points: Points) -> Callable[[], Tensor]:
    params = list(model.parameters())
    t, x = (column.clone().requires_grad_() for column in points.inside.split(1, 1))

    def closure() -> Tensor:
        model.zero_grad()
        u = model(torch.cat([t, x], 1))
        u_t, u_x = torch.autograd.grad(u.sum(), (t, x), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        residual = u_t + u * u_x - VISCOSITY * u_xx
        loss = residual.square().mean() + (model(points.edge) - points.edge_values).square().mean()
        loss.backward(inputs=params)
        return loss

    return closure


def exact(t: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angle = math.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t)[..., None] * nodes)
    kernel = weights * np.exp(-np.cos(angle) / (2 * math.pi * VISCOSITY))
    return -(np.sin(angle) * kernel).sum(-1) / kernel.sum(-1)


def plot(
    t: np.ndarray, x: np.ndarray, found: np.ndarray, reference: np.ndarray, path: Path
) -> None:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    field, *slices = figure.subplots(1, 4, width_ratios=[1.6, 1, 1, 1])
    figure.colorbar(field.pcolormesh(t, x, found, cmap="RdBu_r"))
    field.set(xlabel="t", ylabel="x", title="u(t, x) from the network")
    for axes, row in zip(slices, (len(t) // 4, len(t) // 2, 3 * len(t) // 4), strict=True):
        axes.plot(x[row], reference[row], color="0.7", linewidth=4, label="exact")
        axes.plot(x[row], found[row], label="network")
        axes.set(xlabel="x", title=f"t = {t[row, 0]:.2f}")
    slices[0].legend(loc="lower left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=positive, default=10_000)
    parser.add_argument("--adam-steps", type=int, default=300)
    parser.add_argument("--iterations", type=int, default=3000, help="of L-BFGS")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("out/burgers.png"))
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = network().to(args.device)
    closure = closure_for(model, sample(args.points, args.device))
    adam, loss = torch.optim.Adam(model.parameters()), closure()
    for _ in trange(args.adam_steps, desc="Adam", leave=False):
        loss = adam.step(closure)
    print(f"After {args.adam_steps} steps of Adam: loss {loss.item():.2e}")

    optimizer = toc.LBFGS(model.parameters(), cuda_graph=args.device.startswith("cuda"))
    start = time.perf_counter()
    with tqdm(total=args.iterations, desc="L-BFGS", leave=False) as bar:
        while True:
            optimizer.param_groups[0]["max_iter"] = min(ITERATIONS_PER_STEP, bar.total - bar.n)
            optimizer.step(closure)
            bar.update(optimizer.result.iterations)
            if optimizer.result.status != "max_iter" or bar.n >= bar.total:
                break
    seconds = time.perf_counter() - start
    print(f"After {bar.n} iterations of L-BFGS ({seconds:.1f} s): loss {optimizer.result.loss:.2e}")

    t, x = np.meshgrid(np.linspace(0, 1, 101), np.linspace(-1, 1, 256), indexing="ij")
    grid = torch.from_numpy(np.stack([t, x], -1)).float().to(args.device)
    found, reference = model(grid).detach().squeeze(-1).cpu().numpy(), exact(t, x)
    print(f"Relative error: {np.linalg.norm(found - reference) / np.linalg.norm(reference):.2e}")
    plot(t, x, found, reference, args.plot)
    print(f"The solution is in {args.plot}")


if __name__ == "__main__":
    main()
