"""A result in words and short tables, for the terminal and the report alike."""

from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

Figures = dict[str, Any]


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    """A figure to about three digits."""
    if value is None:
        return "-"
    if abs(value) >= 100:
        return f"{value:,.{int(abs(value) < 1000)}f}"
    return f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.3g}"


def sentence(figures: Figures) -> str:
    """The result of a run on labelled rows."""
    ours, argmax, positive = figures["decisions"], figures["argmax"], figures["positive"]
    text = f"On {figures['rows']:,} rows, the decisions cost {number(ours['cost'])} a row"
    if figures["calibrated"]:
        text += f", against {number(argmax['cost'])} for plain argmax"
    if ours["recall"] is None:
        return text + "."
    found = "each class on average" if positive is None else f"class {positive!r}"
    return f"{text}, and find {ours['recall']:.0%} of {found}."


def scores_grid(figures: Figures) -> Grid:
    sides = {"Decisions": figures["decisions"]}
    if figures["calibrated"]:
        sides["Plain argmax"] = figures["argmax"]
    names = {
        "recall": "Recall",
        "precision": "Precision",
        "cost": "Cost a row",
        "savings": "Savings",
    }
    rows = [[name, *(number(side[key]) for side in sides.values())] for key, name in names.items()]
    ranking = f"Average precision (chance {number(figures['ap_chance'])})"
    return Grid(["", *sides], [[ranking, *[number(figures["ap"])] * len(sides)], *rows])


def ranking_grid(methods: list[Figures]) -> Grid:
    def spread(values: list[float]) -> str:
        return "{} ({} to {})".format(*map(number, values))

    rows = [
        [m["name"], spread(m["cost"]), spread(m["ap"]), number(m["savings"]), f"{m['seconds']:.1f}"]
        for m in methods
    ]
    return Grid(
        ["Method", "Cost a row (95%)", "Average precision (95%)", "Savings", "Seconds"], rows
    )


def show(grid: Grid, *lines: str) -> None:
    """Print a table, then ``lines``, on standard output."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, title in enumerate(grid.header):
        table.add_column(title, justify="right" if position else "left")
    for row in grid.rows:
        table.add_row(*row)
    console.print(table)
    for line in lines:
        console.print(line, soft_wrap=True)
