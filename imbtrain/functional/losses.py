"""The maths of the losses. Each gives one value a row, unless it takes a ``reduction``.

A softmax target is class indices ``(N,)``, or the mass ``(N, C)`` that each row puts on each
class: a probability times a class weight. A sigmoid target is the mass on each of the two classes.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_CACHED = 1 << 19  # logits that a CPU works through at once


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
    if target.ndim == 1 and saved.ndim == 2 and len(saved) <= len(target):
        best = saved.amax(1).index_select(0, target)
        return _ExpectedCost.apply(logits, saved, target, best, blend)
    rows = torch.arange(len(target), device=target.device)
    if target.ndim == 2:
        with torch.autocast(target.device.type, enabled=False):  # costs overflow half precision
            own = (target[:, None] @ saved)[:, 0]
        best = (target * saved.amax(-1)).sum(1)
    else:
        own = saved.expand(len(target), -1, -1)[rows, target]
        best = own.amax(1)
    return _ExpectedCost.apply(logits, own, rows, best, blend)


class _ExpectedCost(torch.autograd.Function):
    """The loss of rows whose savings are ``table[index]``, with its gradient from the same pass.

    Autograd would stream a dozen temporaries of the logits' size through memory.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, table: Tensor, index: Tensor, best: Tensor, blend: float
    ) -> Tensor:
        step = max(_CACHED // logits.shape[1] if logits.is_cpu else len(logits), 1)
        totals = table.sum(1, keepdim=True).index_select(0, index)
        descent = logits.new_empty(logits.shape)
        expected, log_score = [], []
        for start in range(0, max(len(logits), 1), step):
            rows = slice(start, start + step)
            saved, out = table.index_select(0, index[rows]), descent[rows]
            log_q = logits[rows].log_softmax(1)
            log_score.append(torch.mul(saved, log_q, out=out).sum(1))
            q = log_q.mul_(math.log2(math.e)).exp2_()  # on some CPUs exp is four times as slow
            expected.append(torch.mul(saved, q, out=out).sum(1))
            level = expected[-1][:, None].lerp(totals[rows], blend)
            out.lerp_(saved, blend).addcmul_(q, level, value=-1)
        ctx.save_for_backward(descent)
        return (best - torch.cat(expected)).lerp(-torch.cat(log_score), blend)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise ValueError(
                "create_graph=True needs a second derivative, which ExpectedCostLoss lacks for "
                "several logits. Use a single logit, or CostWeightedCrossEntropy."
            )
        return ctx.saved_tensors[0] * -upstream[:, None], None, None, None, None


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
