"""Learns digits online with the delta rule: one sample, one step."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torch_optim_cuda as toc
from examples import data
from examples.options import positive
from examples.train import accuracy

SAMPLES_PER_CHECK = 200


def learn(images: data.Images, width: int, epochs: int) -> list[tuple[int, float]]:
    """Returns the held-out accuracy, in percent, against the number of samples seen."""
    model = nn.Sequential(
        nn.Flatten(),
        toc.nn.DeltaLinear(images.train_x[0].numel(), width),
        toc.nn.DeltaLinear(width, width, activation="relu"),
        toc.nn.DeltaLinear(width, data.CLASSES, activation=None),
    ).to(images.train_x.device)
    optimizer = toc.DeltaRule(model.parameters(), lr=0.01)
    order: Tensor = torch.cat([torch.randperm(len(images.train_x)) for _ in range(epochs)])
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(order))
    curve = [(0, accuracy(model, images))]
    for seen, index in enumerate(order.tolist(), 1):
        x, y = images.train_x[index : index + 1], images.train_y[index : index + 1]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        if seen % SAMPLES_PER_CHECK == 0 or seen == len(order):
            curve.append((seen, accuracy(model, images)))
    return curve


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="single samples suit a CPU at this size")
    parser.add_argument("--width", type=positive, default=512)
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--plot", type=Path, default=Path("out/online.png"))
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    images, start = data.digits(args.device), time.perf_counter()
    seen, accuracies = zip(*learn(images, args.width, args.epochs), strict=True)
    seconds = time.perf_counter() - start
    print(
        f"{accuracies[-1]:.1f}% on held-out digits after {seen[-1]:,} samples, in {seconds:.1f} s"
    )

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(seen, accuracies)
    axes.set(
        xlabel="Samples seen",
        ylabel="Held-out accuracy (%)",
        ylim=(70, 100),
        title="Online learning",
    )
    axes.grid(alpha=0.3)
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=120)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
