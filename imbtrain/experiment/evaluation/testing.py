"""Test a run on labelled rows, so that its decisions there are those of real life."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.data.drift import drifted
from imbtrain.data.labelled import Labelled, time_values
from imbtrain.data.leaks.copies import row_hashes
from imbtrain.data.schema import Schema
from imbtrain.data.splits import Splits
from imbtrain.data.table import Table
from imbtrain.decision import Budget
from imbtrain.experiment.budgets import budget_groups, rivals, weighted_actions
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.scorer import Decisions, Scorer

_LEAST_ROWS = 20


def on_rows(run: Scorer, rows: Labelled, unknown: Counter[str] | None = None) -> Evaluation:
    """The evaluation on rows that stand for a whole file."""
    logits, costs = run.table_logits(rows.table, unknown), run.schema.costs.matrix(rows.table)
    return among(run, rows, np.arange(len(rows)), run.decide(logits, costs, rows.table))


def on_table(run: Scorer, table: Table, allow_seen: bool) -> tuple[Evaluation, Labelled, list[str]]:
    """The evaluation on a further table's labelled rows, those rows, and notes on them."""
    schema = run.schema
    (rows, notes), unknown = schema.labelled(table), Counter[str]()
    if not len(rows):
        raise ValueError(f"{table.source} has no labels. Use imbtrain predict to score it.")
    rows.table = schema.encoder.with_numbers_read(rows.table)
    if run.memory.seen.occur_in(row_hashes(schema.encoder, rows.table)):
        notes.append("The model was trained on some of these rows, so the figures are too good.")
        if not allow_seen:
            raise ValueError(
                f"{table.source} holds rows that the model was trained on, so its figures would be "
                "too good. Use newer rows, read the run's own report.html, or pass --allow_seen."
            )
    rows = schema.with_groups(rows)
    _check_costs(schema, rows)
    return on_rows(run, rows, unknown), rows, notes + drifted(schema.usual_gaps, unknown, len(rows))


def _check_costs(schema: Schema, rows: Labelled) -> None:
    """A cost column can be new to the run, or be filled in at another time than it was."""
    found = replace(schema.costs, typical={})
    keep = {
        rows.table.find(name, "data.keep") for name in schema.options.keep if rows.table.has(name)
    }
    if len(rows) >= _LEAST_ROWS:
        found.learn_typical(rows.table, rows.labels, rows.weights, keep)
    for name in found.typical.keys() - schema.costs.typical.keys():
        raise ValueError(
            f"In {rows.table.source}, the cost {name!r} is filled in only once the outcome is "
            "known, so deciding on it would give the label away. Use its mean, or what each row "
            "would cost."
        )


def on_test_rows(run: Scorer, splits: Splits, out_of_fold: Tensor | None) -> Evaluation:
    """The evaluation on a split's test rows.

    Args:
        run: Trained on ``splits``.
        splits: They must have test rows.
        out_of_fold: For each training row, logits from members that never saw it, or NaN.
    """
    test, whole = splits.tables.test, splits.tables.whole
    assert test is not None
    if not isinstance(run.rule, Budget) or run.schema.options.test_path:
        return on_rows(run, test)
    # The test rows are a sample, so they compete with the other rows of their days.
    is_tested = whole.table.frame.index.isin(test.table.frame.index)
    groups = budget_groups(whole.table, run.budget_column)
    rows = whole.take(np.flatnonzero(rivals(groups, is_tested, whole.times)))
    rows.left_out = whole.left_out
    logits, numbers = run.table_logits(rows.table), rows.table.frame.index
    is_held_out = ~numbers.isin(splits.tables.train.table.frame.index)
    if out_of_fold is not None:
        places = splits.tables.train.table.frame.index.get_indexer(numbers)
        is_known = (places >= 0) & ~out_of_fold[places, 0].isnan().numpy()
        logits[is_known] = out_of_fold[places[is_known]]
        is_held_out |= is_known
    decided = run.decide(logits, run.schema.costs.matrix(rows.table), rows.table)
    return among(run, rows, numbers.get_indexer(test.table.frame.index), decided, is_held_out)


def _crowding(run: Scorer, rows: Labelled, groups: NDArray[Any]) -> NDArray[np.float64]:
    """For each row, how many times as many rows its group has with those that are left out."""
    distinct, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    totals = sizes.astype(float)
    for table in filter(len, rows.left_out):
        others = budget_groups(table, run.budget_column)
        if rows.times is not None:  # as in rivals
            others = others[time_values(table, run.schema.options.time) >= rows.times.min()]
        totals += pd.Series(others).value_counts().reindex(distinct, fill_value=0).to_numpy()
    return (totals / sizes)[member]


def among(
    run: Scorer,
    rows: Labelled,
    tested: NDArray[np.intp],
    decided: Decisions,
    is_held_out: NDArray[np.bool_] | None = None,
) -> Evaluation:
    """The evaluation on the ``tested`` ones of ``rows``, all of which share any budget."""
    schema, (scores, actions), scarce = run.schema, decided, None
    weights, costs = _counts(rows, run), schema.costs.matrix(rows.table)
    if isinstance(rule := run.rule, Budget):
        groups, foreseen = (
            budget_groups(rows.table, run.budget_column),
            schema.costs.foreseen(costs),
        )
        loads = _crowding(run, rows, groups) * (1 if weights is None else weights)
        scarce = run.scarce_action(np.bincount(pd.factorize(groups)[0], loads).max())
        if scarce is None or (loads == 1).all():
            actions = rule(scores, foreseen, groups)
        else:
            strata = 2 * rows.labels + np.isin(np.arange(len(rows)), tested)
            judged = np.ones(len(rows), bool) if is_held_out is None else is_held_out
            actions = weighted_actions(
                rule, scarce, scores, foreseen, groups, loads, strata, judged
            )
    own = rows.take(tested)
    return Evaluation(
        schema,
        torch.from_numpy(own.labels),
        costs[tested],
        None if weights is None else torch.from_numpy(weights[tested]),
        scores[tested],
        actions[tested],
        run.spec.calibrated,
        own.groups,
        own.times,
        scarce,
    )


def _counts(rows: Labelled, run: Scorer) -> NDArray[Any] | None:
    """How many real-life rows each row stands for. Under a true rate, one class is complete."""
    options = run.schema.options
    weights = rows.real_life_weights(run.schema.classes, options)
    if weights is None or options.true_rate is None:
        return weights
    return weights / (weights if rows.weights is None else weights / rows.weights).min()
