"""Calibrate binary log odds by a rising line that bends at a few knots."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import lsq_linear
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from imbtrain.checks import as_logits
from imbtrain.functional.calibration.temperature import (
    MAX_STEPS,
    fit_calibration,
    mislabelled_share,
    pooled,
)

# A change of slope costs this much log likelihood, times half its square. So a few positives
# leave the line nearly straight, and many bend it freely.
_STIFFNESS = 3.0
_LEAST_SLOPE = 1e-3  # so that the rows' order survives


class BentLine(NamedTuple):
    """Calibrated log odds are ``scale * bend(logits, knots, slopes) + bias``."""

    scale: Tensor
    bias: Tensor
    rate: Tensor  # the share of positives that they hold for
    knots: Tensor
    slopes: Tensor


def bend(logits: Tensor, knots: Tensor, slopes: Tensor) -> Tensor:
    """A continuous line with K ``slopes`` between K - 1 ``knots``; all ones change nothing."""
    return (_stretches(logits, knots) * slopes).sum(-1)


def _stretches(logits: Tensor, knots: Tensor) -> Tensor:
    """How much of each logit lies in each segment."""
    reached = logits[..., None].minimum(F.pad(knots, (0, 1), value=torch.inf))
    return torch.cat([reached[..., :1], reached.diff()], -1)


def fit_bent_line(
    logits: Tensor, labels: Tensor, weights: Tensor, prior: Tensor | None, segments: int
) -> BentLine:
    """Fit single logits ``(N,)``; the other arguments are those of ``fit_calibration``."""
    counts = labels.bincount((weights > 0).to(weights), 2)
    if segments == 1 or not counts.all() or (prior is not None and not prior.all()):
        scale, biases, shares = fit_calibration(as_logits(logits), labels, weights, prior)
        knots, slopes = weights.new_zeros(segments - 1), weights.new_ones(segments)
        return BentLine(scale, biases[1] - biases[0], shares[1], knots, slopes)

    logits, labels, weights = pooled(logits.to(weights), labels, weights)
    totals = labels.bincount(weights)
    # Both classes count alike in placing knots, so that they fall where the classes meet.
    passed = (weights / totals[labels]).cumsum(0) / 2
    levels = torch.linspace(0, 1, segments + 1).to(passed).clamp(0.01, 0.99)
    edges = logits[torch.searchsorted(passed, levels)].sort().values
    # One wild logit on the wrong side would flatten the line that the bends start from.
    tame = as_logits(logits.clamp(edges[0], edges[-1]))
    scale, biases, shares = fit_calibration(tame, labels, weights, prior)
    problem = (
        scale * _stretches(logits, edges[1:-1]),
        labels.to(weights).lerp(shares[1], mislabelled_share(counts)),
        weights * (shares / totals)[labels] * counts.min() / shares.min(),
        biases.diff(),
    )
    fitted = weights.new_tensor(_fit_slopes(*(part.cpu().numpy() for part in problem)))
    return BentLine(scale, fitted[-1], shares[1], edges[1:-1], fitted[:-1])


def _fit_slopes(stretches: NDArray, target: NDArray, weights: NDArray, bias: NDArray) -> NDArray:
    """The slopes, then the bias: Newton steps on the log loss that keep every slope positive."""
    segments = stretches.shape[1]
    centre = stretches[len(stretches) // 2]
    design = np.c_[stretches - centre, np.ones_like(target)]
    changes = np.diff(np.eye(segments, segments + 1), axis=0)
    penalty = _STIFFNESS * changes.T @ changes
    lowest = np.append(np.full(segments, _LEAST_SLOPE), -np.inf)

    def loss(point: NDArray) -> float:
        odds = design @ point
        return weights @ (np.logaddexp(0, odds) - target * odds) + point @ penalty @ point / 2

    point = np.append(np.ones(segments), bias + centre.sum())
    for _ in range(MAX_STEPS):
        probs = expit(design @ point)
        gradient = (weights * (probs - target)) @ design + penalty @ point
        hessian = (design.T * (weights * probs * (1 - probs))) @ design + penalty
        root = np.linalg.cholesky(hessian + np.diag(1e-9 * (1 + hessian.diagonal())))
        goal = np.linalg.solve(root, -gradient)
        step = lsq_linear(root.T, goal, (lowest - point, np.inf), method="bvls").x
        tolerated = loss(point) * (1 + 1e-12) + 1e-12
        while loss(point + step) > tolerated:
            step /= 4
        point += step
        if -gradient @ step < 1e-7:
            break
    return np.append(point[:-1], point[-1] - point[:-1] @ centre)
