"""Choose actions by their expected cost."""

import math

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_probabilities, as_tensor
from imbtrain.costs import check_finite_costs
from imbtrain.devices import moved_like, widest_float
from imbtrain.functional.decisions.cost_tables import check_table


def expected_costs(probs: TensorLike, table: Tensor, multilabel: bool = False) -> Tensor:
    r"""What each action is expected to cost each row: :math:`\sum_j c_{aj}(x) P(j \mid x)`.

    Args:
        probs: Calibrated probabilities, ``(N, C)`` or ``(N,)``; if multilabel, ``(N, L)``.
        table: Costs, as ``cost_table`` lays them out.
        multilabel: Whether each column is a binary problem of its own.

    Returns:
        ``(N, A)``; if multilabel, ``(N, L, A)``.

    Reference:
        Elkan (2001), The Foundations of Cost-Sensitive Learning, IJCAI.
    """
    values = as_tensor(probs, "probs")
    if multilabel and values.ndim != 2:
        raise ValueError(f"probs has shape {tuple(values.shape)}. Pass (N, L), a column a label.")
    rows, labels = values.shape[0] if values.ndim else 0, values.shape[1] if multilabel else 1
    values = as_probabilities(values.flatten() if multilabel else values)
    check_table(table, rows=rows, labels=labels, classes=values.shape[1])
    check_finite_costs(table)
    values = values.to(widest_float(values.device)).unflatten(0, (rows, labels))
    table = moved_like(table, values)
    if table.ndim == 3:
        expected = torch.einsum("nlc,lac->nla", values, table)
    else:
        expected = (values[:, :, None] * table).sum(3)
    return expected if multilabel else expected[:, 0]


def cost_threshold(table: Tensor) -> Tensor:
    """The probability above which action 1 is the cheaper of two, for costs ``(..., 2, 2)``.

    It lies outside 0 to 1 where one action is always the cheaper.
    """
    if table.shape[-2:] != (2, 2):
        raise ValueError(
            f"costs has {table.shape[-2]} actions and {table.shape[-1]} classes, so no single "
            "threshold decides. Call the rule on probabilities instead."
        )
    alarm, miss = table[..., 1, 0] - table[..., 0, 0], table[..., 0, 1] - table[..., 1, 1]
    if (alarm + miss < 0).any():
        raise ValueError(
            "These costs favour action 1 for unlikely rows, not likely ones, so there is no "
            "threshold to exceed. Check that errors cost more than right answers."
        )
    return (alarm / (alarm + miss)).nan_to_num(torch.inf, torch.inf, -torch.inf)


def cheapest_within_budget(
    expected: Tensor, action: int, limit: int, groups: Tensor | None = None
) -> Tensor:
    """The cheapest actions when at most ``limit`` rows of each group can get ``action``.

    Args:
        expected: Expected costs, ``(N, A)`` or ``(N, L, A)``.
        action: The scarce action.
        limit: How many rows may get it.
        groups: Each row's group, ``(N,)``; by default all rows form one.
    """
    labels = math.prod(expected.shape[1:-1])
    options = expected.flatten(0, -2)
    actions = options.argmin(1)
    wanting = (actions == action).nonzero()[:, 0]
    options = options[wanting]
    scarce = torch.arange(options.shape[1], device=options.device) == action
    fallback_cost, fallback = options.masked_fill(scarce, torch.inf).min(1)
    order = (fallback_cost - options[:, action]).argsort(descending=True, stable=True)
    queues = wanting % labels + (0 if groups is None else labels * groups[wanting // labels])
    queues, regroup = queues[order].sort(stable=True)
    order = order[regroup]
    place = torch.ones_like(queues).cumsum(0) - torch.searchsorted(queues, queues)
    actions[wanting[order]] = fallback[order].masked_fill(place <= limit, action)
    return actions.view(expected.shape[:-1])
