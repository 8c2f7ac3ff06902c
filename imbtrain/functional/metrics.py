"""Metrics that hold for rare events. Each takes optional row weights; undefined values are NaN."""

from collections.abc import Callable

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_finite
from imbtrain.costs import CostMatrix, check_costs
from imbtrain.functional.curves import Curve, class_curve
from imbtrain.functional.weights import as_weights


def average_precision(
    probs: TensorLike, labels: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """Average precision: of class 1 if there are two, else the mean over the classes present.

    Example:
        >>> average_precision([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
        tensor(0.8333, dtype=torch.float64)
    """
    return _over_classes(_average_precision, probs, labels, weights)


def _average_precision(curve: Curve) -> Tensor:
    found = curve.gained.diff(prepend=curve.gained.new_zeros(1))
    return found @ curve.precision / curve.total_gain


def _over_classes(
    measure: Callable[[Curve], Tensor],
    probs: TensorLike,
    labels: TensorLike,
    weights: TensorLike | None,
) -> Tensor:
    scores = as_tensor(probs, "probs").detach()
    check_finite(scores, "probs")
    scores = scores.reshape(len(scores), -1)
    target = as_labels(labels, rows=len(scores), num_classes=max(scores.shape[1], 2))
    w = as_weights(weights, scores)
    if scores.shape[1] <= 2:
        return measure(class_curve(scores[:, -1], target == 1, w))
    return torch.stack(
        [measure(class_curve(scores[:, c], target == c, w)) for c in target.unique().tolist()]
    ).nanmean()


def cost_totals(
    actions: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> Tensor:
    """Sums that add up over batches: the rows' weight, their cost, then each constant action's."""
    options = check_costs(costs).given(labels)
    taken = as_labels(actions, "actions", rows=len(options), num_classes=costs.num_actions)
    row_weights = as_weights(weights, options)
    incurred = row_weights @ options.gather(1, taken[:, None].to(options.device))
    return torch.cat([row_weights.sum()[None], incurred, row_weights @ options])


def mean_cost_of(totals: Tensor) -> Tensor:
    """The mean cost, from :func:`cost_totals`."""
    return totals[1] / totals[0]


def savings_of(totals: Tensor) -> Tensor:
    """The savings, from :func:`cost_totals`."""
    baseline = totals[2:].min()
    return torch.where(baseline > 0, 1 - totals[1] / baseline, torch.nan)


def mean_cost(
    actions: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> Tensor:
    """What the actions cost a row, on average."""
    return mean_cost_of(cost_totals(actions, labels, costs, weights))


def savings(
    actions: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> Tensor:
    """One minus the actions' cost over that of the best constant action; NaN if that is not > 0."""
    return savings_of(cost_totals(actions, labels, costs, weights))
