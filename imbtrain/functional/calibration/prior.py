"""Estimate the class shares of unlabelled rows from their probabilities."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from imbtrain.devices import cpu_fallback


@cpu_fallback()
def estimate_prior(probs: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest class shares ``(C,)`` of these rows, and their standard errors.

    It holds if only the shares have changed, and not what each class looks like. The result is the
    fixed point of the EM algorithm, which plain EM would take thousands of steps to reach when a
    class is rare. So L-BFGS climbs the same likelihood.

    Args:
        probs: Calibrated probabilities, ``(N, C)``.
        prior: The class shares that they were calibrated for, ``(C,)``.

    Reference:
        Saerens, Latinne and Decaestecker (2002), Adjusting the Outputs of a Classifier to New a
        Priori Probabilities.
    """
    values, old = probs.double().cpu().numpy(), prior.double().cpu().numpy().clip(min=1e-12)
    pace = old**-0.5  # evens out the curvature between common and rare classes

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Of each class's new share over its old. At the optimum the new shares sum to 1."""
        likelihoods = values @ (factors := point * pace)
        pull = (1 / likelihoods) @ values / len(values)
        return factors @ old - np.log(likelihoods).mean(), (old - pull) * pace

    bounds, options = [(1e-9, None)] * len(old), {"ftol": 1e-15, "gtol": 1e-9}
    factors = (
        pace * minimize(loss_and_gradient, 1 / pace, jac=True, bounds=bounds, options=options).x
    )
    shares, common = factors * old / (factors @ old), int((factors * old).argmax())
    slopes = values / old / (values @ factors)[:, None]
    slopes = np.delete(slopes - slopes[:, [common]], common, 1)
    covariance = np.linalg.inv(slopes.T @ slopes + 1e-6 * np.eye(len(old) - 1))
    variances = np.insert(covariance.diagonal(), common, covariance.sum())
    return torch.from_numpy(shares).to(probs.device), torch.from_numpy(variances**0.5).to(
        probs.device
    )
