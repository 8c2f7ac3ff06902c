"""What every loss shares: torch's options, row weights and a mean that ignores batch borders."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.checks import IGNORE_INDEX, TensorLike, as_tensor, check_choice
from imbtrain.costs import CostMatrix
from imbtrain.devices import moved_like
from imbtrain.functional.losses import sigmoid_cross_entropy, sigmoid_focal, softmax_focal
from imbtrain.functional.tensors.weights import as_amounts, as_class_amounts, check_range
from imbtrain.losses.targets import Batch, read_batch

Reduction = Literal["mean", "sum", "none"]


class Constant:
    """A tensor that meets the logits on their device and in their type.

    Unlike a buffer it needs no ``.to()``, adds no key to checkpoints and survives ``.half()``.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._cast = values

    def like(self, logits: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.values.to(logits)
        if (self._cast.dtype, self._cast.device) != (logits.dtype, logits.device):
            with torch.inference_mode(False):  # validation may come first, and training needs it
                self._cast = moved_like(self.values, logits)
        return self._cast


class Loss(nn.Module):
    """Cross-entropy, and the base of the other losses, which all take these options.

    It takes what ``nn.CrossEntropyLoss`` takes or, for a single logit or with ``multilabel``,
    what ``nn.BCEWithLogitsLoss`` takes. The result is float32 or wider.

    Args:
        weight: A weight for each class, ``(C,)``. Where it cannot be that (multilabel, or a single
            logit with other than two weights), it is broadcast against the logits.
        pos_weight: The weight of class 1 of two; if multilabel, one for each label, ``(L,)``.
        multilabel: Treat each logit as a binary problem of its own; labels are the last axis.
        ignore_index: Targets of this value add nothing and are not counted.
        reduction: ``"mean"`` divides the sum by the number of targets, never by their weights.
        label_smoothing: The share of each target to spread evenly over the classes.

    Attributes:
        calibratable: Whether a ``Calibrator`` can turn the trained scores into probabilities.
        reweighted: Whether class weights apply. ``DeferredReweighting`` switches it.

    Example:
        >>> Loss(pos_weight=10, reduction="none")(torch.zeros(2), torch.tensor([0, 1]))
        tensor([0.6931, 6.9315])
    """

    calibratable = True
    gamma = 0.0

    def __init__(
        self,
        weight: list[float] | Tensor | None = None,
        *,
        pos_weight: float | list[float] | Tensor | None = None,
        multilabel: bool = False,
        ignore_index: int = IGNORE_INDEX,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice(reduction, "reduction", ("mean", "sum", "none"))
        self.multilabel = multilabel
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = check_range(label_smoothing, "label_smoothing", 1)
        self.reweighted = True
        read = as_amounts if multilabel else as_class_amounts
        self._weight = None if weight is None else Constant(read(weight, "weight"))
        self._own_weights: Constant | None = None
        self._pos_weight = None
        if pos_weight is not None:
            positive = as_amounts(pos_weight, "pos_weight")
            positive = positive.squeeze() if positive.numel() == 1 else positive
            self._pos_weight = Constant(torch.stack([torch.ones_like(positive), positive], -1))

    @property
    def scores_classes(self) -> bool:
        """Whether each logit stands for a class, and not for an action such as review."""
        return True

    @property
    def has_class_weights(self) -> bool:
        """Whether there are class weights for ``reweighted`` to switch."""
        return any((self._weight, self._pos_weight, self._own_weights))

    @property
    def log_shift(self) -> Tensor | None:
        """What this loss adds to each class's log probability in the logits that it trains.

        It is ``(C,)``, or ``(2,)`` for a single logit, or ``(L, 2)`` if labels differ; None
        means no shift. Only differences between classes matter.
        """
        weights = self._declared_weights() if self.reweighted else []
        logs = [values.cpu().float().clamp_min(1e-12).log() for values in weights]
        return sum(logs[1:], logs[0]) if logs else None

    def __call__(
        self, *args: Any, num_items_in_batch: Tensor | int | None = None, **kwargs: Any
    ) -> Any:
        """Also takes what Hugging Face's ``Trainer`` gives to its ``compute_loss_func``."""
        logits = getattr(args[0], "logits", None) if args else None
        if logits is None:
            return super().__call__(*args, **kwargs)
        target = args[1]
        if logits.ndim == 3 and not self.multilabel:  # its token models have their classes last
            logits = logits.mT
        loss = super().__call__(logits, target, *args[2:], **kwargs)
        if num_items_in_batch is None or self.reduction != "mean":
            return loss
        # The count covers all the batches of one optimizer step.
        return loss * ((target != self.ignore_index).sum() / num_items_in_batch)

    def forward(self, logits: Tensor, target: Tensor, weights: TensorLike | None = None) -> Tensor:
        """The loss of one batch.

        Args:
            logits: ``(N, C, ...)``; a single logit, ``(N,)`` or ``(N, 1)``; or if multilabel
                ``(N, ..., L)``.
            target: Class indices, ``(N, ...)``, or probabilities in the logits' shape.
            weights: A weight for each row, ``(N,)``, or for each target.
        """
        batch = read_batch(logits, target, self.multilabel, self.ignore_index)
        own = None if self._own_weights is None else self._fitted(self._own_weights, batch)
        return self._cross_entropy(self._adjust(batch), own, weights)

    def _adjust(self, batch: Batch) -> Batch:
        """The batch with any offsets or margins added to its logits."""
        return batch

    def _declared_weights(self) -> list[Tensor]:
        by_class = self._weight and not self.multilabel and self._weight.values.ndim == 1
        parts = (self._weight if by_class else None, self._pos_weight, self._own_weights)
        return [part.values for part in parts if part]

    def _cross_entropy(
        self, batch: Batch, own: Tensor | None, weights: TensorLike | None
    ) -> Tensor:
        by_class = self._class_weights(batch, own)
        if self.gamma or not (batch.sigmoid or by_class is None or by_class.ndim == 1):
            return self._reduce(self._focal(batch, by_class), batch, weights)
        # torch's kernels serve, and in the usual case also sum, which a small model's step feels.
        summed = weights is None and batch.kept is None and self.reduction != "none"
        reduction, smoothing = "sum" if summed else "none", self.label_smoothing
        if batch.sigmoid:
            losses = sigmoid_cross_entropy(
                batch.logits, batch.smoothed(smoothing), by_class, reduction
            )
        else:
            losses = F.cross_entropy(
                batch.logits, batch.target, by_class, reduction=reduction, label_smoothing=smoothing
            )
        if not summed:
            return self._reduce(losses, batch, weights)
        return losses if self.reduction == "sum" else losses / max(math.prod(batch.shape), 1)

    def _focal(self, batch: Batch, by_class: Tensor | None) -> Tensor:
        if batch.sigmoid:
            masses = batch.sigmoid_masses(by_class, self.label_smoothing)
            return sigmoid_focal(batch.logits, *masses, self.gamma)
        target, scale = batch.softmax_masses(by_class, self.label_smoothing)
        losses = softmax_focal(batch.logits, target, self.gamma)
        return losses if scale is None else losses * scale

    def _class_weights(self, batch: Batch, own: Tensor | None) -> Tensor | None:
        """The product of all class weights, with classes on the last axis."""
        if not self.reweighted:
            return None
        if self._weight is not None:
            weight = self._weight.like(batch.logits)
            if batch.sigmoid and (self.multilabel or weight.shape != (2,)):
                weight = weight[..., None].expand(*weight.shape, 2)
            batch.check_by_class(weight, "weight")
            own = weight if own is None else own * weight
        if self._pos_weight is not None:
            weight = self._pos_weight.like(batch.logits)
            batch.check_by_class(weight, "pos_weight")
            own = weight if own is None else own * weight
        return own

    def _fitted(self, by_class: Constant, batch: Batch) -> Tensor:
        values = by_class.like(batch.logits)
        batch.check_by_class(values, "counts")
        return values

    def _reduce(self, losses: Tensor, batch: Batch, weights: TensorLike | None) -> Tensor:
        if batch.kept is not None:
            losses = losses.where(batch.kept, 0)
        if weights is not None:
            if isinstance(weights, CostMatrix):
                raise TypeError(
                    "weights, the third argument, is a CostMatrix. Pass it as costs= to "
                    "CostWeightedCrossEntropy or ExpectedCostLoss."
                )
            losses = losses * batch.per_target(moved_like(as_tensor(weights, "weights"), losses))
        if self.reduction == "none":
            return losses.reshape(batch.shape)
        if self.reduction == "sum":
            return losses.sum()
        return losses.mean() if batch.kept is None else losses.sum() / batch.kept.sum().clamp_min(1)
