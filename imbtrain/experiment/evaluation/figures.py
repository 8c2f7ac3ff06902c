"""The figures of an evaluation, each with its interval."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imbtrain.experiment.evaluation.decided import DecidedRows
from imbtrain.experiment.evaluation.intervals import Draws, interval
from imbtrain.functional import metrics

# From each row's place and value, and the number of places, to the sum at each place.
Sums = Callable[[Tensor, Tensor, int], Tensor]

RATES = ("recall", "precision", "cost", "savings")
TOTALS = ("cases", "alerts", "caught", "total_cost", "cost_of_nothing", "saved")
_BANDS, _LEAST_CLASSES = 3, 6


class Evaluation(DecidedRows):
    def figures(self) -> dict[str, Any]:
        """Every figure, as plain containers. An undefined one is None."""
        return _plain(_figures(self))


def _figures(evaluation: DecidedRows) -> dict[str, Any]:
    names, labels, masses = evaluation.schema.classes.names, evaluation.labels, evaluation.masses
    summary = metrics.summary(evaluation.scores, labels, weights=evaluation.weights)
    shown = ["ap", "ap_chance", "roc_auc", *["brier", "calibration_error"] * evaluation.calibrated]
    draws, sizes = Draws(evaluation), torch.tensor(evaluation.schema.counts)
    ours, ours_ends = _measured(evaluation, draws, lambda rows: rows.actions)
    argmax, argmax_ends = _measured(evaluation, draws, _likeliest)
    changes = draws.ranking([1] if len(names) == 2 else labels.unique().tolist())
    by_class = decision_figures(draws.rows, draws.rows.actions, partial(draws.sums, by_class=True))
    columns = {
        "rows": labels.bincount(minlength=len(names)),
        "share": labels.bincount(masses, len(names)) / masses.sum(),
        "recall": ours["recalls"],
        "recall_interval": (interval(by_class["recalls"]) + 0 * ours["recalls"]).T,
    }
    if evaluation.calibrated:
        columns["mean_probability"] = masses @ evaluation.scores.double() / masses.sum()
    return {
        "rows": len(labels),
        "real_life_rows": masses.sum(),
        "positive": names[1] if len(names) == 2 else None,
        "calibrated": evaluation.calibrated,
        "priced": not evaluation.schema.costs.assumed,
        "classes": {
            name: {key: values[i] for key, values in columns.items()}
            for i, name in enumerate(names)
        },
        **{key: summary[key] for key in shown},
        "decisions": {key: ours[key] for key in RATES},
        "argmax": {key: argmax[key] for key in RATES},
        "totals": {key: ours[key] for key in TOTALS},
        "intervals": {
            **{key: interval(each).add(summary[key]).clamp(0, 1) for key, each in changes.items()},
            "decisions": {key: ours_ends[key] for key in RATES},
            "argmax": {key: argmax_ends[key] for key in RATES},
            "totals": {key: ours_ends[key] for key in TOTALS},
        },
        "by_class_size": [
            {
                "classes": [names[i] for i in band],
                "training_rows": list(sizes[band].aminmax()) if len(sizes) else None,
                "recall": recall,
                "interval": ends,
            }
            for band, recall, ends in zip(
                _bands(evaluation), ours["bands"], ours_ends["bands"].T, strict=True
            )
        ],
        "confusion": _confusion(evaluation),
    }


def decision_figures(
    rows: DecidedRows, actions: Tensor, sums: Sums = lambda *parts: parts[0].bincount(*parts[1:])
) -> dict[str, Tensor]:
    """What ``actions`` achieve. Each figure has the leading axes that ``sums`` gives."""
    labels, masses, flags, schema = rows.labels, rows.masses, rows.flags(actions), rows.schema
    count = len(schema.classes)
    actual, flagged, right = (
        sums(places, values, count + 1)[..., :count]
        for places, values in (
            (labels, masses),
            (flags, masses),
            (labels, masses * (flags == labels)),
        )
    )
    common = schema.common
    counted = [1] if count == 2 else labels.unique().tolist()
    recalls, precisions = right / actual, (right / flagged)[..., counted]

    def total(values: Tensor) -> Tensor:
        return sums(torch.zeros_like(labels), masses * values, 1)[..., 0]

    paid = total(rows.costs.incurred(actions, labels))
    if rows.costs.per_example:
        constant = torch.stack([total(costs) for costs in rows.costs.given(labels).T], -1)
    else:
        constant = actual @ rows.costs.by_action.T.double()
    allowed = [action for action in range(constant.shape[-1]) if action != rows.scarce]
    totals = torch.cat([actual.sum(-1, keepdim=True), paid[..., None], constant[..., allowed]], -1)
    nothing = constant[..., schema.plain_actions[common]]
    bands = [recalls[..., band].nanmean(-1, keepdim=True) for band in _bands(rows)]
    return {
        "recall": recalls[..., counted].mean(-1),
        "precision": precisions[..., 0] if count == 2 else precisions.nan_to_num().mean(-1),
        "cost": metrics.mean_cost_of(totals),
        "savings": metrics.savings_of(totals),
        "cases": actual.sum(-1) - actual[..., common],
        "alerts": total(flags != common),
        "caught": right.sum(-1) - right[..., common],
        "total_cost": paid,
        "cost_of_nothing": nothing,
        "saved": nothing - paid,
        "recalls": recalls,
        "bands": torch.cat([recalls[..., :0], *bands], -1),
    }


def _measured(
    evaluation: DecidedRows, draws: Draws, decide: Callable[[DecidedRows], Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The figures of what ``decide`` does, and the ends of their intervals."""
    values = decision_figures(evaluation, decide(evaluation))
    drawn = decision_figures(draws.rows, decide(draws.rows), draws.sums)
    ends = {
        key: interval(each) if each.numel() else each.new_empty(2, 0) for key, each in drawn.items()
    }
    # An undefined figure has no interval, whatever the imagined rows would give it.
    return values, {key: each + 0 * values[key] for key, each in ends.items()}


def _likeliest(rows: DecidedRows) -> Tensor:
    return torch.tensor(rows.schema.plain_actions)[rows.scores.argmax(1)]


def _bands(evaluation: DecidedRows) -> list[list[int]]:
    """Many classes in thirds, from the largest down."""
    order = np.argsort(np.negative(evaluation.schema.shares), kind="stable")
    is_many = len(order) >= _LEAST_CLASSES
    return [band.tolist() for band in np.array_split(order, _BANDS)] if is_many else []


def _confusion(evaluation: DecidedRows) -> list[dict[str, Any]]:
    """The rows and their total cost, for each class and action that occur together."""
    names, actions = evaluation.schema.classes.names, list(evaluation.schema.costs.actions)
    cell, masses = evaluation.labels * len(actions) + evaluation.actions, evaluation.masses
    rows = cell.bincount(masses)
    paid = cell.bincount(masses * evaluation.costs.incurred(evaluation.actions, evaluation.labels))
    return [
        {
            "actual": names[i // len(actions)],
            "action": actions[i % len(actions)],
            "rows": rows[i],
            "cost": paid[i],
        }
        for i in rows.nonzero()[:, 0].tolist()
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        values = list(map(_plain, value))
        return None if None in values else values
    return None if isinstance(value, float) and not math.isfinite(value) else value
