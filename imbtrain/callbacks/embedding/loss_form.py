"""Tell what an unknown loss does to the logits, from its gradient on one batch.

Cross-entropy has the gradient ``weight * (softmax(logits) - target)``. A loss of that family fits
one of a few variants of the formula to rounding error, and fits none of the others.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.optimize import least_squares
from torch import Tensor
from torch.nn import functional as F

from imbtrain.losses import LDAMLoss, LogitAdjustedLoss, Loss

MAX_ROWS = 512
# Two classes give one number a row, so variants differ only in how it curves along the logits.
MIN_SPREAD = 0.05
ROUNDING_ERRORS = 25
# A softmax loss ignores a constant added to a row, so each row's gradient sums to about zero.
MAX_DRIFT = 0.05
# Assumed when a batch has only one class. The rest are then so rare that it hardly matters.
USUAL_SMOOTHING = 0.1


class LossForm(NamedTuple):
    """What a loss does to the classes, besides weighing rows.

    Attributes:
        added: The offset that it adds to each logit, ``(C,)``.
        smoothing: The share of a label that it spreads over all classes.
        weighs: Whether its weights are still to be measured, or ``added`` accounts for them.
    """

    added: Tensor
    smoothing: float = 0.0
    weighs: bool = True


def declared_form(loss: Loss | None, classes: int) -> LossForm | None:
    """The form of a loss with offsets, margins or smoothing. Weights alone are better measured."""
    if loss is None or not (isinstance(loss, LogitAdjustedLoss | LDAMLoss) or loss.label_smoothing):
        return None
    shift = loss.log_shift
    shift = torch.zeros(classes) if shift is None else shift
    if shift.shape != (classes,):  # it serves another head
        return None
    return LossForm(-shift, loss.label_smoothing, weighs=False)


def read_form(logits: Tensor, grads: Tensor, labels: Tensor, head: str) -> LossForm | None:
    """The form of the loss whose gradient at ``logits`` is ``grads``, both ``(N, C)``.

    Returns:
        None if this batch cannot tell. A loss outside the family, such as the focal loss, is read
        as cross-entropy with a weight for each row.

    Raises:
        ValueError: If the loss does not treat the head's outputs as the logits of these labels.
    """
    tolerance = ROUNDING_ERRORS * torch.finfo(grads.dtype).eps
    used = (grads.isfinite().all(1) & grads.ne(0).any(1)).nonzero()[:MAX_ROWS, 0]
    logits, grads, labels = logits[used].cpu().double(), grads[used].cpu().double(), labels[used]
    labels = labels.cpu()
    if grads.sum(1).abs().sum() > MAX_DRIFT * grads.abs().sum():
        raise ValueError(
            f"The loss does not take a softmax over the outputs of {head!r}. Pass head= with the "
            "submodule that gives raw logits, for one class a row."
        )
    if not _is_telling(logits, labels):
        return None

    def misfit(seen: Tensor, classes: Tensor = labels) -> Tensor:
        return _misfit(seen.softmax(1) - F.one_hot(classes, seen.shape[1]), grads, classes)

    none = logits.new_zeros(logits.shape[1])
    if misfit(logits).norm() < tolerance:
        return LossForm(none)
    if len(none) == 2:
        added = F.pad(_solve(lambda step: misfit(logits + F.pad(step, (1, 0)))), (1, 0))
    else:
        added = _offsets_of_many(logits, grads, labels)
    if misfit(logits + added).norm() < tolerance:
        return LossForm(added)
    if form := _smoothed(logits, grads, labels, tolerance):
        return form
    scale = _solve(lambda log: misfit(logits * log.exp())).exp()
    if misfit(logits * scale).norm() < tolerance:
        raise ValueError(
            f"The outputs of {head!r} are multiplied by {float(scale):.3g} before the loss, so "
            "they are not the model's logits. Pass head= with a submodule that includes the scale."
        )
    if misfit(logits, grads.argmin(1)).norm() < tolerance:
        raise ValueError(
            f"The loss pairs the rows of {head!r} with other labels than the batch's. If the step "
            "shifts or recodes them, pass labels= with a function of the batch that does the same."
        )
    return LossForm(none)


def _is_telling(logits: Tensor, labels: Tensor) -> bool:
    if logits.shape[1] > 2:
        return len(labels.unique()) > 1
    margins = logits.diff()[labels == labels.mode().values] if len(labels) else labels
    return len(margins) >= 4 and bool(margins.std() > MIN_SPREAD)


def _misfit(errors: Tensor, grads: Tensor, labels: Tensor) -> Tensor:
    """What a weight for each class leaves unexplained of ``grads``. Its norm is at most 1."""

    def class_sums(values: Tensor) -> Tensor:
        return labels.bincount(values.sum(1))[labels, None]

    weights = class_sums(errors * grads) / class_sums(errors.square())
    sizes = class_sums(grads.square()) * len(labels.unique())
    return ((grads - weights.nan_to_num() * errors) / sizes.sqrt()).flatten()


def _solve(misfit: Callable[[Tensor], Tensor]) -> Tensor:
    """The one number, as a ``(1,)`` tensor, that brings ``misfit`` closest to zero."""
    fit = least_squares(lambda x: misfit(torch.tensor(x)).numpy(), 0.0, gtol=1e-15, max_nfev=30)
    return torch.tensor(fit.x)


def _offsets_of_many(logits: Tensor, grads: Tensor, labels: Tensor) -> Tensor:
    """A row shows the offsets of all classes but its own; a row of another class fills that in."""
    rows = torch.stack([labels.argmin(), labels.argmax()])
    first, second = grads[rows].log() - logits[rows]  # NaN at the label, where grads is negative
    return first.where(first.isfinite(), second + (first - second).nanmean())


def _smoothed(logits: Tensor, grads: Tensor, labels: Tensor, tolerance: float) -> LossForm | None:
    """The form of label smoothing with class weights, if the largest class has one soft target."""
    label, probs = labels.mode().values, logits.softmax(1)
    own, classes = labels == label, logits.shape[1]
    varying = probs[own] - probs[own].mean(0)
    size = (varying * grads[own]).sum() / varying.square().sum()
    masses = size * probs[own] - grads[own]
    mass = masses.mean(0)
    if not ((masses - mass).norm() < tolerance * grads[own].norm() and mass.min() > 0):
        return None

    # That target is the class weights times a smoothed label. Other rows tell the two apart.
    def unmixed(share: Tensor) -> tuple[Tensor, Tensor]:
        targets = F.one_hot(labels, classes) * (1 - share) + share / classes
        return mass / targets[own][0], targets

    def misfit(share: Tensor) -> Tensor:
        masses = torch.mul(*unmixed(share))
        return (masses.sum(1, keepdim=True) * probs - masses - grads).flatten() / size

    usual = torch.tensor([USUAL_SMOOTHING])
    share = usual if own.all() else _solve(lambda x: misfit(usual * x.exp())).exp() * usual
    return LossForm(-unmixed(share)[0].log(), float(share), weighs=False)
