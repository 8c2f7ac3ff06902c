"""Score a set of rows so that, whatever its own class mix, it trains the head for the target's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from imbtrain.checks import as_logits

_NO_MASS = 1e-20  # masks a class that the set lacks


class SetLoss:
    """The loss of each row of a set, after an offset from the set's class mix to the target.

    Args:
        labels: The classes that each row is scored on, ``(S, L)``.
        weights: How much each of those counts, ``(S, L)``.
        log_target: The log of the mix that the head scores for, ``(C,)``.
        one_vs_rest: Whether each logit has a sigmoid of its own.
        row_loss: From logits and class indices to a value a row, in place of cross-entropy.
    """

    def __init__(
        self,
        labels: Tensor,
        weights: Tensor,
        log_target: Tensor,
        one_vs_rest: bool = False,
        row_loss: Callable[..., Tensor] | None = None,
    ) -> None:
        self.labels, self.weights = labels, weights
        self.one_vs_rest, self.row_loss = one_vs_rest, row_loss
        mass = torch.full_like(log_target, _NO_MASS).index_add_(
            0, labels.flatten(), weights.flatten()
        )
        self.offset = mass.log() - log_target
        if one_vs_rest:
            self.offset -= (mass.sum() - mass).clamp(min=1).log()

    def __call__(self, logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """For the logits of these ``rows`` of the set."""
        logits, labels = as_logits(logits) + self.offset, self.labels[rows]
        if self.row_loss is not None:
            losses = torch.stack([self.row_loss(logits, column) for column in labels.T], -1)
            if losses.shape != labels.shape:
                raise ValueError(
                    "loss must give one value for each row. Use reduction='none' in it."
                )
        elif self.one_vs_rest:
            losses = F.softplus(logits).sum(1, keepdim=True) - logits.gather(1, labels)
        else:
            losses = -logits.log_softmax(1).gather(1, labels)
        return (losses * self.weights[rows]).sum(1)
