"""What every threshold on a score would flag, exactly and without sorting the common rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Curve(NamedTuple):
    """Totals of the rows that score at least each threshold, from the highest threshold down.

    Only scores of rows with a gain are thresholds: lowering one past other rows never helps.
    """

    thresholds: Tensor
    gained: Tensor  # true positives, in the plain case
    lost: Tensor  # false positives
    lost_above: Tensor  # the same without the rows that tie with the threshold
    total_gain: Tensor
    total_loss: Tensor

    @property
    def recall(self) -> Tensor:
        return self.gained / self.total_gain

    @property
    def precision(self) -> Tensor:
        return self.gained / (self.gained + self.lost)

    @property
    def false_positive_rate(self) -> Tensor:
        return self.lost / self.total_loss


def gain_curve(scores: Tensor, gains: Tensor) -> Curve:
    """The curve of ``scores`` ``(N,)``, where flagging a row gains or, if negative, loses."""
    scores = scores.contiguous()
    gaining = (gains > 0).nonzero()[:, 0]
    thresholds, slot = scores[gaining].unique(return_inverse=True)
    size = len(thresholds)
    gained = gains.new_zeros(size).index_add_(0, slot, gains[gaining]).flip(0).cumsum(0)
    # Even slots hold the rows between two thresholds, and odd slots those that equal one.
    slot = torch.searchsorted(thresholds, scores)
    tied = torch.cat([thresholds, thresholds.new_full((1,), torch.nan)])[slot] == scores
    slot = slot.mul_(2).add_(tied)
    lost = gains.new_zeros(2 * size + 1).index_add_(0, slot, gains.clamp_max(0))
    lost = lost.abs().flip(0).cumsum(0)
    return Curve(thresholds.flip(0), gained, lost[1::2], lost[:-1:2], gained[-1:].sum(), lost[-1])


def class_curve(scores: Tensor, positive: Tensor, weights: Tensor) -> Curve:
    """The curve whose gains and losses are the weights of true and false positives."""
    return gain_curve(scores, weights.where(positive, -weights))
