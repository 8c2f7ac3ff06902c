"""Decide by least expected cost."""

from torch import Tensor, nn

from imbtrain.checks import TensorLike
from imbtrain.functional.cost_tables import Costs, cost_table, missing_costs
from imbtrain.functional.decisions import cost_threshold, expected_costs


class MinExpectedCost(nn.Module):
    """Give each row the action with the least expected cost; ties go to the first.

    Args:
        costs: The costs to use where a call brings none.
        multilabel: Decide each column of ``(N, L)`` probabilities on its own. The costs are then
            one two-class matrix for all labels, or a list with one for each.

    Example:
        >>> from imbtrain import CostMatrix
        >>> rule = MinExpectedCost(CostMatrix.binary(fp=1, fn=9))
        >>> rule([0.05, 0.2]).tolist(), rule.threshold().item()
        ([0, 1], 0.1)
    """

    table: Tensor | None

    def __init__(self, costs: Costs | None = None, *, multilabel: bool = False) -> None:
        super().__init__()
        self.multilabel = multilabel
        table = None if costs is None else cost_table(costs, multilabel).clone()
        self.register_buffer("table", table)

    def forward(self, probs: TensorLike, costs: Costs | None = None) -> Tensor:
        """Action indices, ``(N,)``, for calibrated probabilities ``(N, C)`` or ``(N,)``."""
        return self.expected_costs(probs, costs).argmin(-1)

    def expected_costs(self, probs: TensorLike, costs: Costs | None = None) -> Tensor:
        """What each action is expected to cost each row, ``(N, A)``."""
        return expected_costs(probs, self._table(costs), self.multilabel)

    def threshold(self, costs: Costs | None = None) -> Tensor:
        """For two classes and actions, the probability above which the rule picks action 1.

        It has one value, or one for each row or label whose costs are its own.
        """
        return cost_threshold(self._table(costs)).squeeze((0, 1))

    def _table(self, costs: Costs | None) -> Tensor:
        if costs is not None:
            return cost_table(costs, self.multilabel)
        if self.table is None:
            raise missing_costs(self)
        return self.table
