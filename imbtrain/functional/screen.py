"""Float32 estimates of squared distances, with a proven bound on their rounding error."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from imbtrain.functional.tables import TILE, allocate, blocks

_FLOAT = torch.finfo(torch.float32)
# Columns that one group minimum stands for.
_FAN = 16


class Screen:
    r"""Rows in a form that gives squared distances by one matrix product.

    A centred row :math:`q` is stored as :math:`(q, |q|^2, 1)`. Its product with
    :math:`(-2r, 1, |r|^2)` is :math:`d^2 = |q - r|^2`. Summed in any order with unit roundoff
    :math:`u`, the :math:`n` terms and the norms are off by at most
    :math:`\gamma ((|q| + |r|)^2 + |q|^2 + |r|^2)`, where :math:`\gamma` is a little over
    :math:`nu`. As :math:`|r| \le |q| + d`, that is under :math:`\gamma (9 |q|^2 + 5 d^2)`, so a
    distant outlier does not loosen the bound for other rows.

    The methods take encoded ``queries``, and values of shape ``(Q, n)`` that belong to them.
    """

    def __init__(self, points: Tensor) -> None:
        self.centre = middle(points)
        self.rows = self.encode(points)
        # The 8 further terms cover the two norms and the rounding of the centred rows.
        self.gamma = 1.05 * (points.shape[1] + 8) * _FLOAT.eps / 2

    def encode(self, points: Tensor) -> Tensor:
        """``points`` in the form of ``rows``."""
        rows = allocate((len(points), points.shape[1] + 2), points, torch.float32)
        centred = torch.sub(points, self.centre, out=rows[:, :-2])
        rows[:, -2] = torch.linalg.vector_norm(centred, dim=1).square()
        rows[:, -1] = 1
        return rows

    def holds_for(self, queries: Tensor) -> bool:
        """Whether the bounds hold: nothing overflows, and products have their full precision."""
        in_range = all(rows[:, -2].max() < _FLOAT.max / 64 for rows in (queries, self.rows))
        # Several global settings let float32 products round their inputs, so try one out.
        trial = queries.new_zeros(256, 32)
        trial[:, 0] = 1 + 2**-16
        return in_range and self.gamma < 0.02 and bool(estimate(trial, trial)[0, 0] < -2)

    def at_least(self, estimates: Tensor, queries: Tensor) -> Tensor:
        """Lower bounds on the squared distances behind ``estimates``."""
        return ((estimates - self._slack(queries)) / (1 + 5 * self.gamma)).clamp_(min=0)

    def at_most(self, estimates: Tensor, queries: Tensor) -> Tensor:
        """Upper bounds on the squared distances behind ``estimates``."""
        return (estimates + self._slack(queries)) / (1 - 5 * self.gamma)

    def surely_nearer(self, estimates: Tensor, queries: Tensor) -> Tensor:
        """Limits under which a row is truly nearer than the rows behind ``estimates``."""
        return self.at_least(estimates, queries) * (1 - 5 * self.gamma) - self._slack(queries)

    def candidates(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Pairs of query and row that include each query's ``k`` nearest rows.

        A query gets no pairs if the estimates cannot tell hundreds of its rows apart.
        """
        shortlist = _Shortlist(self, queries, k)
        found = []
        for part in blocks(len(self.rows), TILE // len(queries)):
            query, column, value = shortlist.scan(estimate(queries, self.rows[part]))
            found.append((query, column + part.start, value))
        query, column, value = (torch.cat(parts) for parts in zip(*found, strict=True))
        shortlist.drop_crowded(query)
        close = value <= shortlist.limit[query, 0]
        return query[close], column[close]

    def _slack(self, queries: Tensor) -> Tensor:
        underflow = 4 * queries.shape[1] * _FLOAT.tiny
        return queries[:, -2:-1] * (9 * self.gamma) + underflow


class _Shortlist:
    """Finds the estimates that are small enough to be among a query's ``k`` nearest.

    ``amin`` is over ten times faster an element than ``topk`` or a comparison. So a tile is folded
    into ever fewer group minima, whose ``k``-th smallest sets a limit, and only the groups under
    that limit are unfolded again.
    """

    def __init__(self, screen: Screen, queries: Tensor, k: int) -> None:
        self.k = k
        self.crowd = 2 * k + 256
        self.slack = screen._slack(queries)
        self.stretch = (1 + 5 * screen.gamma) / (1 - 5 * screen.gamma)
        self.best = queries.new_full((len(queries), k), torch.inf)
        self.limit = self.best[:, :1].clone()

    def scan(self, tile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The query, column and value of each estimate under the limit."""
        width = tile.shape[1]
        fan = min(_FAN, width // (4 * self.k))
        if fan < 2:
            self.best = torch.cat([self.best, tile], 1).topk(self.k, largest=False).values
            self.limit = (self.best[:, -1:] + self.slack) * self.stretch + self.slack
            return _under(tile, self.limit)
        groups = width // fan
        query, group, _ = self.scan(group_minima(tile, groups))
        if len(query) > 4 * self.k * len(tile):
            remain = self.drop_crowded(query)
            query, group = query[remain], group[remain]
        members = tile[:, : fan * groups].unflatten(1, (fan, groups))[query, :, group]
        pair, member, value = _under(members, self.limit[query])
        found = query[pair], group[pair].add_(member, alpha=groups), value
        if fan * groups == width:
            return found
        query, column, value = _under(tile[:, fan * groups :], self.limit)
        rest = query, column + fan * groups, value
        return tuple(torch.cat(parts) for parts in zip(found, rest, strict=True))

    def drop_crowded(self, query: Tensor) -> Tensor:
        """Give up on queries that have too many pairs, and say which pairs remain."""
        crowded = (query.bincount(minlength=len(self.best)) > self.crowd)[:, None]
        self.best.masked_fill_(crowded, -torch.inf)
        self.limit.masked_fill_(crowded, -torch.inf)
        return ~crowded[query, 0]


def _under(tile: Tensor, limit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    row, column = (tile <= limit).nonzero(as_tuple=True)
    return row, column, tile[row, column]


def middle(points: Tensor) -> Tensor:
    """A point amid the rows. The median of a few is quick, and unlike the mean ignores outliers."""
    return points[:: len(points) // 31 + 1].median(0).values


def estimate(queries: Tensor, rows: Tensor) -> Tensor:
    """Squared distances between encoded rows, ``(Q, N)``, stored along the shorter side."""
    if len(queries) < len(rows):
        return estimate(rows, queries).T
    probes = rows * -2
    probes[:, -2], probes[:, -1] = 1, rows[:, -2]
    with torch.autocast(rows.device.type, enabled=False):
        if not (rows.is_cpu and torch.backends.mkldnn.is_available()):
            return queries @ probes.T
        # The same product as a 1x1 convolution, which oneDNN runs 2 to 5 times faster.
        image, kernel = queries[None, :, None].permute(0, 3, 1, 2), probes[:, :, None, None]
        return torch.mkldnn_convolution(image, kernel, None, (0, 0), (1, 1), (1, 1), 1)[
            0, :, :, 0
        ].T


def query_blocks(queries: Tensor, rows: Tensor) -> Iterable[slice]:
    """Blocks of ``queries`` that each fill a tile against all of ``rows``, or a part of them."""
    # With many features, it takes many queries to repay reading the rows.
    least = 32 if queries.shape[1] < 64 else 128
    size = max(least, TILE // len(rows) // 64 * 64)
    return blocks(len(queries), size, len(queries) * len(rows) * (queries.shape[1] + 16))


def summarise(queries: Tensor, rows: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """What ``pick``, which keeps a few extreme values a query, leaves of all the estimates."""
    picked = []
    for block in query_blocks(queries, rows):
        some = queries[block]
        parts = [pick(estimate(some, rows[part])) for part in blocks(len(rows), TILE // len(some))]
        picked.append(pick(torch.cat(parts, 1)) if len(parts) > 1 else parts[0])
    return torch.cat(picked)


def smallest(tile: Tensor, k: int) -> Tensor:
    """Each query's ``k`` smallest values in rising order, or all if there are fewer."""
    width = tile.shape[1]
    if k == 1:
        return tile.amin(1, keepdim=True)
    if width > 32 * k:
        # They lie in the k groups with the smallest minima, or in no group.
        groups = 16 * math.ceil(math.sqrt(width * k) / 16)
        fan = width // groups
        chosen = group_minima(tile, groups).topk(k, largest=False, sorted=False).indices
        folded = tile[:, : fan * groups].unflatten(1, (fan, groups))
        members = folded.gather(2, chosen[:, None].expand(-1, fan, -1)).flatten(1)
        tile = torch.cat([members, tile[:, fan * groups :]], 1)
    return tile.topk(min(k, width), largest=False).values


def group_minima(tile: Tensor, groups: int) -> Tensor:
    """Minima over columns that are equal modulo ``groups``, leaving out an incomplete round."""
    whole = tile.shape[1] // groups * groups
    if tile.stride(1) == 1:
        return tile[:, :whole].unflatten(1, (-1, groups)).amin(1)
    return tile.T[:whole].unflatten(0, (-1, groups)).amin(0).T
