"""Costs as one tensor that broadcasts over rows and labels."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from imbtrain.costs import CostMatrix, check_costs, check_shared_costs

# A sequence holds one matrix for each label of a multilabel problem.
Costs: TypeAlias = CostMatrix | Sequence[CostMatrix]


def cost_table(costs: Costs, multilabel: bool = False) -> Tensor:
    """Costs indexed ``[row, label, action, class]``; an axis that is shared has length 1."""
    matrices = _matrices(costs, multilabel)
    tables = [
        matrix.by_action if matrix.per_example else matrix.by_action[None] for matrix in matrices
    ]
    if len(tables) == 1:
        return tables[0][:, None]
    if len({table.shape[1:] for table in tables}) > 1 or len({*map(len, tables)} - {1}) > 1:
        raise ValueError(
            f"costs={matrices} differ in shape. Give each label the same actions and rows."
        )
    device = max(tables, key=len).device
    return torch.stack(torch.broadcast_tensors(*(table.to(device) for table in tables)), 1)


def shared_cost_table(costs: Costs, owner: str, multilabel: bool = False) -> Tensor:
    """:func:`cost_table` for ``owner`` to store, which rules out per-example costs."""
    return cost_table([check_shared_costs(m, owner) for m in _matrices(costs, multilabel)], True)


def is_per_example(costs: Costs, multilabel: bool = False) -> bool:
    """Whether any of the costs differ from row to row."""
    return any(matrix.per_example for matrix in _matrices(costs, multilabel))


def check_table(shape: Sequence[int], *, rows: int, labels: int, classes: int) -> None:
    """Refuse a table whose ``shape`` was made for other data."""
    if shape[0] != 1 and shape[0] != rows:
        raise ValueError(
            f"costs has values for {shape[0]} rows but the data has {rows}. "
            "Select the matching rows with costs[index]."
        )
    if shape[1] not in (1, labels):
        raise ValueError(
            f"costs lists {shape[1]} matrices but the data has {labels} labels. "
            "Pass one for each label, or one for all."
        )
    if shape[-1] != classes:
        raise ValueError(
            f"costs covers {shape[-1]} classes but the data has {classes}. "
            "Give each action one cost for each class."
        )


def missing_costs(owner: object) -> ValueError:
    """The error for an object that was given costs neither when built nor when called."""
    return ValueError(
        f"{type(owner).__name__} has no costs. Pass costs= when you build it, or with each batch."
    )


def _matrices(costs: Costs, multilabel: bool) -> list[CostMatrix]:
    listed = multilabel and isinstance(costs, Sequence) and len(costs) > 0
    return [check_costs(matrix) for matrix in (costs if listed else [costs])]  # type: ignore[union-attr]
