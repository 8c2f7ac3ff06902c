"""What decisions cost."""

from typing import Any

from torch import Tensor

from imbtrain.checks import TensorLike
from imbtrain.costs import CostMatrix
from imbtrain.docstrings import fill_args
from imbtrain.functional.metrics import cost_totals, mean_cost_of, savings_of
from imbtrain.functional.metrics.curves import cost_curve
from imbtrain.functional.metrics.scores import positive_scores
from imbtrain.metrics.base import HasCosts, RowsMetric, TotalsMetric
from imbtrain.metrics.plots import plot_cost_curve


class _CostMetric(HasCosts, TotalsMetric):
    @fill_args(cost_totals)
    def update(
        self,
        actions: TensorLike,
        target: TensorLike,
        costs: CostMatrix | None = None,
        weights: TensorLike | None = None,
    ) -> None:
        """Add a batch.

        Args:
            target: The actual classes, ``(N,)``.
            costs: This batch's own costs, shared or per example, in place of the metric's.
        """
        self._add(cost_totals(actions, target, self._costs(costs), weights))


@fill_args(HasCosts)
class MeanCost(_CostMetric):
    """What the actions cost a row, on average.

    Example:
        >>> MeanCost(CostMatrix.binary(fp=1, fn=9))([0, 1, 1, 0], [1, 0, 1, 0]).item()
        2.5
    """

    higher_is_better = False

    def _from_totals(self, totals: Tensor) -> Tensor:
        return mean_cost_of(totals)


@fill_args(HasCosts)
class Savings(_CostMetric):
    """One minus the actions' cost over that of the best constant action.

    It is NaN where rewards make the best constant action cost nothing or less.

    Example:
        >>> Savings(CostMatrix.binary(fp=1, fn=9))([1, 1, 1, 0], [1, 0, 1, 0]).item()
        0.5
    """

    higher_is_better = True

    def _from_totals(self, totals: Tensor) -> Tensor:
        return savings_of(totals)


@fill_args(HasCosts)
class CostCurve(HasCosts, RowsMetric):
    """The mean cost at every threshold, for two classes: ``(thresholds, costs)``.

    Example:
        >>> curve = CostCurve(CostMatrix.binary(fp=1, fn=9))
        >>> [part.tolist() for part in curve([0.75, 0.5], [1, 0])]
        [[inf, 0.75, 0.5], [4.5, 0.0, 0.5]]
    """

    _states = (*RowsMetric._states, "by_action")

    @fill_args(_CostMetric.update)
    def update(  # type: ignore[override]
        self,
        probs: TensorLike,
        target: TensorLike,
        costs: CostMatrix | None = None,
        weights: TensorLike | None = None,
    ) -> None:
        """Add a batch.

        Args:
            probs: Probabilities, ``(N, 2)``, or any score that rises with class 1, ``(N,)``.
        """
        scores = positive_scores(probs)
        table = self._costs(costs).to(scores.device).expand(len(scores)).by_action
        self._keep(scores, target, weights, by_action=table)

    def compute(self) -> tuple[Tensor, Tensor]:
        return cost_curve(**self._arguments())

    def _draw(self, ax: Any) -> Any:
        return plot_cost_curve(**self._arguments(), ax=ax)

    def _arguments(self) -> dict[str, Any]:
        rows = self._rows()
        return {"costs": CostMatrix(rows.pop("by_action"), rows="predicted"), **rows}
