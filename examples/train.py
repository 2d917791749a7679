"""Trains one network with each optimizer, beside torch's.

python -m examples.train
python -m examples.train --fashion-mnist /usr/share/datasets/fashion-mnist
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import trange

import torch_optim_cuda as toc
from examples import data, networks
from examples.options import positive

BATCH = 128


class Method(NamedTuple):
    optimizer: Callable[..., torch.optim.Optimizer]
    double_backward: bool = False
    batch: int = BATCH


_LBFGS = {"max_iter": 4, "max_eval": 8, "line_search_fn": "strong_wolfe"}
METHODS = {
    "torch.optim.Adadelta": Method(torch.optim.Adadelta),
    "toc.Adadelta": Method(toc.Adadelta),
    "torch.optim.Adam": Method(torch.optim.Adam),
    "toc.AdaHessian": Method(toc.AdaHessian),
    "toc.AdaHessian, exact": Method(toc.AdaHessian, double_backward=True),
    "toc.DeltaRule": Method(partial(toc.DeltaRule, lr=0.1)),
    "toc.MirrorDescent": Method(
        partial(toc.MirrorDescent, lr=0.05, mirror_map="elastic_net", l1=0.01, momentum=0.9)
    ),
    # L-BFGS takes several iterations on each batch, and needs large ones.
    "torch.optim.LBFGS": Method(partial(torch.optim.LBFGS, **_LBFGS), batch=8 * BATCH),
    "toc.LBFGS": Method(partial(toc.LBFGS, **_LBFGS), batch=8 * BATCH),
}


class Checkpoint(NamedTuple):
    images: int
    loss: float
    accuracy: float


class Run(NamedTuple):
    curve: list[Checkpoint]
    seconds_per_step: float


@torch.no_grad()
def accuracy(model: nn.Module, images: data.Images) -> float:
    model.eval()
    guesses = torch.cat([model(x).argmax(1) for x in images.test_x.split(1000)])
    model.train()
    return 100 * (guesses == images.test_y).float().mean().item()


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, method: Method, x: Tensor, y: Tensor
) -> Tensor:
    if method.double_backward:
        loss = cross_entropy(model(x), y)
        params = list(model.parameters())
        grads = torch.autograd.grad(loss, params, create_graph=True)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        return loss

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure)


def train(model: nn.Module, method: Method, images: data.Images, steps: int, label: str) -> Run:
    """With a cosine schedule, on as many images as `steps` batches of the usual size hold."""
    stride = method.batch // BATCH
    steps = max(steps // stride, 1)
    optimizer = method.optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = torch.randint(len(images.train_x), (steps, method.batch)).to(images.train_x.device)
    losses, curve, seconds = [], [], []
    for step in trange(1, steps + 1, desc=label, leave=False):
        x, y = images.train_x[batches[step - 1]], images.train_y[batches[step - 1]]
        start = time.perf_counter()
        losses.append(train_step(model, optimizer, method, x, y).item())
        seconds.append(time.perf_counter() - start)
        scheduler.step()
        if step % max(steps // 15, 1) == 0 or step == steps:
            recent = statistics.fmean(losses[-max(20 // stride, 1) :])
            curve.append(Checkpoint(step * method.batch, recent, accuracy(model, images)))
    return Run(curve, statistics.median(seconds))


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, run in runs.items():
        # Dashed and on top, since torch's curve may lie exactly on ours.
        style = {"linestyle": "--", "zorder": 3} if name.startswith("torch") else {}
        images, losses, accuracies = zip(*run.curve, strict=True)
        left.semilogy(images, losses, **style)
        right.plot(images, accuracies, label=name, **style)
    left.set(xlabel="images seen", ylabel="training loss")
    right.set(xlabel="images seen", ylabel="test accuracy, %")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--fashion-mnist", type=Path, metavar="FOLDER", help="train a ResNet-8 on these files"
    )
    parser.add_argument("--steps", type=positive, default=800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("out/training.png"))
    args = parser.parse_args(arguments)

    if args.fashion_mnist is None:
        images, network = data.digits(args.device), partial(networks.perceptron, 8 * 8)
    else:
        try:
            images, network = data.fashion_mnist(args.fashion_mnist, args.device), networks.resnet8
        except ValueError as error:
            parser.error(str(error))

    print(f"{args.steps * BATCH:,} images each, on {args.device}. A step includes backward.")
    print(f"{'optimizer':<24}{'test accuracy':>14}{'time per step':>16}")
    runs = {}
    for name, method in METHODS.items():
        torch.manual_seed(args.seed)
        run = runs[name] = train(network().to(args.device), method, images, args.steps, name)
        print(f"{name:<24}{run.curve[-1].accuracy:>13.1f}%{run.seconds_per_step * 1e3:>13.2f} ms")
    plot(runs, args.plot)
    print(f"The curves are in {args.plot}")


if __name__ == "__main__":
    main()
