"""Score a run's decisions on labelled rows."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imbtrain.costs import CostMatrix
from imbtrain.data.schema import Schema
from imbtrain.functional import metrics


@dataclass
class Evaluation:
    """What a model said of labelled rows, and what was decided.

    Attributes:
        calibrated: Whether ``scores`` are probabilities.
    """

    schema: Schema
    labels: Tensor
    costs: CostMatrix
    weights: Tensor | None
    scores: Tensor
    actions: Tensor
    calibrated: bool

    def caveats(self) -> list[str]:
        return caveats(self.schema, self.calibrated)

    def flags(self, actions: Tensor) -> Tensor:
        """The class that each action treats its row as.

        Of two classes, any action but the negative class's flags the row. Of more, an extra action
        such as a review counts as no class: the index past the last.
        """
        plain = self.schema.plain_actions
        if len(plain) == 2:
            return (actions != plain[0]).long()
        classes = torch.full((self.costs.num_actions,), len(plain))
        classes[plain] = torch.arange(len(plain))
        return classes[actions]

    def figures(self) -> dict[str, Any]:
        """Every figure of the evaluation, as plain containers. An undefined one is None."""
        names, weights = self.schema.classes.names, self.weights
        summary = metrics.summary(self.scores, self.labels, weights=weights)
        shown = ["ap", "ap_chance", "roc_auc", *["brier", "calibration_error"] * self.calibrated]
        argmax = torch.tensor(self.schema.plain_actions)[self.scores.argmax(1)]
        mass = torch.ones(len(self.labels)).double() if weights is None else weights.double()
        columns = {
            "rows": self.labels.bincount(minlength=len(names)),
            "share": self.labels.bincount(mass, len(names)) / mass.sum(),
        }
        if self.calibrated:
            columns["mean_probability"] = mass @ self.scores.double() / mass.sum()
        return {
            "rows": len(self.labels),
            "positive": names[1] if len(names) == 2 else None,
            "calibrated": self.calibrated,
            "classes": {
                name: {key: values[i].item() for key, values in columns.items()}
                for i, name in enumerate(names)
            },
            **{key: _number(summary[key]) for key in shown},
            "decisions": self._of_actions(self.actions),
            "argmax": self._of_actions(argmax),
            "confusion": self._confusion(mass),
        }

    def _of_actions(self, actions: Tensor) -> dict[str, float | None]:
        labels, weights, count = self.labels, self.weights, len(self.schema.classes)
        actual, flagged, right = metrics.class_totals(
            self.flags(actions), labels, weights, count + 1
        )
        counted = torch.tensor([1]) if count == 2 else actual.nonzero()[:, 0]
        precision = (right / flagged)[counted]
        return {
            "recall": _number((right / actual)[counted].mean()),
            "precision": _number(precision[0] if count == 2 else precision.nan_to_num().mean()),
            "cost": _number(metrics.mean_cost(actions, labels, self.costs, weights)),
            "savings": _number(metrics.savings(actions, labels, self.costs, weights)),
        }

    def _confusion(self, mass: Tensor) -> list[dict[str, Any]]:
        """The rows and their total cost, for each class and action that occur together."""
        names, actions = self.schema.classes.names, list(self.schema.costs.actions)
        cell = self.labels * len(actions) + self.actions
        rows = cell.bincount(mass)
        paid = cell.bincount(mass * self.costs.incurred(self.actions, self.labels))
        return [
            {
                "actual": names[i // len(actions)],
                "action": actions[i % len(actions)],
                "rows": rows[i].item(),
                "cost": paid[i].item(),
            }
            for i in rows.nonzero()[:, 0].tolist()
        ]


def caveats(schema: Schema, calibrated: bool) -> list[str]:
    """What a reader must know to understand a run's scores and decisions."""
    assumed = "No costs were given, so an error costs the inverse of its class's share."
    by_argmax = "The loss built the costs into the scores: argmax decides, with no probabilities."
    return [assumed] * schema.costs.assumed + [by_argmax] * (not calibrated)


def _number(value: Tensor) -> float | None:
    return value.item() if math.isfinite(value) else None
