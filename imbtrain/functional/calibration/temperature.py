"""Fit a temperature and one bias a class, so that ``softmax(scale * logits + bias)`` is true."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from imbtrain.checks import as_logits

_CHUNK = 1 << 18  # logits handled at once: they stay in cache, and memory stays bounded
_BINS_AN_E_FOLD = 128
MAX_STEPS = 200
# Logits that rank no better than chance keep this much spread, so that their order survives.
_LEAST_SPREAD = 1e-3
# A row is wild if its logits are wrong by this many times the range of an ordinary row's.
_WILD = 20


def fit_calibration(
    logits: Tensor, labels: Tensor, weights: Tensor, prior: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest positive scale and biases.

    The biases are free, so each class's mean probability equals its share. About one row is
    counted as mislabelled, which keeps the scale finite on separable classes. Wildly wrong rows
    that would halve the scale count as ordinary errors.

    Args:
        logits: Finite, ``(N, C)``.
        labels: Class indices, ``(N,)``.
        weights: How many real-life rows each row stands for, ``(N,)``.
        prior: The real-life class shares, ``(C,)``, if those of the weighted rows differ.

    Returns:
        The scale, the biases ``(C,)``, and the class shares that they hold for ``(C,)``.
    """
    num_classes = logits.shape[1]
    if prior is not None:
        weights = weights * (prior / labels.bincount(weights, num_classes))[labels].nan_to_num(0, 0)
    if not weights.any():
        raise ValueError("There are no rows with any weight to calibrate on. Pass at least one.")
    weights = weights / weights.sum()
    shares = labels.bincount(weights, num_classes)
    present = shares > 0
    if present.all():
        return *_fit_present(logits, labels, weights, shares), shares

    warnings.warn(
        f"The calibration rows lack class {(~present).nonzero()[:10, 0].tolist()}, so its "
        "probability is a cautious guess. Calibrate on rows of every class.",
        stacklevel=4,
    )
    kept = weights > 0
    logits, weights = logits[kept], weights[kept]
    labels = (present.cumsum(0) - 1)[labels[kept]]
    scale, known = _fit_present(logits[:, present], labels, weights, shares[present])
    # An absent class takes the bias of the rarest one seen, lowered if need be until these rows
    # give it no more than its share: by the prior, or else half a row.
    shares = shares.where(present, 0.5 / len(labels)) if prior is None else prior
    total = (logits[:, present] * scale + known.to(logits)).logsumexp(1, keepdim=True)
    log_odds = (logits[:, ~present] * scale - total + weights.log()[:, None]).logsumexp(0)
    ceiling = shares[~present].clamp_min(1e-30).log() - log_odds
    bias = torch.empty_like(shares)
    bias[present] = known
    bias[~present] = ceiling.clamp_max(known[shares[present].argmin()])
    return scale, bias, shares / shares.sum()


def mislabelled_share(counts: Tensor) -> Tensor:
    """The share of labels to redraw from the class shares, so that about one in all changes."""
    return 1 / (2 + counts.sum() - counts.square().sum() / counts.sum())


