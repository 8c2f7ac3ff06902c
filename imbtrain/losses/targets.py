"""Read logits and targets in every form that torch's two classification losses take."""

from typing import NamedTuple

import torch
from torch import Tensor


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

    def check_by_class(self, values: Tensor, name: str) -> None:
        """Refuse values for each class, or each label and class, that do not fit the logits."""
        leading, room = values.shape[:-1], self.shape if self.sigmoid else ()
        if values.shape[-1:] != (self.classes,) or (
            leading
            and (
                len(leading) > len(room)
                or any(a not in (1, b) for a, b in zip(leading[::-1], room[::-1], strict=False))
            )
        ):
            raise ValueError(
                f"{name} does not fit logits of shape {tuple(self.logits.shape)}, which have "
                f"{self.classes} classes. Give one value for each class or, if multilabel, for "
                "each label; pos_weight needs two classes."
            )

    def per_target(self, weights: Tensor) -> Tensor:
        """Weights for each row, or for each target, laid out like the losses."""
        shape = weights.shape
        if shape == (*self.shape, 1):
            shape = self.shape
        shape = (*shape, *[1] * (len(self.shape) - len(shape)))
        if len(shape) > len(self.shape) or any(
            a not in (1, b) for a, b in zip(shape, self.shape, strict=True)
        ):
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
    if logits.dtype not in (torch.float32, torch.float64):
        logits = logits.float()
    unbatched = logits.ndim == 1 and target.ndim == 0 and len(logits) > 1
    if multilabel or (logits.shape[1:2] in ((), (1,)) and not unbatched):
        if target.shape != logits.shape and (
            multilabel or target.squeeze().shape != logits.squeeze().shape
        ):
            raise _mismatch(logits, target, "one target for each logit")
        target, kept = _drop_ignored(target.reshape(logits.shape).to(logits.dtype), 1, ignore_index)
        return Batch(logits, target, True, logits.shape, 2, kept)

    axis = 0 if unbatched else 1
    shape = logits.shape[:axis] + logits.shape[axis + 1 :]
    classes = classes or logits.shape[axis]
    if target.shape in (shape, (*shape[:1], 1, *shape[1:])):
        target, kept = _drop_ignored(_as_indices(target.flatten()), classes - 1, ignore_index)
    elif target.shape == (*shape[:1], classes, *shape[1:]):
        target, kept = _as_distributions(_rows(target, axis).to(logits.dtype)), None
    else:
        raise _mismatch(logits, target, "a class index, or class probabilities, for each row")
    return Batch(_rows(logits, axis), target, False, shape, classes, kept)


def _rows(values: Tensor, axis: int) -> Tensor:
    return values if values.ndim == 2 else values.movedim(axis, -1).reshape(-1, values.shape[axis])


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


def _mismatch(logits: Tensor, target: Tensor, wanted: str) -> ValueError:
    return ValueError(
        f"target has shape {tuple(target.shape)} and logits {tuple(logits.shape)}. Pass {wanted}."
    )
