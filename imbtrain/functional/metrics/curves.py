"""What every threshold on a score would flag, exactly and without sorting the common rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_probabilities
from imbtrain.costs import CostMatrix, check_costs
from imbtrain.devices import cpu_fallback
from imbtrain.functional.metrics.scores import positive_scores
from imbtrain.functional.tensors.weights import as_weights


class Curve(NamedTuple):
    """Totals of the rows that score at least each threshold, from the highest threshold down.

    By default only the scores of rows with a gain are thresholds, since lowering one past other
    rows never helps.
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

    @property
    def steps(self) -> Tensor:
        """What each threshold gains over the one before."""
        return self.gained.diff(prepend=self.gained.new_zeros(1))


def gain_curve(scores: Tensor, gains: Tensor, every_score: bool = False) -> Curve:
    """The curve of ``scores`` ``(N,)``, where flagging a row gains or, if negative, loses."""
    scores = scores.contiguous()
    marked = slice(None) if every_score else (gains > 0).nonzero()[:, 0]
    thresholds, slot = scores[marked].unique(return_inverse=True)
    size = len(thresholds)
    gained = gains.new_zeros(size).index_add_(0, slot, gains[marked].clamp_min(0)).flip(0).cumsum(0)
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


def flagging_gains(labels: TensorLike, costs: CostMatrix, weights: Tensor) -> tuple[Tensor, Tensor]:
    """What action 1 saves each row over action 0, and what action 0 costs all rows."""
    if check_costs(costs).num_actions != 2:
        raise ValueError(
            f"costs has {costs.num_actions} actions, but a threshold chooses between two. "
            "Use MinExpectedCost."
        )
    options = costs.given(as_labels(labels, rows=len(weights))).to(weights)
    return weights * (options[:, 0] - options[:, 1]), weights @ options[:, 0]


@cpu_fallback(nondeterministic=True)
def cost_curve(
    probs: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> tuple[Tensor, Tensor]:
    """Thresholds from infinity down, and the mean cost of flagging the rows that reach each."""
    scores = positive_scores(probs)
    row_weights = as_weights(weights, scores)
    gains, idle = flagging_gains(labels, costs, row_weights)
    curve = gain_curve(scores, gains, every_score=True)
    totals = torch.cat([idle[None], idle - curve.gained + curve.lost])
    thresholds = torch.cat([scores.new_full((1,), torch.inf), curve.thresholds])
    return thresholds, totals / row_weights.sum()


def reliability_curve(probs: Tensor, positive: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """The predicted rate, the actual one, and its 95% Wilson bounds, in bins of the log odds.

    Rows far too unlikely to hold a positive between them share the lowest bin.
    """
    as_probabilities(probs)
    floor = 0.1 * weights[positive].mean() / weights.sum()
    bins = probs.clamp(floor.item(), 0.99).logit().floor().long()
    values = torch.stack([torch.ones_like(weights), weights, probs, positive]) * weights
    bins -= bins.min()
    sums = values.new_zeros(4, int(bins.max()) + 1).index_add_(1, bins, values)
    total, squares, expected, found = sums[:, sums[0] > 0]
    rate, slack = found / total, 1.96**2 * squares / total**2
    centre, half = rate + slack / 2, (slack * rate * (1 - rate) + slack**2 / 4).sqrt()
    predicted = (expected / total).clamp_min(floor)
    return predicted, rate, (centre - half) / (1 + slack), (centre + half) / (1 + slack)
