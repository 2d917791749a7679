"""Markdown tables from a suite's rows."""

from collections.abc import Callable, Iterable
from typing import Any

Row = dict[str, Any]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}"


def distinct(rows: Iterable[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *lines])


def pivot(rows: list[Row], corner: str, cell: Callable[[Row], str]) -> str:
    """One line for each contender, and one column for each workload."""
    cells = {(row["contender"], row["workload"]): cell(row) for row in rows}
    workloads = distinct(rows, "workload")
    return markdown(
        [corner, *workloads],
        (
            [contender, *(cells.get((contender, workload), "") for workload in workloads)]
            for contender in distinct(rows, "contender")
        ),
    )
