"""A run's scores and decisions on labelled rows."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.costs import CostMatrix
from imbtrain.data.schema import Schema
from imbtrain.functional.tensors.weights import as_weights


@dataclass
class DecidedRows:
    """What a model said of labelled rows, and what was decided.

    Attributes:
        calibrated: Whether ``scores`` are probabilities.
        groups: Equal for rows that are not independent.
        scarce: The action that a budget keeps from going to every row.
    """

    schema: Schema
    labels: Tensor
    costs: CostMatrix
    weights: Tensor | None
    scores: Tensor
    actions: Tensor
    calibrated: bool
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None
    scarce: int | None = None

    @property
    def masses(self) -> Tensor:
        """The weights, or 1 for each row if there are none."""
        return as_weights(self.weights, self.labels)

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


def caveats(schema: Schema, calibrated: bool) -> list[str]:
    """What a reader must know to understand a run's scores and decisions."""
    assumed = "No costs were given, so an error costs the inverse of its class's share."
    by_argmax = "The loss built the costs into the scores: argmax decides, with no probabilities."
    return [assumed] * schema.costs.assumed + [by_argmax] * (not calibrated)
