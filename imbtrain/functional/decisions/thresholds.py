"""Choose a threshold from labelled scores. Rows that score at least the threshold are flagged."""

import math
from typing import Literal, TypeAlias, get_args

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, check_choice
from imbtrain.costs import CostMatrix
from imbtrain.devices import cpu_fallback
from imbtrain.functional.metrics.curves import class_curve, flagging_gains, gain_curve
from imbtrain.functional.metrics.scores import positive_scores
from imbtrain.functional.tensors.weights import as_groups, as_weights, check_open_unit, check_range

Objective: TypeAlias = Literal["cost", "fbeta", "gmean", "balanced_accuracy"]


@cpu_fallback(nondeterministic=True)
def best_threshold(
    probs: TensorLike,
    labels: TensorLike,
    objective: Objective = "fbeta",
    *,
    beta: float = 1.0,
    costs: CostMatrix | None = None,
    weights: TensorLike | None = None,
) -> Tensor:
    """The exact best threshold on these rows, midway between the two scores that it parts.

    Of equally good ones it is the highest. It is infinite if flagging no row, or all, is best.

    Args:
        probs: Probabilities ``(N, 2)``, or any score that rises with class 1, ``(N,)``.
        labels: 0 or 1.
        objective: What to optimise.
        beta: For ``"fbeta"``, how many times recall outweighs precision.
        costs: For ``"cost"``, shared or per example.
        weights: How many real-life rows each row stands for.

    Example:
        >>> best_threshold([0.0, 0.25, 0.5, 0.75, 1.0], [0, 0, 1, 0, 1]).item()
        0.375
    """
    check_objective(objective, beta, costs)
    scores = positive_scores(probs)
    target = as_labels(labels, rows=len(scores), num_classes=2).to(scores.device)
    row_weights = as_weights(weights, scores)
    if not (target.bincount(row_weights, 2) > 0).all():
        raise ValueError("labels holds only one class, or none. A threshold needs rows of both.")
    if objective == "cost":
        if costs is None:
            raise ValueError("objective='cost' needs costs. Pass costs=CostMatrix.binary(...).")
        curve = gain_curve(scores, flagging_gains(target, costs, row_weights)[0])
        value = curve.gained - curve.lost
    else:
        curve = class_curve(scores, target == 1, row_weights)
        if objective == "fbeta":
            value = curve.gained / (curve.gained + curve.lost + beta**2 * curve.total_gain)
        elif objective == "gmean":
            value = curve.recall * (1 - curve.false_positive_rate)
        else:
            value = curve.recall - curve.false_positive_rate
    # Each objective is written so that flagging nothing scores 0.
    if not (value > 0).any():
        return row_weights.new_tensor(torch.inf)
    lowest_flagged = curve.thresholds[value.argmax()]
    below = scores.where(scores < lowest_flagged, -torch.inf).max().to(row_weights)
    middle = (lowest_flagged + below) / 2
    return middle.where((middle > below) | below.isinf(), lowest_flagged)


def check_objective(objective: str, beta: float, costs: object) -> None:
    """Refuse an unknown objective, and costs that it would ignore."""
    check_choice(objective, "objective", get_args(Objective))
    check_range(beta, "beta")
    if costs is not None and objective != "cost":
        raise ValueError(f"objective={objective!r} would ignore costs. Pass objective='cost'.")


@cpu_fallback(nondeterministic=True)
def recall_floor_threshold(
    probs: TensorLike,
    labels: TensorLike,
    recall: float,
    confidence: float = 0.95,
    weights: TensorLike | None = None,
    groups: TensorLike | None = None,
) -> Tensor:
    """The highest threshold whose recall on new rows is at least ``recall``, with ``confidence``.

    The share of all positives that score under the k-th lowest of n follows a beta law, whatever
    the scores' own distribution. The positives must be independent draws from those to come.
    With ``weights`` or ``groups``, n is their effective number, and the law holds approximately.
    """
    check_open_unit(recall, "recall")
    check_open_unit(confidence, "confidence")
    scores = positive_scores(probs)
    masses = as_weights(weights, scores)
    is_positive = as_labels(labels, rows=len(scores), num_classes=2).to(scores.device) == 1
    rows = (is_positive & (masses > 0)).nonzero()[:, 0]
    positives, order = scores[rows].sort()
    rows = rows[order].cpu()
    shares = (masses.cpu()[rows] / masses.cpu()[rows].sum()).numpy()
    units = np.arange(len(rows)) if groups is None else as_groups(groups, len(scores))[rows].numpy()
    squares, missed = shares**2, shares.cumsum() - shares
    size = 1 / np.square(np.bincount(units, shares)).sum() if len(rows) else 0.0
    # Heavy rows among the low scores make the missed share less certain than ``size`` says.
    below = (squares.cumsum() - squares) / squares.sum()
    spread = below * (1 - missed) ** 2 + (1 - below) * missed**2
    sizes = size / np.maximum(spread / np.maximum(missed * (1 - missed), 1e-300), 1)
    holds = betainc(missed * sizes + 1, (1 - missed) * sizes, 1 - recall) >= confidence
    if not (rank := int(np.logical_and.accumulate(holds).sum())):
        needed = math.ceil(math.log1p(-confidence) / math.log(recall))
        worth = f", which are worth {size:.0f} independent ones" * (round(size) < len(rows))
        raise ValueError(
            f"recall={recall} with confidence={confidence} needs at least {needed} positives, but "
            f"labels has {len(rows)}{worth}. Collect more, or lower either figure."
        )
    return positives[rank - 1]
