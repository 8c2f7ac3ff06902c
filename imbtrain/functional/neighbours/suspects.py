"""Prove that most rows survive ENN's vote, without finding their neighbours.

A row wins a majority vote of ``k`` if ``k // 2 + 1`` rows of its class are nearer than the
``(k + 1) // 2``-th nearest row of another class, and a unanimous vote if ``k`` are nearer than the
first. If the other classes are small, that distance is cheap to find, and a small random sample of
the row's own class usually holds enough nearer rows.
"""

import torch
from torch import Tensor

from imbtrain.functional.neighbours.bounds import DistanceBounds, query_blocks, tiles
from imbtrain.functional.neighbours.exact import suits_tree
from imbtrain.functional.neighbours.minima import LANES, extremes, group_minima
from imbtrain.functional.rules import Vote
from imbtrain.functional.tensors.tables import rows_where, take

# Pairs of rows that take less time to search than one more round of sampling takes.
_FEW_PAIRS = 2**19


def find_suspects(points: Tensor, y: Tensor, classes: list[int], k: int, vote: Vote) -> Tensor:
    """Rows of ``classes``, among them all that their ``k`` nearest neighbours outvote."""
    members = {label: rows_where(y == label) for label in classes}
    # For a small class, searching the other classes' rows is nearly the whole job.
    large = [label for label, rows in members.items() if len(y) > len(rows) > len(y) / 3]
    if not large or points.is_sparse or len(y) ** 2 < _FEW_PAIRS:
        return torch.cat(list(members.values()))
    if suits_tree(points, points, rival=0.4 + 2e-4 * (len(y) - len(members[large[0]]))):
        return torch.cat(list(members.values()))
    bounds = DistanceBounds(points)
    if not bounds.holds_for(bounds.rows):
        return torch.cat(list(members.values()))

    needed = k if vote == "all" else k // 2 + 1
    queries = [take(bounds.rows, members[label]) for label in large]
    if sum(map(len, queries)) == len(y):
        threats = _nearest_across(*queries)
    else:
        threats = [
            extremes(own, take(bounds.rows, rows_where(y != label)), k + 1 - needed)
            for label, own in zip(large, queries, strict=True)
        ]
    for label, own, threat in zip(large, queries, threats, strict=True):
        limit = bounds.surely_nearer(threat[:, -1:], bounds.slack(own))
        members[label] = members[label][_unproven(own, limit, needed)]
    return torch.cat(list(members.values()))


def _nearest_across(first: Tensor, second: Tensor) -> list[Tensor]:
    """For two classes, each row's smallest estimate to the other, from one product for both."""
    near_first, near_second = (torch.full_like(rows[:, 0], torch.inf) for rows in (first, second))
    for block in query_blocks(len(first), second):
        for part, tile in tiles(first[block], second):
            near_first[block].clamp_(max=tile.amin(1))
            near_second[part].clamp_(max=tile.amin(0))
    return [near_first[:, None], near_second[:, None]]


def _unproven(own: Tensor, limit: Tensor, needed: int) -> Tensor:
    """The rows of ``own`` that were not seen to have ``needed`` of the others under their limit."""
    groups = LANES * (needed // 16 + 1)
    missing = torch.full_like(own[:, 0], needed, dtype=torch.int64)
    # The order changes the time taken, but not the result.
    unseen = torch.randperm(len(own), generator=torch.Generator().manual_seed(0)).to(own.device)
    pending, size = torch.arange(len(own), device=own.device), 8 * groups
    while len(pending) * len(own) > _FEW_PAIRS and size <= len(unseen):
        sample, unseen = unseen[:size], unseen[size:]
        rows = take(own, sample)
        # A row in the sample finds itself.
        nearer = torch.zeros_like(missing).index_fill_(0, sample, -1).index_select(0, pending)
        for block in query_blocks(len(pending), rows):
            limits = limit.index_select(0, pending[block])
            for _, tile in tiles(own.index_select(0, pending[block]), rows):
                nearer[block] += (group_minima(tile, min(groups, tile.shape[1])) < limits).sum(1)
        missing.index_add_(0, pending, nearer.clamp_(min=0), alpha=-1)
        pending, size = rows_where(missing > 0), 2 * size
        # Rows in doubt lie where classes meet, and so do their neighbours: sample those next.
        in_doubt = missing.index_select(0, unseen) > 0
        unseen = torch.cat([unseen[in_doubt], unseen[~in_doubt]])
    return pending
