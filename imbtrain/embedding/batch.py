"""Line up a head's embeddings, its logits and a batch's labels, row for row."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from imbtrain.checks import as_labels
from imbtrain.devices import moved
from imbtrain.layout import match_shapes


class HeadBatch(NamedTuple):
    """One call of a head.

    Attributes:
        rows: The embeddings, flat, ``(N, D)``.
        row_shape: The shape in which the head takes one of them.
        outputs: Logits a row.
        target: Class indices ``(N,)``, or probabilities: ``(N, C)``, or ``(N,)`` for one logit.
    """

    rows: Tensor
    row_shape: tuple[int, ...]
    outputs: int
    target: Tensor

    @property
    def classes(self) -> int:
        return max(self.outputs, 2)

    def labels(self, ignore_index: int) -> Tensor:
        """Each row's likeliest class, or ``C`` if it is to be passed over."""
        if self.target.ndim == 2:
            return self.target.argmax(1)
        labels = self.target.round() if self.target.is_floating_point() else self.target
        labels = labels.long()
        return labels.masked_fill(labels == ignore_index, self.classes)

    def check(self, ignore_index: int) -> None:
        """Refuse labels of another kind. This waits for the device."""
        target = self.target
        if target.ndim == 2:
            if target.sum(1).max() > 1.05:
                raise ValueError(
                    "A row's labels sum to more than 1, but embedding oversampling takes one class "
                    "a row. For several labels a row, use a sampler or a loss with multilabel=True."
                )
            return
        target = target[target != ignore_index]
        is_soft = self.outputs == 1 and target.is_floating_point()
        as_labels(
            target.round() if is_soft else target, "the batch's labels", num_classes=self.classes
        )


def line_up(name: str, embeddings: Tensor, logits: Tensor, target: Tensor) -> HeadBatch:
    """``name`` is the head's, for errors."""
    shape = logits.shape
    if embeddings.ndim == logits.ndim + 1 and embeddings.shape[:-1] == shape:
        shape = torch.Size([*shape, 1])  # the head has squeezed its one logit
    layout = match_shapes(shape, target.shape, [-1])
    target = moved(target, logits.device)
    if layout is None and len(shape) == 3:
        # A decoder scores every token, and then picks one for each text.
        layout = match_shapes(torch.Size(shape[::2]), target.shape, [-1])
        target = target.repeat_interleave(shape[1], 0) if layout else target
    outputs = 1 if layout is None or layout.class_axis is None else shape[-1]
    count = logits.numel() // outputs
    axes = [n for n in range(1, embeddings.ndim) if math.prod(embeddings.shape[:n]) == count]
    if layout is None or not axes:
        raise ValueError(
            f"The head {name} turns {tuple(embeddings.shape)} into {tuple(logits.shape)}, but the "
            f"labels have shape {tuple(target.shape)}. It needs a class index or class "
            "probabilities for each row of logits, with classes on the last axis."
        )
    leading = max(n for n in axes if n < max(len(shape), 2))
    rows = embeddings if embeddings.ndim == 2 else embeddings.reshape(count, -1)
    target = target.reshape(count, -1) if layout.is_soft else target.flatten()
    return HeadBatch(rows, (1,) * (leading - 1) + embeddings.shape[leading:], outputs, target)


def with_offset(logits: Tensor, offset: Tensor, outputs: int) -> Tensor:
    offset = offset if outputs > 1 else offset[1] - offset[0]
    # Autocast computes losses in float32, and a half has few digits to spare for the offset.
    return logits + (
        offset if torch.is_autocast_enabled(logits.device.type) else offset.to(logits.dtype)
    )
