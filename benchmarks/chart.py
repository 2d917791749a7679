"""The chart of the headline figures."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.tables import Row, distinct, number

OURS, PEER, FLOOR = "#1f6fb2", "#b8b8b8", "#444444"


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
    if panels:
        figure = Figure(figsize=(4.6 * len(panels), 2.4), layout="constrained")
        for axes, panel in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            bars(axes, *panel)
        figure.savefig(path, dpi=120)
