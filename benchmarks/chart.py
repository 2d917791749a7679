"""The chart of the headline figures."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.tables import Row, distinct, number

OURS, PEER, FLOOR = "#1f6fb2", "#b8b8b8", "#444444"
COLUMNS = 3


def bars(axes: Axes, title: str, unit: str, values: dict[str, float]) -> None:
    names = sorted(values, key=values.__getitem__, reverse=True)
    colours = [OURS if "ours" in name else FLOOR if name == "floor" else PEER for name in names]
    drawn = axes.barh(names, [values[name] for name in names], color=colours)
    axes.bar_label(drawn, [number(values[name]) for name in names], padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set(xlabel=unit, xticks=[])
    axes.margins(x=0.2)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def times(rows: list[Row], leave_out: tuple[str, ...], scale: float, **match: str) -> dict:
    return {
        row["contender"]: row["us"] / scale
        for row in rows
        if all(row[key].startswith(start) for key, start in match.items())
        and not row["contender"].startswith(leave_out)
    }


def draw(results: dict[str, dict], path: Path) -> None:
    panels = []
    if "dense" in results:
        rows = results["dense"]["rows"]
        values = times(rows, ("ours, ", "target"), 1, optimizer="Adadelta", workload="ResNet-50")
        panels.append(("Adadelta step, ResNet-50", "µs", values))
    if "training-step" in results:
        values = times(results["training-step"]["rows"], ("ours, ", "fused"), 1e3, workload="GPT-2")
        panels.append(("AdaHessian training step, GPT-2", "ms", values))
    if "burgers" in results:
        rows = results["burgers"]["rows"]
        values = {
            name: statistics.median(row["seconds"] for row in rows if row["contender"] == name)
            for name in distinct(rows, "contender")
        }
        panels.append(("L-BFGS, Burgers' equation", "s for 1,000 iterations", values))
    if "batch" in results:
        rows = [row | {"us": row["ms"]} for row in results["batch"]["rows"]]
        panels.append(
            (
                "10,000 Rosenbrock problems",
                "ms for 50 iterations",
                times(rows, (), 1, workload="10,000 × 32"),
            )
        )
    if "sparse" in results:
        leave_out = ("ours, ", "torch Adadelta")
        rows = [row for row in results["sparse"]["rows"] if row["workload"] == "10M × 64"]
        panels.append(("Sparse step, 10M × 64", "µs", times(rows, leave_out, 1)))
    if "delta" in results:
        rows = [row for row in results["delta"]["rows"] if row["workload"] == "batch 1"]
        panels.append(("Delta rule update, 8,192 × 8,192", "µs", times(rows, (), 1, part="Update")))
    if panels:
        lines = -(-len(panels) // COLUMNS)
        figure = Figure(figsize=(4.6 * COLUMNS, 2.4 * lines), layout="constrained")
        for index, panel in enumerate(panels, 1):
            bars(figure.add_subplot(lines, COLUMNS, index), *panel)
        figure.savefig(path, dpi=120)
