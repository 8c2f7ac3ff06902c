"""Costs as one tensor that broadcasts over rows and labels."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from imbtrain.costs import CostMatrix, check_costs, check_shared_costs
from imbtrain.devices import moved_like

# A sequence holds one matrix for each label of a multilabel problem.
Costs: TypeAlias = CostMatrix | Sequence[CostMatrix]


def cost_table(costs: Costs, multilabel: bool = False) -> Tensor:
    """Costs indexed ``[label, action, class]``, after a row axis if any are per example.

    The label axis has length 1 unless labels have costs of their own.
    """
    matrices = _matrices(costs, multilabel)
    tables = [matrix.by_action for matrix in matrices]
    if len(tables) == 1:
        return tables[0].unsqueeze(-3)
    fullest = max(tables, key=Tensor.dim)
    if any(table.shape != fullest.shape[-table.ndim :] for table in tables):
        raise ValueError(
            f"costs={matrices} differ in shape. Give each label the same actions and rows."
        )
    return torch.stack([moved_like(table, fullest).expand_as(fullest) for table in tables], -3)


def shared_cost_table(costs: Costs, owner: str, multilabel: bool = False) -> Tensor:
    """:func:`cost_table` for ``owner`` to store, which rules out per-example costs."""
    return cost_table([check_shared_costs(m, owner) for m in _matrices(costs, multilabel)], True)


def check_table(table: Tensor, *, rows: int, labels: int, classes: int) -> None:
    """Refuse a table that was made for other data."""
    if table.ndim == 4 and table.shape[0] != rows:
        raise ValueError(
            f"costs has values for {table.shape[0]} rows but the data has {rows}. "
            "Select the matching rows with costs[index]."
        )
    if table.shape[-3] not in (1, labels):
        raise ValueError(
            f"costs lists {table.shape[-3]} matrices but the data has {labels} labels. "
            "Pass one for each label, or one for all."
        )
    if table.shape[-1] != classes:
        raise ValueError(
            f"costs covers {table.shape[-1]} classes but the data has {classes}. "
            "Give each action one cost for each class."
        )


def missing_costs(owner: object) -> ValueError:
    """The error for an object that was given costs neither when built nor when called."""
    return ValueError(
        f"{type(owner).__name__} has no costs. Pass costs= when you build it, or with each batch."
    )


def _matrices(costs: Costs, multilabel: bool) -> list[CostMatrix]:
    if multilabel and isinstance(costs, Sequence) and len(costs):
        return [check_costs(matrix) for matrix in costs]
    return [check_costs(costs)]