def pooled(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Single logits as a few thousand rows, in rising order: the means of one class's narrow bins.

    Bins widen with the distance from the positives, so that no wild logit coarsens the rest.
    """
    positives = logits[labels == 1]
    centre = positives.median()
    unit = (positives - centre).abs().median().clamp_min(1e-12)
    offsets = logits - centre
    bins = offsets.abs().div_(unit).log1p_().mul_(_BINS_AN_E_FOLD).copysign_(offsets).long()
    bins = bins.sub_(bins.min()).mul_(2).add_(labels)
    totals, sums = bins.bincount(weights), bins.bincount(weights * logits)
    (used,) = totals.nonzero(as_tuple=True)
    return sums[used] / totals[used], used % 2, totals[used]


def _fit_present(
    logits: Tensor, labels: Tensor, weights: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """The scale and biases, for classes that all have rows."""
    mislabelled = mislabelled_share(labels.bincount(weights.sign()))
    rows = logits, labels, weights
    if len(shares) == 2:
        odds = logits[:, 1].to(weights) - logits[:, 0]
        means, classes, totals = pooled(odds, labels, weights)
        rows = as_logits(means), classes, totals
    scale, bias = _minimise(_Likelihood(*rows, shares, mislabelled))
    if (tamed := _tamed(*rows, shares)) is not None:
        steady = _minimise(_Likelihood(tamed, *rows[1:], shares, mislabelled))
        if steady[0] > 2 * scale:  # the wild rows had flattened the fit
            return steady
    if len(shares) != 2:
        return scale, bias
    # Pooling leaves the mean probability off by a hair, which one step on all rows removes.
    probs = odds.mul_(scale).add_(bias.diff()).sigmoid_()
    expected = weights @ probs
    bias[1] += (shares[1] - expected) / (expected - weights @ probs.square_()).clamp_min(1e-30)
    return scale, bias


def _tamed(logits: Tensor, labels: Tensor, weights: Tensor, shares: Tensor) -> Tensor | None:
    """The logits with wildly wrong rows shrunk to an ordinary size; None if there are none.

    The log loss has no bound, so one such row can outweigh all the rest.
    """
    top = logits.amax(1)
    wrong_by = top - logits.gather(1, labels[:, None])[:, 0]
    if wrong_by.max() <= _WILD:
        return None
    reach = top - logits.amin(1)
    # Classes count alike, or a rare class that stands far apart would not be ordinary.
    order = reach.argsort()
    passed = (weights / shares[labels])[order].cumsum(0)
    ordinary = reach[order[torch.searchsorted(passed, 0.75 * passed[-1])]].clamp_min(1)
    wild = wrong_by > _WILD * ordinary
    return logits * (ordinary / reach).where(wild, 1)[:, None] if wild.any() else None


def _minimise(likelihood: "_Likelihood") -> tuple[Tensor, Tensor]:
    """Damped Newton steps on the convex log loss."""
    shares = likelihood.shares
    # Adding one number to every bias changes nothing, so the commonest class's is held still.
    free = torch.ones(len(shares) + 1, dtype=torch.bool, device=shares.device)
    free[shares.argmax()] = False
    free[-1] = likelihood.gain > 1e-9 * likelihood.spread * shares.min()
    # The logits as they are start nearest, if they beat the shares alone.
    point = torch.cat([likelihood.centre, shares.new_ones(1)])
    loss, gradient, hessian = likelihood(point)
    if not (free[-1] and loss < torch.special.entr(shares).sum()):
        start = 1 if free[-1] else _LEAST_SPREAD
        scale = (start / likelihood.spread).nan_to_num(posinf=1)
        point = torch.cat([shares.log(), scale[None]])
        loss, gradient, hessian = likelihood(point)
    slack = 64 * torch.finfo(loss.dtype).eps
    for _ in range(MAX_STEPS):
        # Far from the optimum the curvature vanishes; this keeps a bias's step near 4 at most.
        hessian.diagonal()[:-1].add_(gradient[:-1].abs() / 4)
        hessian.diagonal().mul_(1 + 1e-9).add_(1e-30)
        step = torch.zeros_like(point)
        step[free] = torch.linalg.solve(hessian[free][:, free], gradient[free])
        if gradient @ step < 1e-9 * shares.min():
            point -= step
            break
        while (trial := likelihood(point - step))[0] > loss + slack * (1 + loss.abs()):
            step /= 4
        point -= step
        loss, gradient, hessian = trial
    return point[-1], point[:-1] - point[-1] * likelihood.centre


class _Likelihood:
    """The log loss, gradient and Hessian at a point: biases of centred logits, then the scale."""

    def __init__(
        self, logits: Tensor, labels: Tensor, weights: Tensor, shares: Tensor, mislabelled: Tensor
    ) -> None:
        rows = max(_CHUNK // len(shares), 256)
        self.logits, self.weights, self.shares = logits.split(rows), weights.split(rows), shares
        self.centre = torch.zeros_like(shares)
        self.centre = sum((z @ w for z, w in self._chunks()), self.centre)
        variance, own = shares.new_zeros(2)
        for (z, w), y in zip(self._chunks(), labels.split(rows), strict=True):
            z -= z.mean(0)
            variance = variance + z.square().mean(0) @ w
            own = own + z.gather(0, y[None])[0] @ w
        self.spread = variance.sqrt()
        # How far a row's own class scores above the others, on average.
        self.gain = own * (1 - mislabelled)

    def _chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        # Classes come first, since sums over a short last axis are slow.
        for logits, weights in zip(self.logits, self.weights, strict=True):
            z = logits.T.to(weights.dtype, memory_format=torch.contiguous_format, copy=True)
            yield z.sub_(self.centre[:, None]), weights

    def __call__(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bias, scale = point[:-1], point[-1]
        gradient = -torch.cat([self.shares, self.gain[None]])
        loss = gradient @ point
        hessian = point.new_zeros(len(point), len(point))
        confusion = hessian.new_zeros(len(bias), len(bias), dtype=torch.float32)
        for z, w in self._chunks():
            z -= z.mean(0)
            probs = torch.addcmul(bias[:, None], z, scale)
            top = probs.amax(0)
            total = probs.sub_(top).clamp_min_(-60).exp_().sum(0)
            probs /= total
            loss += (top + total.log()) @ w
            expected = (probs * z).sum(0)
            pull = probs * z.sub_(expected)
            gradient[:-1] += probs @ w
            gradient[-1] += expected @ w
            hessian[-1, :-1] += pull @ w
            hessian[-1, -1] += (pull.mul_(z) @ w).sum()
            # Curvature needs little precision; the floor keeps slow denormals out of the product.
            rooted = probs.mul_(w.sqrt()).clamp_min_(1e-18).float()
            confusion.addmm_(rooted, rooted.T)
        between = confusion.fill_diagonal_(0).to(hessian)
        hessian[:-1, :-1] = between.sum(1).diag() - between
        hessian[:-1, -1] = hessian[-1, :-1]
        return loss, gradient, hessian
