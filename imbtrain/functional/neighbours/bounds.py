"""Float32 estimates of squared distances, with a proven bound on their rounding error."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from imbtrain.functional.tensors.memory import TILE, allocate, blocks

_FLOAT = torch.finfo(torch.float32)
# Squared norms below this leave room for every sum in a product.
_FAR = _FLOAT.max / 64


class DistanceBounds:
    r"""Rows in a form that gives squared distances by one matrix product.

    A centred row :math:`q` is stored as :math:`(q, |q|^2, 1)`. Its product with
    :math:`(-2r, 1, |r|^2)` is :math:`d^2 = |q - r|^2`. Summed in any order with unit roundoff
    :math:`u`, the :math:`n` terms and the norms are off by at most
    :math:`\gamma ((|q| + |r|)^2 + |q|^2 + |r|^2)`, where :math:`\gamma` is a little over
    :math:`nu`. As :math:`|r| \le |q| + d`, that is under :math:`\gamma (9 |q|^2 + 5 d^2)`, so a
    distant outlier does not loosen the bound for other rows.

    The methods take estimates of shape ``(Q, n)``, and the :meth:`slack` of their queries.

    Attributes:
        rows: The encoded points.
        padded: The same, filled up to a multiple of ``multiple`` with rows that are far from all.
    """

    def __init__(self, points: Tensor, multiple: int = 1) -> None:
        # Until glibc has freed a block larger than a tile, it maps fresh pages for every tile.
        torch.empty(7 * TILE, dtype=torch.uint8)
        self.centre = middle(points)
        self.padded = self.encode(points, padding=-len(points) % multiple)
        self.rows = self.padded[: len(points)]
        # The 8 further terms cover the two norms and the rounding of the centred rows.
        self.gamma = 1.05 * (points.shape[1] + 8) * _FLOAT.eps / 2

    def encode(self, points: Tensor, padding: int = 0) -> Tensor:
        """``points`` in the form of ``rows``."""
        count, features = points.shape
        rows = allocate((count + padding, features + 2), points, torch.float32)
        centred = torch.sub(points, self.centre, out=rows[:count, :-2])
        rows[:count, -2] = torch.linalg.vector_norm(centred, dim=1).square_()
        if padding:
            rows[count:] = 0
            rows[count:, -2] = 16 * _FAR
        rows[:, -1] = 1
        return rows

    def holds_for(self, queries: Tensor) -> bool:
        """Whether the bounds hold: nothing overflows, and products have their full precision."""
        in_range = all(rows[:, -2].amax().item() < _FAR for rows in (queries, self.rows))
        # Several global settings let float32 products round their inputs, so try one out.
        trial = queries.new_zeros(128, 32)
        trial[:, 0] = 1 + 2**-16
        return in_range and self.gamma < 0.02 and bool(estimate(trial, trial)[0, 0] < -2)

    def slack(self, queries: Tensor) -> Tensor:
        """The part of the error that depends on the encoded query alone, ``(Q, 1)``."""
        underflow = 4 * queries.shape[1] * _FLOAT.tiny
        return queries[:, -2:-1] * (9 * self.gamma) + underflow

    def at_least(self, estimates: Tensor, slack: Tensor) -> Tensor:
        """Lower bounds on the squared distances behind ``estimates``."""
        return ((estimates - slack) / (1 + 5 * self.gamma)).clamp_(min=0)

    def at_most(self, estimates: Tensor, slack: Tensor) -> Tensor:
        """Upper bounds on the squared distances behind ``estimates``."""
        return (estimates + slack) / (1 - 5 * self.gamma)

    def surely_nearer(self, estimates: Tensor, slack: Tensor) -> Tensor:
        """Limits under which a row is truly nearer than those behind ``estimates``."""
        return self.at_least(estimates, slack) * (1 - 5 * self.gamma) - slack

    def surely_farther(self, estimates: Tensor, slack: Tensor) -> Tensor:
        """Limits over which a row is truly farther than those behind ``estimates``."""
        return self.at_most(estimates, slack) * (1 + 5 * self.gamma) + slack


def middle(points: Tensor) -> Tensor:
    """A point amid the rows. The median of a few is quick, and unlike the mean ignores outliers."""
    few = points[:: len(points) // 7 + 1]
    return few.sort(0).values[(len(few) - 1) // 2]  # median() has no deterministic CUDA kernel


def estimate(rows: Tensor, probes: Tensor) -> Tensor:
    """Squared distances between encoded rows, ``(N, P)``. It is fastest with few ``probes``."""
    kernel = probes * -2
    kernel[:, -2], kernel[:, -1] = 1, probes[:, -2]
    with torch.autocast(rows.device.type, enabled=False):
        if not (rows.is_cpu and torch.backends.mkldnn.is_available()):
            return rows @ kernel.T
        # The same product as a 1x1 convolution, which oneDNN runs 2 to 5 times faster.
        image, kernel = rows[None, :, None].permute(0, 3, 1, 2), kernel[:, :, None, None]
        tile = torch.mkldnn_convolution(image, kernel, None, (0, 0), (1, 1), (1, 1), 1)
    return tile[0, :, :, 0].T.contiguous()


def query_blocks(queries: int, rows: Tensor, most: int = TILE) -> Iterable[slice]:
    """Blocks of queries that each fill a tile against all of ``rows``, or a part of them."""
    # With many features, it takes many queries to repay reading the rows.
    least = 32 if rows.shape[1] < 64 else 128
    size = max(least, min(most, TILE // len(rows)) // 64 * 64)
    return blocks(queries, size, queries * len(rows) * (rows.shape[1] + 16))


def row_parts(queries: Tensor, rows: Tensor) -> Iterable[slice]:
    """Parts of ``rows`` that each fill a tile against one block of ``queries``."""
    width = TILE // len(queries)
    return blocks(len(rows), width if width >= len(rows) else max(width // 512, 1) * 512)


def tiles(queries: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each of those parts and its estimates, ``(Q, n)``, in the layout that is quicker to make."""
    for part in row_parts(queries, rows):
        some = rows[part]
        yield (
            part,
            estimate(some, queries).T if len(queries) < len(some) else estimate(queries, some),
        )
