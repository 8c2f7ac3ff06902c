"""Metrics that hold for rare events.

Each takes optional row weights, and is NaN where it is undefined. Metrics of scores are those of
class 1 if there are two classes, and otherwise the mean over the classes, or labels, present.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_probabilities
from imbtrain.costs import CostMatrix, check_costs
from imbtrain.devices import cpu_fallback
from imbtrain.docstrings import fill_args
from imbtrain.functional.metrics.curves import Curve, class_curve, gain_curve
from imbtrain.functional.metrics.scores import one_against_rest
from imbtrain.functional.tensors.weights import as_weights, check_range


@cpu_fallback(nondeterministic=True)
def average_precision(
    probs: TensorLike, labels: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """The mean precision at the positives. Random scores get the positives' share of the rows.

    Args:
        probs: Probabilities, ``(N, C)``; any score that rises with class 1 of two, ``(N,)``; or a
            score for each label, ``(N, L)``.
        labels: Class indices, ``(N,)``, or 0 and 1 for each label, ``(N, L)``.
        weights: How many real-life rows each row stands for, ``(N,)``.

    Example:
        >>> average_precision([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
        tensor(0.8333, dtype=torch.float64)
    """
    return _over_curves(area_under_precision, probs, labels, weights)


@fill_args(average_precision)
@cpu_fallback(nondeterministic=True)
def roc_auc(probs: TensorLike, labels: TensorLike, weights: TensorLike | None = None) -> Tensor:
    """The chance that a positive scores above a negative; ties count half.

    Example:
        >>> roc_auc([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0]).item()
        0.75
    """
    return _over_curves(area_under_roc, probs, labels, weights)


@fill_args(average_precision)
@cpu_fallback(nondeterministic=True)
def recall_at_precision(
    probs: TensorLike, labels: TensorLike, precision: float, weights: TensorLike | None = None
) -> Tensor:
    """The highest recall of any threshold with at least this precision.

    Args:
        precision: The least share of the flagged rows that must be positive.

    Example:
        >>> recall_at_precision([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0], precision=0.9).item()
        0.5
    """
    check_range(precision, "precision", 1)
    return _over_curves(lambda c: _best_recall(c, c.precision >= precision), probs, labels, weights)


@fill_args(average_precision)
@cpu_fallback(nondeterministic=True)
def recall_at_fpr(
    probs: TensorLike, labels: TensorLike, fpr: float, weights: TensorLike | None = None
) -> Tensor:
    """The highest recall of any threshold that flags at most this share of the negatives.

    Args:
        fpr: The largest share of the negatives that may be flagged.

    Example:
        >>> recall_at_fpr([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0], fpr=0.1).item()
        0.5
    """
    check_range(fpr, "fpr", 1)
    return _over_curves(
        lambda c: _best_recall(c, ~(c.false_positive_rate > fpr)), probs, labels, weights
    )


def area_under_precision(curve: Curve) -> Tensor:
    """Average precision, from a curve.

    Args:
        curve: The true and false positives at each threshold.

    Example:
        >>> scores, positive = torch.tensor([0.9, 0.8, 0.3]), torch.tensor([True, False, True])
        >>> area_under_precision(class_curve(scores, positive, torch.ones(3)))
        tensor(0.8333)
    """
    return curve.steps @ curve.precision / curve.total_gain


@fill_args(area_under_precision)
def area_under_roc(curve: Curve) -> Tensor:
    """ROC AUC, from a curve.

    Example:
        >>> scores, positive = torch.tensor([0.9, 0.8, 0.3]), torch.tensor([True, False, True])
        >>> area_under_roc(class_curve(scores, positive, torch.ones(3)))
        tensor(0.5000)
    """
    outranking = curve.steps @ (curve.lost + curve.lost_above) / 2
    return 1 - outranking / (curve.total_gain * curve.total_loss)


def _best_recall(curve: Curve, allowed: Tensor) -> Tensor:
    return curve.gained[allowed][-1:].sum() / curve.total_gain


def _over_curves(
    measure: Callable[[Curve], Tensor],
    probs: TensorLike,
    labels: TensorLike,
    weights: TensorLike | None,
) -> Tensor:
    problems = one_against_rest(probs, labels, weights)
    return torch.stack([measure(class_curve(*problem)) for _, *problem in problems]).nanmean()


@fill_args(average_precision)
@cpu_fallback(nondeterministic=True)
def calibration_error(
    probs: TensorLike, labels: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """The widest gap between expected and actual positives in any range of scores, per positive.

    The usual error divides by all rows, so that at 1:10,000 always saying "no" scores 0.0001.
    Here it scores 1, and probabilities that are three times too high score 2. There are no bins
    to choose. True probabilities score up to about ``1.6 / sqrt(positives)`` by chance.

    Args:
        probs: Probabilities: of each class, ``(N, C)``; of class 1 of two, ``(N,)``; or of each
            label, ``(N, L)``.

    Example:
        >>> calibration_error([0.75, 0.75, 0.75, 0.75], [1, 0, 0, 0]).item()
        2.0
    """
    errors = []
    for _, scores, positive, row_weights in one_against_rest(probs, labels, weights):
        as_probabilities(scores)
        actual = positive.to(row_weights)
        curve = gain_curve(scores, row_weights * (actual - scores))
        # The running gap peaks at a threshold, and dips just before one or at either end.
        ends = torch.stack([curve.total_gain * 0, curve.total_gain - curve.total_loss])
        dips = curve.gained - curve.steps - curve.lost_above
        low, high = torch.cat([ends, dips, curve.gained - curve.lost]).aminmax()
        errors.append((high - low) / (row_weights @ actual))
    return torch.stack(errors).nan_to_num(torch.nan, posinf=torch.nan).nanmean()


@fill_args(calibration_error)
@cpu_fallback()
def brier_score(probs: TensorLike, labels: TensorLike, weights: TensorLike | None = None) -> Tensor:
    """The mean squared error of the probabilities: of class 1 of two, else summed over classes.

    Example:
        >>> brier_score([0.5, 0.0], [1, 0]).item()
        0.125
    """
    errors = []
    for _, scores, positive, row_weights in one_against_rest(probs, labels, weights):
        as_probabilities(scores)
        errors.append(row_weights @ (positive.to(row_weights) - scores) ** 2 / row_weights.sum())
    return torch.stack(errors).sum()


@fill_args(average_precision)
def class_totals(
    actions: TensorLike,
    labels: TensorLike,
    weights: TensorLike | None = None,
    num_classes: int | None = None,
) -> Tensor:
    """Sums that add up over batches, ``(3, C)``: each class's actual, predicted and right rows.

    Args:
        actions: The class that each row was assigned, ``(N,)``.
        labels: The actual classes, ``(N,)``.
        num_classes: By default one more than the largest index.

    Example:
        >>> class_totals([0, 1, 1, 1, 1], [0, 0, 0, 0, 1]).tolist()
        [[4.0, 1.0], [1.0, 4.0], [1.0, 1.0]]
    """
    actual = as_labels(labels, num_classes=num_classes)
    predicted = as_labels(actions, "actions", rows=len(actual), num_classes=num_classes).to(actual)
    row_weights = as_weights(weights, actual)
    size = num_classes or max(len(actual.bincount()), len(predicted.bincount()))
    totals = row_weights.new_zeros(3, size)
    totals[0].index_add_(0, actual, row_weights)
    totals[1].index_add_(0, predicted, row_weights)
    totals[2].index_add_(0, actual, row_weights * (actual == predicted))
    return totals


def gmean_of(totals: Tensor) -> Tensor:
    """The G-mean, from :func:`class_totals`.

    Args:
        totals: Each class's actual, predicted and right rows, ``(3, C)``.

    Example:
        >>> gmean_of(class_totals([0, 1, 1, 1, 1], [0, 0, 0, 0, 1])).item()
        0.5
    """
    return (totals[2] / totals[0]).log().nanmean().exp()


def _balanced_accuracy_of(totals: Tensor) -> Tensor:
    return (totals[2] / totals[0]).nanmean()


def _mcc_of(totals: Tensor) -> Tensor:
    actual, predicted, right = totals
    rows = actual.sum()
    spread = (actual @ (rows - actual)) * (predicted @ (predicted.sum() - predicted))
    return torch.where(spread > 0, (right.sum() * rows - actual @ predicted) / spread.sqrt(), 0)


@fill_args(class_totals)
@cpu_fallback()
def gmean(actions: TensorLike, labels: TensorLike, weights: TensorLike | None = None) -> Tensor:
    """The geometric mean of the recalls of the classes present; 0 if one is never found.

    Example:
        >>> gmean([0, 1, 1, 1, 1], [0, 0, 0, 0, 1]).item()
        0.5
    """
    return gmean_of(class_totals(actions, labels, weights))


@fill_args(class_totals)
@cpu_fallback()
def balanced_accuracy(
    actions: TensorLike, labels: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """The mean recall of the classes present.

    Example:
        >>> balanced_accuracy([0, 1, 1, 1, 1], [0, 0, 0, 0, 1]).item()
        0.625
    """
    return _balanced_accuracy_of(class_totals(actions, labels, weights))


@fill_args(class_totals)
@cpu_fallback()
def mcc(actions: TensorLike, labels: TensorLike, weights: TensorLike | None = None) -> Tensor:
    """The Matthews correlation; 0 if the actions, or the labels, are all alike.

    Example:
        >>> mcc([0, 1, 1, 1, 1], [0, 0, 0, 0, 1]).item()
        0.25
    """
    return _mcc_of(class_totals(actions, labels, weights))


@fill_args(class_totals)
@cpu_fallback(nondeterministic=True)
def summary(
    probs: TensorLike,
    labels: TensorLike,
    actions: TensorLike | None = None,
    weights: TensorLike | None = None,
) -> dict[str, Tensor]:
    """The usual figures for a rare event, each a single number.

    Args:
        probs: Probabilities, ``(N, C)``, or those of class 1 of two, ``(N,)``.
        actions: The class that each row was assigned, ``(N,)``; by default the likeliest.

    Returns:
        ``ap`` beside ``ap_chance``, ``roc_auc``, ``brier``, ``calibration_error``,
        ``balanced_accuracy``, ``gmean``, ``mcc``, and ``precision_<c>`` and ``recall_<c>`` for
        each class.

    Example:
        >>> figures = summary([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
        >>> figures["ap_chance"].item(), figures["roc_auc"].item()
        (0.5, 0.75)
    """
    values = as_probabilities(probs).detach()
    target = as_labels(labels, rows=len(values), num_classes=values.shape[1]).to(values.device)
    chosen = values.argmax(1) if actions is None else actions
    totals = class_totals(chosen, target, weights, values.shape[1])
    scores = values[:, 1].contiguous() if values.shape[1] == 2 else values
    ranking = []
    for _, *problem in one_against_rest(scores, target, weights):
        curve = class_curve(*problem)
        share = curve.total_gain.where(curve.total_gain > 0, torch.nan) / totals[0].sum()
        ranking.append(torch.stack([area_under_precision(curve), share, area_under_roc(curve)]))
    ap, chance, auc = torch.stack(ranking).nanmean(0)
    return {
        "ap": ap,
        "ap_chance": chance,
        "roc_auc": auc,
        "brier": brier_score(scores, target, weights),
        "calibration_error": calibration_error(scores, target, weights),
        "balanced_accuracy": _balanced_accuracy_of(totals),
        "gmean": gmean_of(totals),
        "mcc": _mcc_of(totals),
        **{f"precision_{c}": value for c, value in enumerate(totals[2] / totals[1])},
        **{f"recall_{c}": value for c, value in enumerate(totals[2] / totals[0])},
    }


@fill_args(class_totals)
def cost_totals(
    actions: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> Tensor:
    """Sums that add up over batches: the rows' weight, their cost, then each constant action's.

    Args:
        actions: The index of the action taken on each row, ``(N,)``.
        costs: One matrix for all rows, or one for each.

    Example:
        >>> cost_totals([1, 1, 1, 0], [1, 0, 1, 0], CostMatrix.binary(fp=1, fn=9)).tolist()
        [4.0, 1.0, 18.0, 2.0]
    """
    options = check_costs(costs).given(labels)
    taken = as_labels(actions, "actions", rows=len(options), num_classes=costs.num_actions)
    row_weights = as_weights(weights, options)
    incurred = row_weights @ options.gather(1, taken[:, None].to(options.device))
    return torch.cat([row_weights.sum()[None], incurred, row_weights @ options])


def mean_cost_of(totals: Tensor) -> Tensor:
    """The mean cost, from :func:`cost_totals`.

    Args:
        totals: The rows' weight, their cost, and that of each constant action, ``(2 + A,)``.

    Example:
        >>> mean_cost_of(torch.tensor([4.0, 1.0, 18.0, 2.0])).item()
        0.25
    """
    return totals[..., 1] / totals[..., 0]


@fill_args(mean_cost_of)
def savings_of(totals: Tensor) -> Tensor:
    """The savings, from :func:`cost_totals`.

    Example:
        >>> savings_of(torch.tensor([4.0, 1.0, 18.0, 2.0])).item()
        0.5
    """
    baseline = totals[..., 2:].amin(-1)
    return torch.where(baseline > 0, 1 - totals[..., 1] / baseline, torch.nan)


@fill_args(cost_totals)
@cpu_fallback()
def mean_cost(
    actions: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> Tensor:
    """What the actions cost a row, on average.

    Example:
        >>> mean_cost([1, 1, 1, 0], [1, 0, 1, 0], CostMatrix.binary(fp=1, fn=9)).item()
        0.25
    """
    return mean_cost_of(cost_totals(actions, labels, costs, weights))


@fill_args(cost_totals)
@cpu_fallback()
def savings(
    actions: TensorLike, labels: TensorLike, costs: CostMatrix, weights: TensorLike | None = None
) -> Tensor:
    """One minus the actions' cost over that of the best constant action; NaN if that is not > 0.

    Example:
        >>> savings([1, 1, 1, 0], [1, 0, 1, 0], CostMatrix.binary(fp=1, fn=9)).item()
        0.5
    """
    return savings_of(cost_totals(actions, labels, costs, weights))
