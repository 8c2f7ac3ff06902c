"""Prove that most rows survive ENN's vote, without finding their neighbours.

A row wins a majority vote of ``k`` if ``k // 2 + 1`` rows of its class are nearer than the
``(k + 1) // 2``-th nearest stranger, and a unanimous vote if ``k`` are nearer than the first. With
few strangers, that distance is cheap to find, and a small random sample of the row's own class
usually holds enough nearer rows.
"""

from functools import partial

import torch
from torch import Tensor

from imbtrain.functional.rules import Vote
from imbtrain.functional.screen import Screen, group_minima, smallest, summarise
from imbtrain.functional.tables import blocks, rows_where, take

# Pairs of rows that take less time to search than one more round of sampling takes.
_FEW_PAIRS = 2**19


def find_suspects(points: Tensor, y: Tensor, classes: list[int], k: int, vote: Vote) -> Tensor:
    """Rows of ``classes``, among them all that their ``k`` nearest neighbours outvote."""
    members = [rows_where(y == label) for label in classes]
    if points.is_sparse or len(points) ** 2 < _FEW_PAIRS:
        return torch.cat(members)
    screen = Screen(points)
    if not screen.holds_for(screen.rows):
        return torch.cat(members)
    needed = k if vote == "all" else k // 2 + 1
    for index, rows in enumerate(members):
        # For a small class, the strangers are nearly all rows, and searching them is the whole job.
        if 3 * len(rows) > len(points) > len(rows):
            strangers = take(screen.rows, rows_where(y != classes[index]))
            members[index] = _unproven(screen, rows, strangers, needed, rank=k + 1 - needed)
    return torch.cat(members)


def _unproven(screen: Screen, rows: Tensor, strangers: Tensor, needed: int, rank: int) -> Tensor:
    """``rows``, less those seen to have ``needed`` of them nearer than the ``rank``-th stranger."""
    # The order changes the time taken, but not the result.
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    groups = 16 * (needed // 8 + 1)
    work = len(rows) * (len(strangers) + 1024) * (strangers.shape[1] + 16)
    left = []
    for block in blocks(len(rows), 2**17, work):
        places = torch.arange(block.start, block.stop, device=rows.device)
        queries = take(screen.rows, rows[block])
        threats = summarise(queries, strangers, partial(smallest, k=rank))
        limit = screen.surely_nearer(threats[:, -1:], queries)
        nearer = torch.zeros_like(places)
        start, size = 0, groups * min(len(strangers) // groups + 8, 32)
        while start + size <= len(rows) and len(places) * len(rows) > _FEW_PAIRS:
            sample = take(screen.rows, rows[start : start + size])
            minima = summarise(queries, sample, partial(group_minima, groups=groups))
            in_sample = (places >= start) & (places < start + size)
            nearer += ((minima < limit).sum(1) - in_sample.long()).clamp_(min=0)
            open_ = rows_where(nearer < needed)
            places, queries, limit, nearer = (
                take(part, open_) for part in (places, queries, limit, nearer)
            )
            start, size = start + size, 2 * size
        left.append(rows[places])
    return torch.cat(left)
