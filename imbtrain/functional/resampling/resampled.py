"""What every resampler returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from imbtrain.functional.tensors.tables import rows_where, take


class Resampled(NamedTuple):
    """Resampled rows and where each came from. Real rows come first, in input order.

    Attributes:
        x: The rows, ``(M, ...)``, with the input's type, device and trailing shape.
        y: Their classes, ``(M,)``.
        source: The input row that each came from, ``(M,)``, so ``weights[source]`` follows them.
        partner: The input row that it was blended with, ``(M,)``: -1 for a real row, ``source``
            for a copy.
        gap: How far it lies from ``source`` towards ``partner``, ``(M,)`` or, with a gap for each
            feature, ``(M, ...)``; 0 for real rows and copies.

    Example:
        >>> from imbtrain.functional import random_oversample
        >>> result = random_oversample(torch.arange(3.0), [0, 0, 1])
        >>> result.source.tolist(), result.partner.tolist()
        ([0, 1, 2, 2], [-1, -1, -1, 2])
    """

    x: Tensor
    y: Tensor
    source: Tensor
    partner: Tensor
    gap: Tensor

    def then(self, resampler: Callable[..., "Resampled"], **options: Any) -> "Resampled":
        """Resample again. ``source`` and ``partner`` still point into the first input.

        Args:
            resampler: A function from ``x`` and ``y`` to a :class:`Resampled`, such as ``enn``.
            options: Its keyword arguments.

        Example:
            >>> from imbtrain.functional import near_miss, smote
            >>> x, y = torch.arange(8.0), torch.tensor([0, 0, 0, 0, 0, 0, 1, 1])
            >>> result = near_miss(x, y, k=1, ratio=0.5).then(smote, k=1)
            >>> result.source[:6].tolist(), result.y.bincount().tolist()
            ([2, 3, 4, 5, 6, 7], [4, 4])
        """
        after = resampler(self.x, self.y, **options)
        source, added = self.source[after.source], after.partner >= 0
        if not added.any():
            return Resampled(
                after.x, after.y, source, self.partner[after.source], self.gap[after.source]
            )
        if (self.partner >= 0).any():
            raise ValueError(
                "resampler adds rows to a result that already holds added rows, which leaves "
                "them no single source and partner. Oversample once."
            )
        partner = self.source[after.partner].where(added, -1)
        return Resampled(after.x, after.y, source, partner, after.gap)


def keep_rows(x: Tensor, y: Tensor, keep: Tensor) -> Resampled:
    """The rows where the mask ``keep`` is true."""
    rows = rows_where(keep)
    gap = torch.zeros_like(rows, dtype=torch.float32)
    return Resampled(take(x, rows), y.index_select(0, rows), rows, torch.full_like(rows, -1), gap)
