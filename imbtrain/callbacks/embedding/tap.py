"""Reach into one training step: the head's input and output, and the gradient that comes back."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor, nn


class Observed(NamedTuple):
    """One step's real rows: ``(N, D)``, ``(N,)``, and the logits with the loss's gradient."""

    rows: Tensor
    labels: Tensor
    logits: Tensor
    grads: Tensor


class HeadTap:
    """Listens to the head during one call of ``training_step``, and offsets its logits.

    Args:
        name: The head's name, for errors.
        head: The head.
        labels: The batch's labels, in any shape.
        offset_for: The ``(C,)`` offset to add, given the head's input ``(N, D)`` and ``C``.
    """

    def __init__(
        self,
        name: str,
        head: nn.Module,
        labels: Tensor,
        offset_for: Callable[[Tensor, int], Tensor],
    ) -> None:
        self.name, self.head, self.labels, self.offset_for = name, head, labels, offset_for
        self.rows: Tensor | None = None
        self._grads: dict[str, Tensor] = {}

    def score(self, rows: Tensor) -> Tensor:
        """The head's logits for synthetic ``rows``, which leave its running statistics alone."""
        assert self.rows is not None
        rows = rows.to(self.rows.dtype)
        training = [layer for layer in self.head.modules() if layer.training]
        try:
            for layer in training:
                vars(layer)["training"] = False
            # Calling forward keeps the rows from hooks, which expect the batch's own.
            logits = self.head.forward(_reshaped(rows, (len(rows), *self._row_shape)))
        finally:
            for layer in training:
                vars(layer)["training"] = True
        return _reshaped(logits, (len(rows), self._logits.shape[1])).float()

    def watch(self, loss: Tensor, classes: Tensor) -> None:
        """Keep the rows' classes, and the factor that accumulation and scaling put on ``loss``."""
        self._classes = classes
        loss.register_hook(lambda grad: self._grads.update(unit=grad))

    def observed(self) -> Observed | None:
        """What the step showed, once the backward pass has run."""
        if self.rows is None or "unit" not in self._grads:
            return None
        if "logits" not in self._grads:
            raise ValueError(
                f"The loss does not depend on the output of {self.name!r}. "
                "Pass head= with the submodule that gives the logits."
            )
        grads = _reshaped(self._grads["logits"], self._logits.shape) / self._grads["unit"]
        return Observed(self.rows.detach(), self._classes, self._logits, grads)

    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logits = forward(*args, **kwargs)
        if not torch.is_grad_enabled() or not self.labels.numel():
            return logits
        if self.rows is not None:
            raise ValueError(
                f"The head {self.name!r} runs twice in one training_step, so it is unclear which "
                "rows the labels belong to. Run it once on all rows, with labels= to match, or "
                "put the other call under torch.no_grad()."
            )
        inputs = [*args, *kwargs.values()]
        if len(inputs) != 1 or not all(map(_is_float_tensor, (*inputs, logits))):
            raise TypeError(
                f"The head {self.name!r} must take one float tensor of embeddings and return one "
                "of logits. Pass head= with a submodule that does, such as the last nn.Linear."
            )
        count = self.labels.numel()
        shapes = inputs[0].shape, logits.shape, self.labels.shape
        self._row_shape = _shape_of_a_row(self.name, *shapes)
        self.rows = _reshaped(inputs[0], (count, inputs[0].numel() // count))
        outputs = logits.numel() // count
        offset = self.offset_for(self.rows, max(outputs, 2))
        offset = offset if outputs > 1 else offset[1] - offset[0]
        # Autocast computes losses in float32; the gradient is only legible if it stays so.
        if not torch.is_autocast_enabled(logits.device.type):
            offset = offset.to(logits.dtype)
        elif logits.dtype != torch.float64:
            logits = logits.float()
        logits = logits + offset
        # A copy, since the step may go on to change its logits in place.
        self._logits = _reshaped(logits.detach(), (count, outputs)).clone()
        if logits.requires_grad:
            logits.register_hook(lambda grad: self._grads.update(logits=grad))
        return logits


@lru_cache(maxsize=64)
def _shape_of_a_row(name: str, rows: Size, logits: Size, labels: Size) -> tuple[int, ...]:
    """The shape of the head's input for one label, without the batch axis."""
    for axes in range(1, len(rows)):
        leading = _squeezed(rows[:axes])
        fits_labels = _squeezed(labels) in (leading, (math.prod(leading),))
        if fits_labels and leading in (_squeezed(logits), _squeezed(logits[:-1])):
            return (1,) * (axes - 1) + rows[axes:]
    raise ValueError(
        f"The head {name!r} turns {tuple(rows)} into {tuple(logits)}, but the labels have shape "
        f"{tuple(labels)}. It needs one class index for each row of logits, with classes on the "
        "last axis. Pass head= or labels= so that they match."
    )


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _squeezed(shape: Size) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _reshaped(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Even a reshape that changes nothing adds a node to the backward pass.
    return values if values.shape == shape else values.reshape(shape)
