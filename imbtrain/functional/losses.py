"""The maths of the losses. Each function gives one value a row and leaves the mean to its caller.

A softmax target is class indices ``(N,)``, or the mass ``(N, C)`` that each row puts on each
class: a probability times a class weight. A sigmoid target is the mass on each of the two classes.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def softmax_focal(logits: Tensor, target: Tensor, gamma: float = 0.0) -> Tensor:
    r""":math:`-(1 - p_y)^\gamma \log p_y` of logits ``(N, C)``; cross-entropy if gamma is 0."""
    if not gamma:
        return F.cross_entropy(logits, target, reduction="none")
    if target.ndim == 1:
        return _focus(-F.cross_entropy(logits, target, reduction="none"), gamma)
    return (target * _focus(logits.log_softmax(1), gamma)).sum(1)


def _focus(log_probs: Tensor, gamma: float) -> Tensor:
    # The floor keeps the gradient finite at p = 1 when gamma is under 1.
    return -log_probs * (-log_probs.expm1()).clamp_min(1e-12).pow(gamma)


def sigmoid_focal(logits: Tensor, negative: Tensor, positive: Tensor, gamma: float = 0.0) -> Tensor:
    """:func:`softmax_focal` for single logits of any shape."""
    log_p, log_q = F.logsigmoid(logits), F.logsigmoid(-logits)
    if gamma:
        log_p, log_q = log_p * (gamma * log_q).exp(), log_q * (gamma * log_p).exp()
    return -torch.addcmul(positive * log_p, negative, log_q)


def softmax_expected_cost(logits: Tensor, target: Tensor, regret: Tensor, blend: float) -> Tensor:
    r""":math:`\sum_a (1 - b) r_a q_a - b (\max r - r_a) \log q_a`, for ``q = softmax(logits)``.

    Args:
        logits: One for each action, ``(N, A)``.
        target: Class indices or masses.
        regret: What each action costs over the class's best, ``(C, A)`` or ``(N, C, A)``.
        blend: The share :math:`b` of cross-entropy.
    """
    if target.ndim == 1:
        own = regret[target] if regret.ndim == 2 else regret[torch.arange(len(target)), target]
        worst = own.amax(1)
    else:
        own, worst = (target[:, None] @ regret)[:, 0], (target * regret.amax(-1)).sum(1)
    log_q = logits.log_softmax(1)
    return ((1 - blend) * own * log_q.exp() - blend * (worst[:, None] - own) * log_q).sum(1)


def sigmoid_expected_cost(logits: Tensor, alarm: Tensor, miss: Tensor, blend: float) -> Tensor:
    """:func:`softmax_expected_cost` for single logits, given the regrets of actions 1 and 0."""
    expected = torch.addcmul(alarm * logits.sigmoid(), miss, (-logits).sigmoid())
    return expected.lerp(sigmoid_focal(logits, alarm, miss), blend)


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
