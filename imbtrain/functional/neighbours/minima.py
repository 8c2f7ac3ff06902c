"""Find the smallest estimates in large tiles.

``amin`` is over ten times faster an element than ``topk`` or a comparison. So a tile is folded into
the minima of groups of columns, and only the promising groups are looked at again.
"""

import math

import torch
from torch import Tensor

from imbtrain.functional.neighbours.bounds import (
    DistanceBounds,
    estimate,
    query_blocks,
    row_parts,
    tiles,
)
from imbtrain.functional.tensors.memory import BLOCK, join

# amin is vectorised only over multiples of this many groups.
LANES = 32
_FAN = 16


def group_minima(tile: Tensor, groups: int) -> Tensor:
    """Minima over columns that are equal modulo ``groups``, leaving out an incomplete round."""
    whole = tile.shape[1] // groups * groups
    if tile.stride(1) == 1:
        return tile[:, :whole].unflatten(1, (-1, groups)).amin(1)
    return tile.T[:whole].unflatten(0, (-1, groups)).amin(0).T


def extremes(queries: Tensor, rows: Tensor, k: int, largest: bool = False) -> Tensor:
    """Each query's ``k`` smallest or largest estimates, the most extreme first."""
    found = []
    for block in query_blocks(len(queries), rows):
        parts = tiles(queries[block], rows)
        least = [_smallest(tile.neg_() if largest else tile, k) for _, tile in parts]
        found.append(_smallest(torch.cat(least, 1), k) if len(least) > 1 else least[0])
    return -torch.cat(found) if largest else torch.cat(found)


def _smallest(tile: Tensor, k: int) -> Tensor:
    if k == 1:
        return tile.amin(1, keepdim=True)
    groups = LANES if tile.shape[1] < 512 else 2 * LANES
    fan = tile.shape[1] // groups
    if k > 5 or fan < 4:
        return tile.topk(min(k, tile.shape[1]), largest=False).values
    # Outside the k - 1 best groups, only the smallest value can count.
    minima = group_minima(tile, groups)
    best = torch.cat([_pop(minima)[1] for _ in range(k - 1)], 1)
    folded = tile[:, : fan * groups].unflatten(1, (fan, groups))
    members = folded.gather(2, best[:, None].expand(-1, fan, -1)).flatten(1)
    pool = torch.cat([members, minima.amin(1, keepdim=True), tile[:, fan * groups :]], 1)
    return torch.cat([*(_pop(pool)[0] for _ in range(k - 1)), pool.amin(1, keepdim=True)], 1)


def _pop(values: Tensor) -> tuple[Tensor, Tensor]:
    """Remove each row's minimum, and give it and its column."""
    least, column = values.min(1, keepdim=True)
    values.scatter_(1, column, torch.inf)
    return least, column


def shortlist(bounds: DistanceBounds, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Query and row indices of the pairs that may be among each encoded query's ``k`` nearest.

    A query has no pairs if hundreds of its rows tie within the bounds' error.
    """
    found = []
    for block in query_blocks(len(queries), bounds.padded, most=4 * BLOCK // queries.shape[1]):
        query, row = _Scan(bounds, queries[block], k).pairs()
        found.append((query + block.start, row))
    return join(found)


class _Scan:
    """The shortlist for one block of queries.

    A tile is folded into ever fewer minima. The ``k``-th smallest of the last sets a limit, and the
    groups under that limit are unfolded again.
    """

    def __init__(self, bounds: DistanceBounds, queries: Tensor, k: int) -> None:
        self.bounds, self.queries, self.k = bounds, queries, k
        self.slack = bounds.slack(queries)
        self.best = queries.new_full((len(queries), k), torch.inf)
        self.crowded = torch.zeros_like(queries[:, 0], dtype=torch.bool)

    def pairs(self) -> tuple[Tensor, Tensor]:
        found, rows = [], self.bounds.padded
        for part in row_parts(self.queries, rows):
            query, place, _ = self._scan(estimate(rows[part], self.queries))
            found.append((query, place // len(self.queries) + part.start))
        return self._drop_crowded(*join(found), len(found))

    def _scan(self, tile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries and flat places of the estimates, ``(n, Q)``, under the limits; and those."""
        rows, queries = tile.shape
        fan = math.gcd(rows, _FAN)
        while fan > 1 and rows // fan < 2 * self.k + 4:
            fan //= 2
        if fan == 1:
            both = torch.cat([self.best, tile.T], 1)
            self.best = both.topk(self.k, largest=False, sorted=False).values
            limit = self.bounds.surely_farther(self.best.amax(1, keepdim=True), self.slack)
            query, row = (both[:, self.k :] <= limit).nonzero(as_tuple=True)
            return query, query.add(row, alpha=queries), limit.flatten()
        folded = tile.view(fan, -1)
        query, place, limit = self._scan(folded.amin(0).view(-1, queries))
        if len(query) > 4 * self.k * queries:
            query, place = self._drop_crowded(query, place)
        under = folded.gather(1, place.expand(fan, -1)) <= limit.index_select(0, query)
        pair, member = under.T.nonzero(as_tuple=True)
        place = place.index_select(0, pair).add_(member, alpha=folded.shape[1])
        return query.index_select(0, pair), place, limit

    def _drop_crowded(self, query: Tensor, row: Tensor, parts: int = 1) -> tuple[Tensor, Tensor]:
        self.crowded |= query.bincount(minlength=len(self.best)) > 2 * self.k * parts + 256
        if not self.crowded.any():
            return query, row
        remain = ~self.crowded[query]
        return query[remain], row[remain]
