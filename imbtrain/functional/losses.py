"""The maths of the losses. Each gives one value a row, unless it takes a ``reduction``.

A softmax target is class indices ``(N,)``, or the mass ``(N, C)`` that each row puts on each
class: a probability times a class weight. A sigmoid target is the mass on each of the two classes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F


def softmax_focal(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    r""":math:`-(1 - p_y)^\gamma \log p_y` of logits ``(N, C)``; cross-entropy if gamma is 0."""
    if target.ndim == 1:
        return _focus(F.cross_entropy(logits, target, reduction="none"), gamma)
    return (target * _focus(-logits.log_softmax(1), gamma)).sum(1)


def _focus(surprise: Tensor, gamma: float) -> Tensor:
    missed = -surprise.neg().expm1()
    # Under 1, the power's slope is infinite at 0.
    return surprise * (missed.clamp_min(1e-12) if gamma < 1 else missed).pow(gamma)


def sigmoid_focal(logits: Tensor, negative: Tensor, positive: Tensor, gamma: float) -> Tensor:
    """:func:`softmax_focal` for single logits of any shape."""
    log_p, log_q = F.logsigmoid(logits), F.logsigmoid(-logits)
    if gamma:
        log_p, log_q = log_p * (gamma * log_q).exp(), log_q * (gamma * log_p).exp()
    return -torch.addcmul(positive * log_p, negative, log_q)


def sigmoid_cross_entropy(
    logits: Tensor, target: Tensor, weights: Tensor | None, reduction: str
) -> Tensor:
    """Binary cross-entropy with class ``weights`` ``(..., 2)``, in torch's own kernel."""
    if weights is None:
        return F.binary_cross_entropy_with_logits(logits, target, reduction=reduction)
    negative = weights[..., 0].clamp_min(1e-20)  # the kernel wants their ratio
    return F.binary_cross_entropy_with_logits(
        logits, target, negative, reduction=reduction, pos_weight=weights[..., 1] / negative
    )


def softmax_expected_cost(logits: Tensor, target: Tensor, saved: Tensor, blend: float) -> Tensor:
    r""":math:`(1 - b) (\max s - \sum_a s_a q_a) - b \sum_a s_a \log q_a`, with ``q`` the softmax.

    Args:
        logits: One for each action, ``(N, A)``.
        target: Class indices or masses.
        saved: What each action saves over the class's worst, ``(C, A)`` or ``(N, C, A)``.
        blend: The share :math:`b` of cross-entropy.
    """
    if target.ndim == 2:
        own, best = (target[:, None] @ saved)[:, 0], (target * saved.amax(-1)).sum(1)
    else:
        own = (
            saved.index_select(0, target)
            if saved.ndim == 2
            else saved[torch.arange(len(target)), target]
        )
        best = own.amax(1)
    return _ForgoneSavings.apply(logits, own, blend).add(best, alpha=1 - blend)


class _ForgoneSavings(torch.autograd.Function):
    """Autograd would make a dozen temporaries of the logits' size for this; here there are two."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, saved: Tensor, blend: float) -> Tensor:
        log_q = logits.log_softmax(1)
        entropy = _row_dot(saved, log_q)
        q = log_q.exp_()
        expected = _row_dot(saved, q)
        ctx.save_for_backward(q, saved, (1 - blend) * expected + blend * saved.sum(1))
        ctx.blend = blend
        return -expected.lerp(entropy, blend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        q, saved, level = ctx.saved_tensors
        upstream = upstream[:, None]
        gradient = torch.add(level[:, None], saved, alpha=ctx.blend - 1).mul_(q)
        return gradient.sub_(saved, alpha=ctx.blend).mul_(upstream), None, None


def _row_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None] @ b[:, None].mT)[:, 0, 0]


def sigmoid_expected_cost(logits: Tensor, alarm: Tensor, miss: Tensor, blend: float) -> Tensor:
    """:func:`softmax_expected_cost` for single logits, given the regrets of actions 1 and 0."""
    expected = miss.lerp(alarm, logits.sigmoid())
    return expected.lerp(sigmoid_focal(logits, alarm, miss, 0), blend)


def regrets(table: Tensor) -> Tensor:
    """What each action costs over the best one for the class, for costs ``(..., A, C)``."""
    return table - table.amin(-2, keepdim=True)


def mean_regrets(table: Tensor) -> Tensor:
    """What a wrong action costs over the right one on average, ``(..., C)``; never below 0."""
    actions, classes = table.shape[-2:]
    if actions != classes:
        raise ValueError(
            f"costs has {actions} actions for {classes} classes, so a class has no one right "
            "action to weigh errors against. Train with a plain loss and give these costs to "
            "MinExpectedCost, or use ExpectedCostLoss."
        )
    right = table.diagonal(dim1=-2, dim2=-1)
    return (table - right[..., None, :]).clamp_min(0).sum(-2) / (actions - 1)


def class_balanced_weights(counts: Tensor, beta: float) -> Tensor:
    """The inverse of each class's effective number of rows, scaled so that the mean row weighs 1.

    Reference:
        Cui et al. (2019), Class-Balanced Loss Based on Effective Number of Samples, CVPR.
    """
    weights = 1 / (counts if beta == 1 else 1 - beta**counts)
    return weights * counts.sum(-1, keepdim=True) / (weights * counts).sum(-1, keepdim=True)


def ldam_margins(counts: Tensor) -> Tensor:
    """Margins that go as ``counts ** -0.25``, with 1 for the rarest class.

    Reference:
        Cao et al. (2019), Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss,
        NeurIPS.
    """
    return (counts.amin(-1, keepdim=True) / counts) ** 0.25
