"""The second stage of a stack: a logistic regression on its models' logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor, nn

from imbtrain.ensembles.cross_fit import CrossFit

# Nats that it costs to move the weights apart. A few rare rows cannot justify a lopsided blend.
_EVENNESS = 20.0
_LEAST_WEIGHT = 0.01
_ROWS = 80_000  # of each class


class LogitBlend(nn.Module):
    """A weighted sum of ``count`` models' logits, with one positive weight for each model."""

    weights: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("weights", torch.full((count,), 1 / count))

    def fit(self, logits: Tensor, fit: CrossFit) -> Tensor:
        """Learn from the logits ``(K, n, C)`` of ``fit.held_rows``, and return their blend."""
        kept, weights = fit.rows.thinned(fit.held_rows, fit.rows.class_limit(_ROWS), fit.seed)
        labels = fit.rows.y[fit.held_rows[kept]]
        found = _regress(
            logits[:, kept].mT.double().contiguous().numpy(), labels.numpy(), weights.numpy()
        )
        self.weights.copy_(torch.from_numpy(found))
        return self(logits)

    def forward(self, logits: Tensor) -> Tensor:
        return torch.tensordot(self.weights.to(logits), logits, 1)


def _regress(logits: NDArray, labels: NDArray, weights: NDArray) -> NDArray:
    """The likeliest weights for logits ``(K, C, n)``. Each class has a free bias meanwhile."""
    count, classes, _ = logits.shape
    weights = weights * len(weights) / weights.sum()
    target = np.equal.outer(np.arange(classes), labels) * weights
    # In these units every bias has about the curvature of a weight, which saves most of the steps.
    units = (len(weights) / (target.sum(1) + 1)) ** 0.5

    def loss_and_gradient(point: NDArray) -> tuple[float, NDArray]:
        blend, bias = point[:count], point[count:] * units
        log_probs = log_softmax(np.tensordot(blend, logits, 1) + bias[:, None], 0)
        errors, uneven = np.exp(log_probs) * weights - target, blend - blend.mean()
        loss = _EVENNESS * uneven @ uneven / 2 - np.vdot(log_probs, target)
        return loss, np.r_[np.tensordot(logits, errors) + _EVENNESS * uneven, errors.sum(1) * units]

    start = np.r_[np.full(count, 1 / count), np.zeros(classes)]
    bounds = [(_LEAST_WEIGHT, None)] * count + [(None, None)] * classes
    found = minimize(
        loss_and_gradient, start, jac=True, bounds=bounds, tol=1e-7, options={"maxfun": 50}
    )
    return found.x[:count]
