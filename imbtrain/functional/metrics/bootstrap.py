"""Intervals for a metric, or for the difference between two models."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_tensor, check_count
from imbtrain.devices import cpu_fallback
from imbtrain.functional.tensors.weights import as_groups, as_weights, check_open_unit
from imbtrain.seeding import resolve_generator


class Interval(NamedTuple):
    """A value on the rows as they are, and the range that it may have on others like them.

    Attributes:
        value: The metric on the rows as they are.
        low: The lower end of the interval.
        high: Its upper end.

    Example:
        >>> gain = Interval(value=0.04, low=-0.01, high=0.09)
        >>> gain.low > 0  # so the gain may be chance
        False
    """

    value: float
    low: float
    high: float


@cpu_fallback()
def bootstrap(
    metric: Callable[..., Tensor],
    scores: TensorLike,
    labels: TensorLike,
    *,
    baseline: TensorLike | None = None,
    weights: TensorLike | None = None,
    groups: TensorLike | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    generator: torch.Generator | None = None,
) -> Interval:
    """A percentile interval from drawing the rows again with replacement.

    A draw only changes the rows' weights, so per-example costs stay with their rows. Draws on
    which the metric is undefined, such as those with no positive, are left out.

    Args:
        metric: Called as ``metric(scores, labels, weights=...)``, like every function of
            :mod:`imbtrain.functional.metrics`. Bind further arguments with ``functools.partial``.
        scores: What the metric takes first: probabilities, ``(N, C)`` or ``(N,)``, or actions.
        labels: Class indices, ``(N,)``.
        baseline: Another model's scores for the same rows, ``(N, ...)``. The result is then
            ``scores``' metric minus its metric, on the same draws.
        weights: How many real-life rows each row stands for, ``(N,)``.
        groups: Each row's group, such as a patient, ``(N,)``. A group's rows are drawn together.
        resamples: The number of draws.
        confidence: The share of draws that the interval spans.
        generator: The source of randomness.

    Example:
        >>> from imbtrain.functional.metrics import roc_auc
        >>> auc = bootstrap(roc_auc, [0.9, 0.8, 0.3, 0.1] * 25, [1, 0, 1, 0] * 25, resamples=50)
        >>> auc.low < auc.value == 0.75 < auc.high
        True
    """
    check_count(resamples, "resamples")
    tail = (1 - check_open_unit(confidence, "confidence")) / 2
    first, target = as_tensor(scores, "scores"), as_tensor(labels, "labels")
    second = None if baseline is None else as_tensor(baseline, "baseline")
    row_weights = as_weights(weights, first)
    if not len(first):
        raise ValueError("scores has no rows to draw from. Pass at least one.")
    ids = None if groups is None else as_groups(groups, len(first)).to(first.device)
    units = len(first) if ids is None else int(ids.max()) + 1
    generator = resolve_generator(generator, first.device)

    def measure(drawn: Tensor) -> float:
        value = float(metric(first, target, weights=drawn))
        return value if second is None else value - float(metric(second, target, weights=drawn))

    def draw() -> Tensor:
        picks = torch.randint(units, (units,), generator=generator, device=generator.device)
        times = picks.bincount(minlength=units).to(row_weights)
        return row_weights * (times if ids is None else times[ids])

    value = measure(row_weights)
    values = torch.tensor([measure(draw()) for _ in range(resamples)], dtype=torch.float64)
    return Interval(value, *values.nanquantile(values.new_tensor([tail, 1 - tail])).tolist())
