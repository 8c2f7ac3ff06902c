"""How a result came about, in the user's words."""

from typing import Any

import numpy as np

from imbtrain.cli.formats import listed, number, percent
from imbtrain.data.labelled import Labelled, time_values
from imbtrain.data.schema import Schema
from imbtrain.data.splits import Tables
from imbtrain.decision import BestThreshold, Budget, RecallFloor
from imbtrain.experiment.scorer import Scorer

_MOST_COSTS = 16


def setup_of(run: Scorer, split: str) -> dict[str, str]:
    schema = run.schema
    facts = {"Costs": _costs(schema), "Decisions": _rule(run), "Test rows": split}
    if names := list(schema.encoder.places()):
        facts["Columns used"] = f"{len(names):,}: {listed(names, 30)}."
    for kind, own in schema.encoder.contents.embedders.items():
        revision = f" at revision {own.revision[:12]}" * bool(own.revision)
        state = "fine-tuned" if own.factors else "frozen"
        facts[f"Encoder of {kind}s"] = f"{own.name}{revision}, {state}."
    by_reason: dict[str, list[str]] = {}
    for name, reason in schema.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    if by_reason:
        parts = (f"{listed(names)} ({reason})" for reason, names in by_reason.items())
        facts["Columns left out"] = "; ".join(parts) + "."
    return facts


def split_of(schema: Schema, tables: Tables) -> str:
    options, test = schema.options, tables.test
    assert test is not None
    if options.test_path:
        return f"{len(test):,} rows of {options.test_path}{period(schema, test)}."
    which = "drawn at random within each class"
    if options.time is not None:
        which = f"the latest by {options.time}{period(schema, test)}"
    trained = f"The measured model learnt from {len(tables.train):,} others"
    trained += period(schema, tables.train)
    return f"{len(test):,} rows, {which}. {trained}.{kept_apart(schema)}"


def kept_apart(schema: Schema) -> str:
    names = list(map(str, schema.group_columns))
    return f" No {' or '.join(names)} is on both sides." if names else ""


def period(schema: Schema, rows: Labelled) -> str:
    """The first and last time of ``rows`` in brackets, if they have times."""
    name = schema.options.time
    if name is None or not rows.table.has(name):
        return ""
    times = time_values(rows.table, name, local=True)
    ends: Any = [f"{end:,.10g}" for end in (times.min(), times.max())]
    if rows.table.column(name, "data.time").looks_like_dates():
        ends = (np.array([times.min(), times.max()]) * 86_400).round().astype("datetime64[s]")
        ends = np.datetime_as_string(ends, "D")
    return " ({} to {})".format(*ends)


def _costs(schema: Schema) -> str:
    costs, names = schema.costs, schema.classes.names
    if costs.assumed:
        return "None were given, so each class counts as much as any other, however rare it is."

    def price(cost: float | str) -> str:
        if not isinstance(cost, str):
            return f"{cost:,.10g}"
        mean = costs.typical.get(cost)
        return f"the row's {cost}" + (
            "" if mean is None else f" (decided on its mean, {number(mean)})"
        )

    if len(names) == 2 and list(costs.actions) == names:
        (passed, missed), (alarm, caught) = costs.actions.values()
        cells = {"A false alert": alarm, "a missed case": missed, "a caught case": caught}
        cells["a row rightly passed"] = passed
    else:
        cells = {
            f"{action} for a row of {name}": cost
            for action, row in costs.actions.items()
            for name, cost in zip(names, row, strict=True)
        }
    priced = [f"{what} costs {price(cost)}" for what, cost in cells.items() if cost]
    return listed(priced, _MOST_COSTS) + "."


def _rule(run: Scorer) -> str:
    rule = run.rule
    if isinstance(rule, RecallFloor):
        recall, confidence = map(percent, (rule.recall, rule.confidence))
        return f"The fewest alerts that catch {recall} of the cases, with {confidence} confidence."
    if isinstance(rule, BestThreshold):
        return f"An alert for each row above the threshold that was best for {rule.objective}."
    if not run.spec.calibrated:
        return "Each row gets the action that the model scores highest."
    cheapest = "Each row gets the action with the least expected cost"
    if not isinstance(rule, Budget):
        return f"{cheapest}. There is no budget."
    action = run.actions[run.scarce_action(np.inf) or 0]
    scope = "in each file" if run.budget_column is None else f"for each {run.budget_column}"
    return (
        f"{cheapest}, with a budget of {rule.limit:,} times {action!r} {scope}. "
        "Test rows that are a sample get only their share of it."
    )
