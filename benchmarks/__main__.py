"""Runs benchmark suites, and rewrites docs/results.md and docs/results.png.

Suites that are not run keep their rows from benchmarks/results.json.
"""

import argparse
import json
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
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
    sharded,
    sparse,
    training_step,
    wide,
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


def on_both_devices(
    name: str, title: str, module: ModuleType, *, compiles: bool = False
) -> dict[str, Suite]:
    def on_gpu(args: argparse.Namespace) -> Iterable[Row]:
        return module.measure("cuda", **({"compile_peer": args.compile_peer} if compiles else {}))

    return {
        name: Suite(title, "cuda", on_gpu, module.table),
        f"{name}-cpu": Suite(
            f"{title}, on the CPU", "cpu", lambda _: module.measure("cpu"), module.table
        ),
    }


def plain(title: str, device: str, module: ModuleType) -> Suite:
    return Suite(title, device, lambda _: module.measure(), module.table)


SUITES = {
    **on_both_devices("dense", "The update alone", dense, compiles=True),
    **on_both_devices("sparse", "Sparse rows", sparse),
    "training-step": plain("AdaHessian's whole training step", "cuda", training_step),
    "accuracy": Suite(
        "AdaHessian's training quality",
        "cuda",
        lambda args: accuracy.measure(args.fashion_mnist),
        accuracy.table,
    ),
    **on_both_devices("lbfgs", "L-BFGS's own time", lbfgs),
    "burgers": plain("L-BFGS on Burgers' equation", "cuda", burgers),
    "robustness": plain("L-BFGS on standard problems", "cpu", robustness),
    "bounded": plain("Bounds", "cpu", bounded),
    "obstacle": Suite(
        "A large obstacle problem", "cuda", lambda _: bounded.measure_large(), bounded.large_table
    ),
    **on_both_devices("batch", "Batches of Rosenbrock problems", batch),
    **on_both_devices("mirror", "Mirror descent", mirror, compiles=True),
    **on_both_devices("delta", "The delta rule", delta),
    "sharded": Suite(
        "The host's time under FSDP2", "cuda", lambda _: sharded.measure("cuda"), sharded.table
    ),
    **on_both_devices("wide", "Inputs that nothing was tuned to", wide),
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


def record(name: str, result: dict) -> None:
    """Reads the results afresh, since another process may have finished a suite meanwhile."""
    write((json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {name: result})


def run(name: str, args: argparse.Namespace) -> None:
    def log(**entry: object) -> None:
        if args.log:
            with args.log.open("a") as file:
                print(json.dumps({"suite": name} | entry, ensure_ascii=False), file=file)

    suite, rows = SUITES[name], []
    for row in suite.measure(args):
        rows.append({key: float(f"{x:.5g}") if type(x) is float else x for key, x in row.items()})
        log(row=rows[-1])
    result = {"hardware": hardware(suite.device), "rows": rows}
    log(result=result)
    record(name, result)
    print(f"## {suite.title}\n\n{suite.table(rows)}\n", flush=True)


def main() -> None:
    usable = [name for name, s in SUITES.items() if s.device == "cpu" or torch.cuda.is_available()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    parser.add_argument(
        "--compile-peer", action="store_true", help="also compile the large peers, for minutes"
    )
    parser.add_argument("--log", type=Path, help="append each row to this file as it comes")
    parser.add_argument("--record", type=Path, help="run nothing: take a log's finished suites")
    args = parser.parse_args()
    if args.record:
        for entry in map(json.loads, args.record.read_text().splitlines()):
            if "result" in entry:
                record(entry["suite"], entry["result"])
        return
    if unusable := set(args.suites) - set(usable):
        parser.error(f"this machine can run {', '.join(usable)}, but not {', '.join(unusable)}")

    torch.set_num_threads(CPU_THREADS)
    for name in args.suites or usable:
        run(name, args)


if __name__ == "__main__":
    main()
