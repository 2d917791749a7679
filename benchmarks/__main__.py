"""Runs benchmark suites, and rewrites docs/results.md and docs/results.png.

Suites that are not run keep their rows from benchmarks/results.json.
"""

import argparse
import json
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import (
    accuracy,
    batch,
    bounded,
    burgers,
    chart,
    delta,
    dense,
    lbfgs,
    mirror,
    robustness,
    sparse,
    training_step,
)
from benchmarks.tables import Row

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
CPU_THREADS = 2


class Suite(NamedTuple):
    title: str
    device: str
    measure: Callable[[argparse.Namespace], Iterable[Row]]
    table: Callable[[list[Row]], str]


SUITES = {
    "dense": Suite(
        "The update alone",
        "cuda",
        lambda args: dense.measure("cuda", compile_peer=args.compile_peer),
        dense.table,
    ),
    "dense-cpu": Suite(
        "The update alone, on the CPU", "cpu", lambda _: dense.measure("cpu"), dense.table
    ),
    "sparse": Suite("Sparse rows", "cuda", lambda _: sparse.measure("cuda"), sparse.table),
    "sparse-cpu": Suite(
        "Sparse rows, on the CPU", "cpu", lambda _: sparse.measure("cpu"), sparse.table
    ),
    "mirror": Suite(
        "Mirror descent",
        "cuda",
        lambda args: mirror.measure("cuda", compile_peer=args.compile_peer),
        mirror.table,
    ),
    "mirror-cpu": Suite(
        "Mirror descent, on the CPU", "cpu", lambda _: mirror.measure("cpu"), mirror.table
    ),
    "training-step": Suite(
        "AdaHessian's whole training step",
        "cuda",
        lambda _: training_step.measure(),
        training_step.table,
    ),
    "accuracy": Suite(
        "AdaHessian's training quality",
        "cuda",
        lambda args: accuracy.measure(args.fashion_mnist),
        accuracy.table,
    ),
    "lbfgs": Suite("L-BFGS's own time", "cuda", lambda _: lbfgs.measure("cuda"), lbfgs.table),
    "lbfgs-cpu": Suite(
        "L-BFGS's own time, on the CPU", "cpu", lambda _: lbfgs.measure("cpu"), lbfgs.table
    ),
    "burgers": Suite(
        "L-BFGS on Burgers' equation", "cuda", lambda _: burgers.measure(), burgers.table
    ),
    "robustness": Suite(
        "L-BFGS on standard problems", "cpu", lambda _: robustness.measure(), robustness.table
    ),
    "delta": Suite("The delta rule", "cuda", lambda _: delta.measure("cuda"), delta.table),
    "delta-cpu": Suite(
        "The delta rule, on the CPU", "cpu", lambda _: delta.measure("cpu"), delta.table
    ),
    "bounded": Suite("Bounds", "cpu", lambda _: bounded.measure(), bounded.table),
    "obstacle": Suite(
        "A large obstacle problem", "cuda", lambda _: bounded.measure_large(), bounded.large_table
    ),
    "batch": Suite(
        "Batches of Rosenbrock problems", "cuda", lambda _: batch.measure("cuda"), batch.table
    ),
    "batch-cpu": Suite(
        "Batches of Rosenbrock problems, on the CPU",
        "cpu",
        lambda _: batch.measure("cpu"),
        batch.table,
    ),
}


def hardware(device: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, {processor}, torch {torch.__version__}"
    return f"{processor}, {CPU_THREADS} threads, torch {torch.__version__}"


def write(results: dict[str, dict]) -> None:
    RESULTS.write_text(json.dumps(results, ensure_ascii=False).replace("{", "\n{").lstrip() + "\n")
    parts = [
        "# Results",
        "`make bench` writes this page. [Benchmarks](benchmarks.md) has the method.",
        "![The headline figures](results.png)",
    ]
    for name, suite in SUITES.items():
        if name in results:
            source = f"`make bench ARGS={name}` on {results[name]['hardware']}."
            parts += [f"## {suite.title}", source, suite.table(results[name]["rows"])]
    (ROOT / "docs" / "results.md").write_text("\n\n".join(parts) + "\n")
    chart.draw(results, ROOT / "docs" / "results.png")


def main() -> None:
    usable = [name for name, s in SUITES.items() if s.device == "cpu" or torch.cuda.is_available()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    parser.add_argument(
        "--compile-peer", action="store_true", help="also compile torch's Adadelta, for minutes"
    )
    args = parser.parse_args()
    if unusable := set(args.suites) - set(usable):
        parser.error(f"this machine can run {', '.join(usable)}, but not {', '.join(unusable)}")

    torch.set_num_threads(CPU_THREADS)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in args.suites or usable:
        suite = SUITES[name]
        rows = [
            {
                key: float(f"{value:.5g}") if type(value) is float else value
                for key, value in row.items()
            }
            for row in suite.measure(args)
        ]
        print(f"## {suite.title}\n\n{suite.table(rows)}\n", flush=True)
        results[name] = {"hardware": hardware(suite.device), "rows": rows}
        write(results)


if __name__ == "__main__":
    main()
