"""What decisions cost."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from imbtrain.checks import TensorLike
from imbtrain.costs import CostMatrix, check_shared_costs
from imbtrain.functional.cost_tables import missing_costs
from imbtrain.functional.metrics import cost_totals, mean_cost_of, savings_of
from imbtrain.metrics.base import Metric


class _CostMetric(Metric):
    totals: list[Tensor]

    def __init__(self, costs: CostMatrix | None = None, **kwargs: Any) -> None:
        super().__init__("totals", **kwargs)
        self.costs = None if costs is None else check_shared_costs(costs, type(self).__name__)

    def update(
        self,
        actions: TensorLike,
        target: TensorLike,
        costs: CostMatrix | None = None,
        weights: TensorLike | None = None,
    ) -> None:
        """Add a batch: action indices, actual classes, and its own costs and row weights if any."""
        costs = self.costs if costs is None else costs
        if costs is None:
            raise missing_costs(self)
        self.totals = [sum(self.totals, cost_totals(actions, target, costs, weights)[None])]

    def _sum(self) -> Tensor:
        return dim_zero_cat(self.totals).sum(0) if len(self.totals) else torch.zeros(3)


class MeanCost(_CostMetric):
    """What the actions cost a row, on average.

    Args:
        costs: The costs to use where a batch brings none.

    Example:
        >>> MeanCost(CostMatrix.binary(fp=1, fn=9))([0, 1, 1, 0], [1, 0, 1, 0]).item()
        2.5
    """

    higher_is_better = False

    def compute(self) -> Tensor:
        return mean_cost_of(self._sum())


class Savings(_CostMetric):
    """One minus the actions' cost over that of the best constant action.

    It is NaN where rewards make the best constant action cost nothing or less.

    Args:
        costs: The costs to use where a batch brings none.

    Example:
        >>> Savings(CostMatrix.binary(fp=1, fn=9))([1, 1, 1, 0], [1, 0, 1, 0]).item()
        0.5
    """

    higher_is_better = True

    def compute(self) -> Tensor:
        return savings_of(self._sum())
