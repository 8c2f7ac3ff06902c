"""From what a loss pulls each row towards, to the rows that are fit to keep."""

from typing import NamedTuple

import torch
from torch import Tensor

_PURE = 0.85  # of a row's target; below this it is a blend, as mixup makes
_MOST_SMOOTHING = 0.15


class Targets(NamedTuple):
    """What the real loss makes of each row, all ``(N,)``.

    Attributes:
        labels: The class that it is mostly pulled towards, or ``C`` if it is left out.
        weights: How strongly, against a row of plain cross-entropy; 0 for a blend.
    """

    labels: Tensor
    weights: Tensor


def read_targets(pull: Tensor, labels: Tensor) -> Targets:
    """The targets behind ``pull``, ``(N, C)``, where the batch names ``labels`` or ``C``."""
    classes = pull.shape[1]
    is_real = (pull.sum(1) > 0) & (labels < classes)
    # Smoothing pulls every row towards every class, and says nothing of the row.
    floor = pull.where(is_real[:, None], torch.inf).amin(0)
    is_named = pull.new_zeros(classes + 1).index_fill_(0, labels, 1)[:-1] > 0
    strongest = pull.amax(0)
    smoothing = (floor / strongest).nan_to_num(0).amin().clamp(max=_MOST_SMOOTHING)
    floor = floor.minimum(smoothing * strongest).where(is_named, floor)
    excess = (pull - floor).clamp_(min=0)
    top, found = excess.max(1)
    is_real &= top > 0
    is_pure = is_real & (top >= _PURE * excess.sum(1))
    return Targets(found.where(is_real, classes), top.where(is_pure, 0))
