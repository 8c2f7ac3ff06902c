"""A budget in a run: which rows share one, and what it does to a sample of them."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import pdtr
from torch import Tensor

from imbtrain.costs import CostMatrix
from imbtrain.data.labelled import Labelled, group_hashes, time_values
from imbtrain.data.table import Table
from imbtrain.decision import Budget

_ROLE = "decision.per"
_PRIOR_ROWS = 5  # a group's own heavy rows count once it has more competitors than this


def budget_groups(table: Table, name: object) -> NDArray[Any]:
    """Equal for rows that share a budget: those of one value or, for timestamps, of one day."""
    if name is None:
        return np.zeros(len(table), int)
    if table.column(name, _ROLE).looks_like_dates():
        return np.floor(time_values(table, name, _ROLE, local=True))
    return group_hashes(table, name, _ROLE)


def check_budget_groups(rows: Labelled, name: object, limit: int) -> None:
    """Refuse a column such as seconds since 1970, which would give each row a budget of its own."""
    _, member, counts = np.unique(budget_groups(rows.table, name), False, True, True)
    sizes = np.bincount(member, rows.weights)
    if np.median(counts) <= 3 and (sizes - limit).clip(min=0).sum() < 0.01 * sizes.sum():
        raise ValueError(
            f"decision.per={name!r} has {len(sizes):,} values in {len(rows):,} rows, so a limit of "
            f"{limit} for each would hold nothing back. Name a column of days or dates."
        )


def rivals(
    groups: NDArray[Any], is_tested: NDArray[np.bool_], times: NDArray[Any] | None
) -> NDArray[np.bool_]:
    """Which of a table's rows compete for a budget with the tested ones, those included.

    Under a split by time, the latest rows stand for a file of their own. Earlier rows join them
    only to complete a period, such as the day of the cut-off.
    """
    if times is not None:
        is_late = times >= times[is_tested].min()
        spanning = np.intersect1d(groups[is_late], groups[~is_late])
        if len(spanning) > 1 or (groups == groups[0]).all():
            return is_late
    return np.isin(groups, groups[is_tested])


def weighted_actions(
    rule: Budget,
    action: int,
    probs: Tensor,
    costs: CostMatrix,
    groups: NDArray[Any],
    weights: NDArray[np.float64],
    strata: NDArray[Any],
    is_held_out: NDArray[np.bool_],
) -> Tensor:
    """What ``rule`` would do if the rows that the ``weights`` stand for were there too.

    Those unseen rows score as the heavy held-out rows do. How many of them outrank a row in its
    group is a Poisson count, which gives the row's chance of the scarce ``action``. Within each of
    the ``strata``, rows then get it as often as their chances add up to.
    """
    expected = rule.expected_costs(probs, costs)
    others = expected.index_fill(1, torch.tensor([action]), torch.inf).min(1)
    gains = (others.values - expected[:, action]).numpy()
    order = np.argsort(-gains, kind="stable")
    unseen = (weights - 1).clip(min=0)
    rows = pd.DataFrame({"seen": weights - unseen, "unseen": unseen}).iloc[order]
    by_group = rows.groupby(groups[order])
    ahead = by_group.cumsum() - rows * [1, 0.5]  # half of a row's own kind outrank it
    judged = (unseen * is_held_out)[order]
    usual = by_group.unseen.transform("sum") * (judged.cumsum() - judged / 2) / (judged.sum() or 1)
    prior = _PRIOR_ROWS * (unseen @ unseen / unseen.sum() if unseen.any() else 1)
    left = np.ceil(rule.limit - ahead.seen - 1e-9)
    chances = pdtr((left - 1).clip(lower=0), usual * (ahead.unseen + prior) / (usual + prior))
    chances = chances.where((left > 0) & (gains[order] > 0), 0)
    total = chances.groupby(strata[order]).cumsum() + 0.5
    chosen = (np.floor(total) > np.floor(total - chances)).sort_index().to_numpy()
    return others.indices.masked_fill(torch.tensor(chosen), action)
