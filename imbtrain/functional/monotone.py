"""Calibrate binary log odds by a rising line that bends at a few knots."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import lsq_linear
from torch import Tensor
from torch.nn import functional as F

from imbtrain.checks import as_logits
from imbtrain.functional.calibration import MAX_STEPS, fit_calibration, mislabelled_share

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
    totals = labels.bincount(weights, 2)
    slopes, knots = weights.new_ones(segments), weights.new_zeros(segments - 1)
    bends = segments > 1 and bool(totals.all())
    straight = logits
    if bends:
        # Both classes count alike in placing knots, so that they fall where the classes meet.
        ordered, order = logits.sort()
        passed = (weights / totals[labels])[order].cumsum(0) / 2
        levels = torch.linspace(0, 1, segments + 1).to(passed).clamp(0.01, 0.99)
        edges = ordered[torch.searchsorted(passed, levels)].to(weights)
        # One wild logit on the wrong side would flatten the line that the bends start from.
        knots, straight = edges[1:-1], logits.clamp(edges[0].item(), edges[-1].item())
    scale, biases, shares = fit_calibration(as_logits(straight), labels, weights, prior)
    bias = biases[1] - biases[0]
    if bends and shares.min() > 0:
        counts = labels[weights > 0].bincount().to(weights)
        weights = weights * (shares / totals)[labels] * counts.min() / shares.min()
        target = labels.to(weights).lerp(shares[1], mislabelled_share(counts))
        stretches = scale * _stretches(logits.to(weights), knots)
        slopes, bias = _fit_slopes(stretches, target, weights, bias)
    return BentLine(scale, bias, shares[1], knots, slopes)


def _fit_slopes(
    stretches: Tensor, target: Tensor, weights: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Logistic regression by Newton steps, each bounded so that every slope stays positive."""
    segments = stretches.shape[1]
    centre = stretches.median(0).values
    design = F.pad(stretches - centre, (0, 1), value=1)
    changes = torch.eye(segments + 1)[:-1].diff(dim=0).to(design)
    penalty = _STIFFNESS * changes.T @ changes
    lowest = np.append(np.full(segments, _LEAST_SLOPE), -np.inf)

    def loss(point: Tensor) -> Tensor:
        misfit = F.binary_cross_entropy_with_logits(
            design @ point, target, weights, reduction="sum"
        )
        return misfit + point @ penalty @ point / 2

    point = torch.cat([torch.ones_like(centre), (bias + centre.sum())[None]])
    for _ in range(MAX_STEPS):
        probs = (design @ point).sigmoid()
        gradient = (weights * (probs - target)) @ design + penalty @ point
        hessian = (design.T * (weights * probs * (1 - probs))) @ design + penalty
        hessian.diagonal().mul_(1 + 1e-9).add_(1e-9)
        root = cholesky(hessian.cpu().numpy())
        goal = solve_triangular(root, -gradient.cpu().numpy(), trans="T")
        bounds = (lowest - point.cpu().numpy(), np.inf)
        step = point.new_tensor(lsq_linear(root, goal, bounds, method="bvls").x)
        before = loss(point)
        while loss(point + step) > before * (1 + 1e-12):
            step /= 4
        point += step
        if -gradient @ step < 1e-9:
            break
    return point[:-1], point[-1] - point[:-1] @ centre
