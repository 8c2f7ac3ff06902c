"""Match logits to their targets: rows, token sequences, pixel maps, or several labels a row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Layout(NamedTuple):
    """How a tensor of logits lines up with its targets.

    Attributes:
        class_axis: Where the classes lie. None if each logit is a binary problem of its own.
        items: The shape of what is classified: that of the logits, without the classes.
        is_soft: Whether the targets give each class a probability, in place of an index.
    """

    class_axis: int | None
    items: torch.Size
    is_soft: bool = False

    def rows(self, values: Tensor) -> Tensor:
        """Logits or soft targets with one row for each item: ``(M, C)``, or ``(M, 1)``."""
        if self.class_axis is None:
            return values.reshape(-1, 1)
        if values.ndim == 2 and self.class_axis == 1:
            return values  # even a reshape that changes nothing adds to the backward pass
        return values.movedim(self.class_axis, -1).reshape(-1, values.shape[self.class_axis])


def match_shapes(
    logits: torch.Size,
    target: torch.Size,
    class_axes: Sequence[int] = (1,),
    *,
    multilabel: bool = False,
    classes: int | None = None,
) -> Layout | None:
    """The layout of logits and targets of these shapes, or None if they do not fit.

    Args:
        logits: Their shape.
        target: Its shape. Axes of length 1 do not count, and class indices may be flattened.
        class_axes: Where the classes may lie. The first axis that fits holds them.
        multilabel: Whether each logit is a label of its own.
        classes: How many a soft target has, if not as many as the logits.
    """
    if multilabel:
        return Layout(None, logits) if target == logits else None
    if len(logits) < 2:
        if len(logits) == 1 and logits[0] > 1 and not target:  # one row, with no batch axis
            return Layout(0, target)
        return Layout(None, logits) if _fits(target, logits) else None
    for axis in (axis % len(logits) for axis in class_axes):
        items = logits[:axis] + logits[axis + 1 :]
        if _fits(target, items):
            return Layout(None, logits) if logits[axis] == 1 else Layout(axis, items)
        if target == (*items[:axis], classes or logits[axis], *items[axis:]):
            return Layout(axis, items, True)
    return None


def class_axes_of(head: nn.Module, ndim: int) -> list[int]:
    """Where the classes may lie in this head's logits, the likelier axis first."""
    if isinstance(head, nn.Linear):
        return [-1]
    weighted = [m for m in head.modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
    is_map = not isinstance(weighted[-1], nn.Linear) if weighted else ndim > 3
    return [1, -1] if is_map else [-1, 1]


def _fits(target: Sequence[int], items: Sequence[int]) -> bool:
    own = [size for size in target if size != 1]
    return own == [size for size in items if size != 1] or own == [math.prod(items)]
