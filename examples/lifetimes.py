"""Fits a decay curve to every pixel of an image stack, as in fluorescence lifetime imaging.

Each pixel counts photons in time bins, at the rate amplitude·exp(−t / lifetime) + background. The
stack is simulated from a photograph (danielbuechele, CC BY 2.0, through scikit-learn), so the true
lifetimes are known.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.optimize
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from torch import Tensor

import torch_optim_cuda as toc
from examples.options import positive

TIMES = torch.linspace(0, 12, 32)  # Nanoseconds.
# Amplitude in hundreds of photons, lifetime and background: units that make all three near 1.
LOWER, UPPER = torch.tensor([0.0, 0.2, 0.01]), torch.tensor([20.0, 8.0, 50.0])


def rates(fit: Tensor, times: Tensor) -> Tensor:
    amplitude, lifetime, background = fit[..., None].unbind(-2)
    return 100 * amplitude * torch.exp(-times / lifetime) + background


def deviance(fit: Tensor, times: Tensor, counts: Tensor) -> Tensor:
    """The Poisson negative log-likelihood, less that of a perfect fit."""
    expected = rates(fit, times)
    return (expected - counts + counts * (counts.clamp_min(1) / expected).log()).sum(-1)


def scene(stride: int) -> Tensor:
    """Brightness sets the amplitude, and colour the lifetime."""
    red, green, blue = torch.tensor(load_sample_image("china.jpg"))[::stride, ::stride].unbind(-1)
    lifetime = (2.5 + (red.float() - blue.float()) / 30).clamp(0.5, 5)
    return torch.stack([0.5 + green / 100, lifetime, torch.full_like(lifetime, 1)], -1)


def first_guess(counts: Tensor) -> Tensor:
    ones = torch.ones_like(counts[:, 0])
    return torch.stack([counts[:, 0] / 100, 2 * ones, ones], -1)


def fit_all(counts: Tensor) -> toc.Result:
    times = TIMES.to(counts.device)
    return toc.minimize(
        lambda fit: deviance(fit, times, counts),
        first_guess(counts),
        bounds=(LOWER, UPPER),
        batched=True,
        cuda_graph=counts.is_cuda,
    )


def fit_with_scipy(counts: np.ndarray, start: np.ndarray) -> float:
    """One pixel's lifetime, with the gradient written out so that SciPy runs at its best."""
    times = TIMES.double().numpy()

    def value_and_gradient(fit: np.ndarray) -> tuple[float, np.ndarray]:
        decay = 100 * np.exp(-times / fit[1])
        expected = fit[0] * decay + fit[2]
        residual = 1 - counts / expected
        gradient = (
            decay @ residual,
            fit[0] / fit[1] ** 2 * (decay * times) @ residual,
            residual.sum(),
        )
        value = (expected + counts * np.log(counts.clip(1) / expected) - counts).sum()
        return value, np.array(gradient)

    bounds = scipy.optimize.Bounds(LOWER.numpy(), UPPER.numpy())
    return scipy.optimize.minimize(value_and_gradient, start, jac=True, bounds=bounds).x[1]


def plot(counts: Tensor, truth: Tensor, fitted: Tensor, path: Path) -> None:
    figure = Figure(figsize=(14, 3.4), layout="constrained")
    photons, *lifetimes = figure.subplots(1, 3)
    photons.imshow(counts.sum(-1).numpy(), cmap="gray")
    photons.set(title="Photons", xticks=[], yticks=[])
    for axes, title, values in zip(lifetimes, ("True", "Fitted"), (truth, fitted), strict=True):
        image = axes.imshow(values.numpy(), vmin=0.5, vmax=5, cmap="viridis")
        axes.set(title=f"{title} lifetime", xticks=[], yticks=[])
    figure.colorbar(image, ax=lifetimes, label="ns")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--stride", type=positive, help="take every nth pixel (default: 1, or 3 on a CPU)"
    )
    parser.add_argument("--plot", type=Path, default=Path("out/lifetimes.png"))
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    truth = scene(args.stride or (3 if args.device == "cpu" else 1))
    stack = torch.poisson(rates(truth, TIMES))
    counts = stack.flatten(0, 1)
    fit_all(counts[:4].to(args.device))  # Loads the kernels.
    start = time.perf_counter()
    result = fit_all(counts.to(args.device))
    lifetimes = result.x[:, 1].cpu()
    seconds = time.perf_counter() - start
    print(f"{len(counts):,} pixels in {seconds:.2f} s on {args.device}: {result}")

    sample = torch.randperm(len(counts))[:300]
    pixels = counts[sample].double()
    start = time.perf_counter()
    theirs = list(map(fit_with_scipy, pixels.numpy(), first_guess(pixels).numpy()))
    estimate = (time.perf_counter() - start) * len(counts) / len(sample)
    gap = (lifetimes[sample] - torch.tensor(theirs)).abs().max()
    print(f"A SciPy loop would take {estimate:.1f} s, judged by {len(sample)} pixels.")
    print(f"On those, the lifetimes differ by at most {gap:.1e} ns.")
    plot(stack, truth[..., 1], lifetimes.view(truth.shape[:2]), args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
