"""Decide by least expected cost."""

from torch import Tensor

from imbtrain.checks import TensorLike, check_count
from imbtrain.costs import CostMatrix
from imbtrain.decision.base import FullPrecision
from imbtrain.devices import cpu_fallback
from imbtrain.docstrings import fill_args
from imbtrain.functional.decisions.cost_tables import Costs, cost_table, missing_costs
from imbtrain.functional.decisions.expected_cost import (
    cheapest_within_budget,
    cost_threshold,
    expected_costs,
)
from imbtrain.functional.tensors.weights import as_groups


class _CostRule(FullPrecision):
    table: Tensor | None

    def __init__(self, costs: Costs | None, multilabel: bool) -> None:
        super().__init__()
        self.multilabel = multilabel
        table = None if costs is None else cost_table(costs, multilabel).clone()
        self.register_buffer("table", table)

    @cpu_fallback()
    def expected_costs(self, probs: TensorLike, costs: Costs | None = None) -> Tensor:
        """What each action is expected to cost each row, ``(N, A)``.

        Args:
            probs: Calibrated probabilities, ``(N, C)`` or ``(N,)``; if multilabel, ``(N, L)``.
            costs: These rows' own costs, shared or per example, in place of the rule's.

        Example:
            >>> MinExpectedCost(CostMatrix.binary(fp=1, fn=9)).expected_costs([0.25]).tolist()
            [[2.25, 0.75]]
        """
        return expected_costs(probs, self._table(costs), self.multilabel)

    def _table(self, costs: Costs | None) -> Tensor:
        if costs is not None:
            return cost_table(costs, self.multilabel)
        if self.table is None:
            raise missing_costs(self)
        return self.table


class MinExpectedCost(_CostRule):
    """Give each row the action with the least expected cost; ties go to the first.

    Args:
        costs: The costs to use where a call brings none.
        multilabel: Decide each column of ``(N, L)`` probabilities on its own. The costs are then
            one two-class matrix for all labels, or a list with one for each.

    Example:
        >>> rule = MinExpectedCost(CostMatrix.binary(fp=1, fn=9))
        >>> rule([0.05, 0.2]).tolist(), rule.threshold().item()
        ([0, 1], 0.1)
    """

    def __init__(self, costs: Costs | None = None, *, multilabel: bool = False) -> None:
        super().__init__(costs, multilabel)

    @fill_args(_CostRule.expected_costs)
    @cpu_fallback()
    def forward(self, probs: TensorLike, costs: Costs | None = None) -> Tensor:
        """Action indices, ``(N,)``; if multilabel, ``(N, L)``."""
        return self.expected_costs(probs, costs).argmin(-1)

    @fill_args(_CostRule.expected_costs)
    def threshold(self, costs: Costs | None = None) -> Tensor:
        """For two classes and actions, the probability above which the rule picks action 1.

        It has one value, or one for each row or label whose costs are its own.
        """
        return cost_threshold(self._table(costs)).squeeze(-1)


@fill_args(MinExpectedCost)
class Budget(_CostRule):
    """Least expected cost, when one action can go to at most ``limit`` rows.

    It goes to the rows that gain most over their next best action, earlier rows first in a tie.
    The limit holds within one call, so pass all the rows that share a budget together.

    Args:
        action: The scarce action's index or name.
        limit: How many rows may get it, overall or in each group. Each label has its own budget.

    Example:
        >>> rule = Budget(CostMatrix.binary(fp=1, fn=9), limit=1)
        >>> rule([0.3, 0.6, 0.2, 0.05], groups=["Mon", "Mon", "Tue", "Wed"]).tolist()
        [0, 1, 1, 0]
    """

    def __init__(
        self,
        costs: Costs | None = None,
        *,
        action: int | str = 1,
        limit: int,
        multilabel: bool = False,
    ) -> None:
        if isinstance(costs, str | int):
            raise TypeError(
                f"costs={costs!r} is no CostMatrix. To name the scarce action, pass "
                f"Budget(costs, action={costs!r}, limit={limit!r})."
            )
        super().__init__(costs, multilabel)
        self.action = action if isinstance(action, str) else check_count(action, "action", 0)
        self.limit = check_count(limit, "limit", 0)
        self._stored_index = 0 if costs is None else self._index(costs)

    @fill_args(_CostRule.expected_costs)
    @cpu_fallback()
    def forward(
        self, probs: TensorLike, costs: Costs | None = None, groups: TensorLike | None = None
    ) -> Tensor:
        """Action indices, ``(N,)``; if multilabel, ``(N, L)``.

        Args:
            groups: Each row's group, ``(N,)``: a number, a name or a date. Each has its own budget.
        """
        expected = self.expected_costs(probs, costs)
        action = self._stored_index if costs is None else self._index(costs)
        ids = None if groups is None else as_groups(groups, expected.shape[0]).to(expected.device)
        return cheapest_within_budget(expected, action, self.limit, ids)

    def _index(self, costs: Costs) -> int:
        matrix = costs if isinstance(costs, CostMatrix) else costs[0]
        known = (
            (matrix.actions or ()) if isinstance(self.action, str) else range(matrix.num_actions)
        )
        if self.action not in known:
            raise ValueError(
                f"action={self.action!r} is not among the actions of these costs. Pass an index "
                f"under {matrix.num_actions} or one of the names {list(matrix.actions or ())}."
            )
        return list(known).index(self.action)
