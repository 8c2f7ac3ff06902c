"""A result in words and short tables, for the terminal and the report alike."""

from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from imbtrain.cli.formats import count, number, percent, ranged, span

Figures = dict[str, Any]


class Grid(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def sentence(figures: Figures) -> str:
    """The result of a run on labelled rows, as totals."""
    totals, positive = figures["totals"], figures["positive"]
    rows = f"{figures['rows']:,} rows"
    if count(figures["real_life_rows"]) != count(figures["rows"]):
        rows += f" that stand for {count(figures['real_life_rows'])}"
    cases = "cases of the rarer classes" if positive is None else f"cases of {positive!r}"
    text = (
        f"On {rows}, {count(totals['alerts'])} alerts catch {count(totals['caught'])} of "
        f"{count(totals['cases'])} {cases}"
    )
    if positive is None:
        text += f". The mean recall of the classes is {percent(figures['decisions']['recall'])}"
    if not figures["priced"]:
        return text + "."
    saved = totals["saved"]
    return (
        f"{text}. That costs {number(totals['total_cost'])}, against "
        f"{number(totals['cost_of_nothing'])} for doing nothing, which "
        f"{'saves' if saved >= 0 else 'loses'} {number(abs(saved))}."
    )


def totals_grid(figures: Figures) -> Grid:
    shown = {"alerts": ("Alerts", count), "caught": ("Cases caught", count)}
    if figures["priced"]:
        shown["saved"] = "Saved against doing nothing", number
    values, ends = figures["totals"], figures["intervals"]["totals"]
    rows = [[name, form(values[key]), span(ends[key], form)] for key, (name, form) in shown.items()]
    return Grid(["", "Total", "On as many fresh rows (95%)"], rows)


def scores_grid(figures: Figures) -> Grid:
    sides = {"decisions": "Decisions (95% interval)"}
    if figures["calibrated"]:
        sides["argmax"] = "Plain argmax (likeliest class)"
    shown = {
        "recall": ("Recall: cases caught", percent),
        "precision": ("Precision: alerts that are right", percent),
        "cost": ("Cost a row", number),
        "savings": ("Savings against the best constant action", percent),
    }
    ends = figures["intervals"]
    rows = [
        [name, *(ranged(figures[side][key], ends[side][key], form) for side in sides)]
        for key, (name, form) in shown.items()
    ]
    ranking = f"Average precision (by chance {number(figures['ap_chance'])})"
    rows.append([ranking, ranged(figures["ap"], ends["ap"], number), ""][: len(sides) + 1])
    return Grid(["", *sides.values()], rows)


def classes_grid(figures: Figures) -> Grid:
    header = ["Class", "Rows", "Share", "Recall (95% interval)", "Mean probability"]
    rows = [
        [
            name,
            count(own["rows"]),
            percent(own["share"]),
            ranged(own["recall"], own["recall_interval"], percent),
            percent(own.get("mean_probability")),
        ]
        for name, own in figures["classes"].items()
    ]
    width = len(header) - (not figures["calibrated"])
    return Grid(header[:width], [row[:width] for row in rows])


def sizes_grid(figures: Figures) -> Grid:
    rows = [
        [
            f"The {len(band['classes'])} {which} classes",
            span(band["training_rows"], count),
            ranged(band["recall"], band["interval"], percent),
        ]
        for which, band in zip(
            ("largest", "middle", "smallest"), figures["by_class_size"], strict=False
        )
    ]
    return Grid(["Class size", "Training rows each", "Mean recall (95% interval)"], rows)


def importance_grid(figures: Figures, most: int) -> Grid:
    shares = list(figures.get("importance", {}).items())[:most]
    rows = [[name, f"{share:.0%}"] for name, share in shares if share >= 0.005]
    return Grid(["Columns that matter most", "Share of the model's skill"], rows)


def ranking_grid(methods: list[Figures]) -> Grid:
    rows = [
        [
            method["name"],
            ranged(method["cost"][0], method["cost"][1:], number),
            ranged(method["savings"], method["savings_interval"], percent),
            ranged(method["ap"][0], method["ap"][1:], number),
            number(method["seconds"]),
        ]
        for method in methods
    ]
    scores = (f"{name} (95% interval)" for name in ("Cost a row", "Savings", "Average precision"))
    return Grid(["Method", *scores, "Seconds"], rows)


def show_result(figures: Figures, ranking: Grid | None = None) -> None:
    grids = totals_grid(figures), ranking or scores_grid(figures), sizes_grid(figures)
    facts = (f"{topic}: {fact}" for topic, fact in figures["setup"].items())
    show(figures["summary"], *grids, importance_grid(figures, 5), *facts)


def show(*parts: Grid | str) -> None:
    """Print lines and tables on standard output. A table with no rows is left out."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    for part in parts:
        if isinstance(part, str):
            console.print(part, soft_wrap=True)
        elif part.rows:
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
            for position, title in enumerate(part.header):
                table.add_column(title, justify="right" if position else "left")
            for row in part.rows:
                table.add_row(*row)
            console.print(table)
