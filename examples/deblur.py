"""Restores a blurred photograph from photon counts, with three mirror maps.

python -m examples.deblur
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from torch.nn.functional import poisson_nll_loss
from tqdm import trange

import torch_optim_cuda as toc
from examples.options import positive

BRIGHTEST = 2000  # Photons for a white pixel.
DARK_COUNT = 1
BLUR_PIXELS = 2.0

# The loss's curvature at a pixel goes as 1 / x, and only the entropy map matches it. So the other
# two have no rate that suits both the shadows and the sky. Each has the best of a few.
RATES = {"negative_entropy": 1.0, "log_barrier": 1e-3, "euclidean": 30.0}


class Run(NamedTuple):
    image: Tensor
    decibels: list[float]


def photograph(stride: int, device: str) -> Tensor:
    """In linear light, with the usual gamma undone."""
    colours = torch.tensor(load_sample_image("china.jpg"), device=device)[::stride, ::stride]
    return BRIGHTEST * (colours.float().mean(2) / 255) ** 2.2


def as_seen(image: Tensor) -> Tensor:
    return (image / BRIGHTEST).clamp(0, 1) ** (1 / 2.2)


def peak_signal_to_noise(image: Tensor, truth: Tensor) -> float:
    return -10 * (as_seen(image) - as_seen(truth)).square().mean().log10().item()


def expose(image: Tensor) -> Tensor:
    """The expected counts, behind a lens with a Gaussian blur that wraps around the edges."""
    rows = torch.fft.fftfreq(image.shape[0], device=image.device)[:, None]
    columns = torch.fft.rfftfreq(image.shape[1], device=image.device)
    lens = (-2 * (torch.pi * BLUR_PIXELS) ** 2 * (rows**2 + columns**2)).exp()
    return torch.fft.irfft2(torch.fft.rfft2(image) * lens, image.shape) + DARK_COUNT


def restore(counts: Tensor, truth: Tensor, mirror_map: str, steps: int) -> Run:
    image = nn.Parameter(counts + 1)
    optimizer = toc.MirrorDescent([image], RATES[mirror_map], mirror_map, momentum=0.5)
    decibels = []
    for _ in trange(steps, desc=mirror_map, leave=False):
        optimizer.zero_grad()
        expected = expose(image).clamp(min=DARK_COUNT)  # Euclidean steps go below zero.
        poisson_nll_loss(expected, counts, log_input=False, reduction="sum").backward()
        optimizer.step()
        decibels.append(peak_signal_to_noise(image.detach(), truth))
    return Run(image.detach(), decibels)


def plot(truth: Tensor, counts: Tensor, runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    *panels, chart = figure.subplots(2, 2).flat
    images = {"scene": truth, "counts": counts, "negative_entropy": runs["negative_entropy"].image}
    for panel, (title, image) in zip(panels, images.items(), strict=True):
        panel.imshow(as_seen(image).cpu(), cmap="gray", vmin=0, vmax=1)
        panel.set(title=title, xticks=[], yticks=[])
    for name, run in runs.items():
        chart.plot(range(1, len(run.decibels) + 1), run.decibels, label=name)
    chart.set(xlabel="step", ylabel="peak signal to noise, dB")
    chart.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--stride", type=positive, default=1, help="take every so many pixels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("out/deblur.png"))
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    truth = photograph(args.stride, args.device)
    counts = torch.poisson(expose(truth))
    print(f"{'counts':<18}{peak_signal_to_noise(counts, truth):6.2f} dB")
    runs = {}
    for name in RATES:
        run = runs[name] = restore(counts, truth, name, args.steps)
        negative = int((run.image < 0).sum())
        print(f"{name:<18}{run.decibels[-1]:6.2f} dB, {negative:,} pixels below zero")
    plot(truth, counts, runs, args.plot)
    print(f"The images are in {args.plot}")


if __name__ == "__main__":
    main()
