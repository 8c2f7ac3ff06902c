"""Costs as a config writes them: numbers and column names, by action and class name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imbtrain.costs import CostMatrix
from imbtrain.data.classes import Classes
from imbtrain.data.keys import key_of, tidy
from imbtrain.data.leaks.giveaways import gives_label_away, is_filled_afterwards
from imbtrain.data.options import Cost, CostOptions, Name
from imbtrain.data.table import Table


@dataclass
class CostSpec:
    """For each action, its cost for each class.

    Attributes:
        assumed: Whether no costs were given, so that errors cost the inverse of class shares.
        typical: For each column that is known only afterwards, what decisions take it to be.
    """

    actions: dict[str, list[Cost]]
    assumed: bool = False
    typical: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, options: CostOptions, classes: Classes, shares: ArrayLike) -> "CostSpec":
        """Check ``options`` against the classes, whose real-life ``shares`` price the default."""
        binary = {k: v for k, v in vars(options).items() if k != "actions" and v is not None}
        if options.actions is not None:
            if binary:
                raise ValueError(f"costs.actions and costs.{min(binary)} are both set. Keep one.")
            return cls(_by_action(options.actions, classes))
        if not binary:
            table = CostMatrix.balanced(np.asarray(shares)).by_action.tolist()
            return cls(dict(zip(classes.names, table, strict=True)), assumed=True)
        if len(classes) != 2:
            raise ValueError(
                f"costs.{min(binary)} is for two classes, but the data has {len(classes)}. Write "
                "costs.actions, or set data.positive to find one class among the rest."
            )
        if options.fp is None or options.fn is None:
            raise ValueError("costs needs both fp and fn: the cost of a false alarm and of a miss.")
        cells = [[options.tn or 0, options.fn], [options.fp, options.tp or 0]]
        return cls(dict(zip(classes.names, cells, strict=True)))

    @cached_property
    def columns(self) -> list[str]:
        """The columns that hold costs."""
        cells = (cost for row in self.actions.values() for cost in row)
        return list(dict.fromkeys(cost for cost in cells if isinstance(cost, str)))

    def learn_typical(
        self,
        table: Table,
        labels: NDArray[np.int64],
        weights: NDArray[np.float64] | None,
        keep: Collection[str],
    ) -> None:
        """Find the columns that hold realised costs, such as a loss that is 0 without fraud.

        Deciding on one would read the label from it, so decisions use its mean instead.
        """
        for name in self.columns:
            priced = [i for row in self.actions.values() for i, c in enumerate(row) if c == name]
            values, applies = table.numbers(name, "a cost"), np.isin(labels, priced)
            if table.find(name, "a cost") in keep:
                continue
            is_rare = labels != np.bincount(labels).argmax()
            is_realised = is_filled_afterwards(values, is_rare if applies.all() else applies)
            if not (is_realised or gives_label_away(values, labels, weights)):
                continue
            if applies.all():
                raise ValueError(
                    f"The cost {name!r} gives the label away, and prices every class. Use it only "
                    "for the class that it belongs to, or list it in data.keep if new rows will "
                    "have it beforehand."
                )
            if (known := applies & np.isfinite(values)).any():
                own_weights = None if weights is None else weights[known]
                self.typical[name] = float(np.average(values[known], weights=own_weights))

    def foreseen(self, costs: CostMatrix) -> CostMatrix:
        """``costs`` as they can be known when deciding."""
        if not self.typical:
            return costs
        table = costs.by_action.clone()
        for action, row in enumerate(self.actions.values()):
            for label, cost in enumerate(row):
                if cost in self.typical:
                    table[..., action, label] = self.typical[cost]
        return CostMatrix(table, rows="predicted", actions=costs.actions)

    def matrix(self, table: Table | None = None, *, realised: bool = True) -> CostMatrix:
        """The costs, row by row if any comes from a column of ``table``.

        Without ``realised``, the columns that are known only afterwards are not read.
        """
        if not self.columns:  # at once, since 1,000 classes make a million cells
            cells = np.array(list(self.actions.values()))
            return CostMatrix(cells, rows="predicted", actions=list(self.actions))
        values: dict[str, Any] = dict(self.typical)
        for name in self.columns:
            if table is None:
                raise ValueError(f"costs names the column {name!r}, but there is no table.")
            if name not in self.typical:
                values[name] = table.numbers(name, "a cost", complete=True)
            elif realised:
                values[name] = np.nan_to_num(table.numbers(name, "a cost"), nan=self.typical[name])
        return CostMatrix.from_actions(
            {
                action: [values[cost] if isinstance(cost, str) else cost for cost in row]
                for action, row in self.actions.items()
            }
        )

    def plain_actions(self, classes: Classes, costs: CostMatrix) -> list[int]:
        """For each class, the action that it calls for: its namesake, or else its cheapest."""
        mean = costs.by_action.mean(0) if costs.per_example else costs.by_action
        names = list(self.actions)
        return [
            names.index(name) if name in names else int(mean[:, label].argmin())
            for label, name in enumerate(classes.names)
        ]


def _by_action(
    actions: Mapping[Name, list[Cost] | dict[Name, Cost]], classes: Classes
) -> dict[str, list[Cost]]:
    if len(actions) < 2:
        raise ValueError("costs.actions leaves no choice. List at least two actions.")
    # Actions named after the classes go in class order, which the losses rely on.
    namesakes = {key(name): name for key in (key_of, tidy) for name in classes.names}
    rows: dict[str, list[Cost]] = {}
    for action, costs in actions.items():
        role = f"costs.actions.{action}"
        if isinstance(costs, dict):
            by_label = {classes.index(name, role): cost for name, cost in costs.items()}
            costs = [by_label[label] for label in sorted(by_label)]
        if len(costs) != len(classes):
            raise ValueError(
                f"{role} has {len(costs)} costs, but there are {len(classes)} classes. "
                f"Give one for each of {classes.names[:30]}, by name or in that order."
            )
        rows[namesakes.get(tidy(action)) or namesakes.get(key_of(action), str(action))] = costs
    return {name: rows[name] for name in classes.names if name in rows} | rows
