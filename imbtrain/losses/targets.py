"""Read logits and targets in every form that torch's two classification losses take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from imbtrain.functional.tensors.weights import widened
from imbtrain.layout import match_shapes


class Batch(NamedTuple):
    """Logits and targets in one of two forms.

    Softmax: logits ``(M, C)``, with indices ``(M,)`` or probabilities ``(M, C)``.
    Sigmoid: logits and probabilities of one shape.
    """

    logits: Tensor
    target: Tensor
    sigmoid: bool
    shape: torch.Size  # of the unreduced loss
    classes: int
    kept: Tensor | None  # which targets count, if any may be ignored

    def with_logits(self, logits: Tensor) -> "Batch":
        # Older compilers trace neither _replace nor a slice of a named tuple.
        return Batch(logits, self.target, self.sigmoid, self.shape, self.classes, self.kept)

    def smoothed(self, share: float) -> Tensor:
        """The targets as probabilities, with ``share`` of each spread over the classes."""
        target = self.target
        if not target.is_floating_point():
            target = self.logits.new_zeros(len(target), self.classes).scatter_(
                1, target[:, None], 1
            )
        return target * (1 - share) + share / self.classes if share else target

    def sigmoid_masses(self, weights: Tensor | None, smoothing: float) -> tuple[Tensor, Tensor]:
        """The weight that each target puts on class 0 and on class 1, given class ``weights``."""
        positive = self.smoothed(smoothing)
        if weights is None:
            return 1 - positive, positive
        return (1 - positive) * weights[..., 0], positive * weights[..., 1]

    def softmax_masses(
        self, weights: Tensor | None, smoothing: float
    ) -> tuple[Tensor, Tensor | None]:
        """Class indices with a weight for each, or the weight that each row puts on each class."""
        if self.target.ndim == 2 or smoothing:
            target = self.smoothed(smoothing)
            return (target if weights is None else target * weights), None
        if weights is not None:
            weights = weights.expand(len(self.target), -1).gather(1, self.target[:, None])[:, 0]
        return self.target, weights

    def check_by_class(self, values: Tensor, name: str) -> None:
        """Refuse values for each class, or each label and class, that do not fit the logits."""
        room = self.shape if self.sigmoid else ()
        if values.shape[-1:] != (self.classes,) or not _broadcasts(values.shape[:-1], room):
            raise ValueError(
                f"{name} does not fit logits of shape {tuple(self.logits.shape)}, which have "
                f"{self.classes} classes. Give one value for each class or, if multilabel, for "
                "each label; pos_weight needs two classes."
            )

    def spread_rows(self, values: Tensor, by_label: bool) -> Tensor:
        """Values for each row, or each row and label, laid out for all of that row's targets."""
        if self.sigmoid:
            return values.unflatten(0, (-1, *[1] * (len(self.shape) - 1 - by_label)))
        repeats = math.prod(self.shape[1:])
        return values if repeats == 1 else values.repeat_interleave(repeats, 0)

    def per_target(self, weights: Tensor) -> Tensor:
        """Weights for each row, or for each target, laid out like the losses."""
        shape: Sequence[int] = self.shape if weights.shape == (*self.shape, 1) else weights.shape
        shape = (*shape, *[1] * (len(self.shape) - len(shape)))
        if not _broadcasts(shape, self.shape):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)} but the targets {tuple(self.shape)}. "
                "Pass one weight for each row, or for each target."
            )
        weights = weights.reshape(shape)
        return weights if self.sigmoid else weights.expand(self.shape).flatten()


def read_batch(
    logits: Tensor, target: Tensor, multilabel: bool, ignore_index: int, classes: int | None = None
) -> Batch:
    """Bring a loss's arguments into one form, in float32 or wider.

    Args:
        classes: The number of classes, if it may differ from the number of logits.
    """
    if not (isinstance(logits, Tensor) and isinstance(target, Tensor)):
        raise TypeError(
            f"logits is a {type(logits).__name__} and target a {type(target).__name__}. "
            "Pass two tensors."
        )
    logits = widened(logits)
    layout = match_shapes(logits.shape, target.shape, multilabel=multilabel, classes=classes)
    if layout is None:
        is_single = multilabel or logits.shape[1:2] in ((), (1,))
        wanted = (
            "one target for each logit"
            if is_single
            else "a class index, or class probabilities, for each row"
        )
        raise ValueError(
            f"target has shape {tuple(target.shape)} and logits {tuple(logits.shape)}. "
            f"Pass {wanted}."
        )
    if layout.class_axis is None:
        target, kept = _drop_ignored(target.reshape(logits.shape).to(logits.dtype), 1, ignore_index)
        return Batch(logits, target, True, logits.shape, 2, kept)

    classes = classes or logits.shape[layout.class_axis]
    if layout.is_soft:
        target, kept = _as_distributions(layout.rows(target).to(logits.dtype)), None
    else:
        target, kept = _drop_ignored(_as_indices(target.flatten()), classes - 1, ignore_index)
    return Batch(layout.rows(logits), target, False, layout.items, classes, kept)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether ``shape`` stretches to ``to``, without stretching ``to`` in turn."""
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return not shape or (len(shape) <= len(to) and all(size in (1, full) for size, full in pairs))


def _readable(target: Tensor) -> bool:
    """Whether values can be checked without stalling a GPU or breaking a compiled graph."""
    return target.is_cpu and not torch.compiler.is_compiling()


def _as_indices(target: Tensor) -> Tensor:
    if target.is_floating_point() and _readable(target) and target.frac().any():
        raise ValueError(
            f"target holds {target[target.frac() != 0][0].item()}, which is no class index. "
            "Pass whole numbers, or a probability for each class."
        )
    return target.long()


def _as_distributions(target: Tensor) -> Tensor:
    if _readable(target) and not (near := (target.sum(1) - 1).abs() < 0.02).all():
        raise ValueError(
            f"A row of target sums to {target[~near][0].sum().item():g}, but class probabilities "
            "sum to 1. If a row can have several labels, build the loss with multilabel=True."
        )
    return target


def _drop_ignored(target: Tensor, top: int, ignore_index: int) -> tuple[Tensor, Tensor | None]:
    """``target`` with 0 for each ignored entry, and which entries count (None for all)."""
    readable = _readable(target) and target.numel() > 0
    if readable and not 0 <= ignore_index <= top and _outside(target, top) is None:
        return target, None
    kept = target != ignore_index
    target = target * kept
    if readable and (value := _outside(target, top)) is not None:
        raise ValueError(
            f"target holds {value:g}, outside 0 to {top}. Number the classes from 0, give each "
            f"a logit, and mark targets to skip with {ignore_index}."
        )
    return target, kept


def _outside(target: Tensor, top: int) -> float | None:
    low, high = (bound.item() for bound in target.aminmax())
    return None if low >= 0 and high <= top else high if low >= 0 else low
