"""Losses that lean on how hard a row is, or on how rare its class is."""

import torch
from torch import Tensor

from imbtrain.checks import IGNORE_INDEX
from imbtrain.docstrings import fill_args
from imbtrain.functional.losses import class_balanced_weights, ldam_margins
from imbtrain.functional.tensors.weights import as_class_amounts, check_range
from imbtrain.losses.base import Constant, Loss, Reduction
from imbtrain.losses.targets import Batch

Counts = list[float] | list[list[float]] | Tensor


@fill_args(Loss)
class FocalLoss(Loss):
    """Cross-entropy times ``(1 - p) ** gamma``, which turns down the rows that are already right.

    The minimiser keeps the classes' order but is under-confident. For two classes it rises with
    the true probability, nearly linearly in the logits, so it can be calibrated. ``weight`` and
    ``pos_weight`` play the paper's alpha.

    Args:
        gamma: How strongly easy rows are turned down; 0 gives cross-entropy.

    Reference:
        Lin et al. (2017), Focal Loss for Dense Object Detection, ICCV.

    Example:
        >>> FocalLoss(reduction="none")(torch.tensor([2.0, -2.0]), torch.tensor([1, 1]))
        tensor([0.0018, 1.6501])
    """

    def __init__(
        self,
        gamma: float = 2.0,
        *,
        weight: list[float] | Tensor | None = None,
        pos_weight: float | list[float] | Tensor | None = None,
        multilabel: bool = False,
        ignore_index: int = IGNORE_INDEX,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight, pos_weight=pos_weight, multilabel=multilabel,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
        self.gamma = check_range(gamma, "gamma")


@fill_args(Loss)
class ClassBalancedLoss(Loss):
    """Cross-entropy, with each class weighted by the inverse of its effective number of rows.

    The weights are scaled so that the mean row weighs 1. The minimiser is the log probability
    plus the log weight, which a ``Calibrator`` removes.

    Args:
        counts: The rows of each class in an epoch's batches, ``(C,)``; if multilabel, ``(L, 2)``
            negatives and positives. An empty class counts as the rarest other one.
        beta: 0 weighs all classes alike, and 1 by the inverse of their counts.
        gamma: Above 0, the weights apply to :class:`FocalLoss`.

    Example:
        >>> ClassBalancedLoss([90, 10], 1, reduction="none")(torch.zeros(2), torch.tensor([0, 1]))
        tensor([0.3851, 3.4657])
    """

    def __init__(
        self,
        counts: Counts,
        beta: float = 0.9999,
        *,
        gamma: float = 0.0,
        weight: list[float] | Tensor | None = None,
        pos_weight: float | list[float] | Tensor | None = None,
        multilabel: bool = False,
        ignore_index: int = IGNORE_INDEX,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight, pos_weight=pos_weight, multilabel=multilabel,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
        self.gamma = check_range(gamma, "gamma")
        sizes = _as_counts(counts, self.multilabel)
        self._own_weights = Constant(class_balanced_weights(sizes, check_range(beta, "beta", 1)))


@fill_args(ClassBalancedLoss)
class LogitAdjustedLoss(Loss):
    """Cross-entropy of the logits plus ``tau`` times each class's log share.

    The minimiser is the log probability less that offset: at ``tau=1`` it scores as if the
    classes were of one size, and argmax maximises balanced accuracy. A ``Calibrator`` undoes it.

    Args:
        tau: The strength of the offset; 0 gives cross-entropy.

    Reference:
        Menon et al. (2021), Long-Tail Learning via Logit Adjustment, ICLR.

    Example:
        >>> LogitAdjustedLoss([90, 10], reduction="none")(torch.zeros(2), torch.tensor([0, 1]))
        tensor([0.1054, 2.3026])
    """

    def __init__(
        self,
        counts: Counts,
        tau: float = 1.0,
        *,
        weight: list[float] | Tensor | None = None,
        pos_weight: float | list[float] | Tensor | None = None,
        multilabel: bool = False,
        ignore_index: int = IGNORE_INDEX,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight, pos_weight=pos_weight, multilabel=multilabel,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
        sizes = _as_counts(counts, self.multilabel)
        shares = sizes / sizes.sum(-1, keepdim=True)
        self._offsets = Constant(check_range(tau, "tau") * shares.log())

    @property
    def log_shift(self) -> Tensor:
        weighted, offsets = super().log_shift, self._offsets.values.cpu().float()
        return -offsets if weighted is None else weighted - offsets

    def _adjust(self, batch: Batch) -> Batch:
        offsets = self._fitted(self._offsets, batch)
        if batch.sigmoid:
            offsets = offsets[..., 1] - offsets[..., 0]
        return batch.with_logits(batch.logits + offsets)


@fill_args(ClassBalancedLoss)
class LDAMLoss(Loss):
    """Cross-entropy that asks the right class to win by a margin, wider for rarer classes.

    It is meant for a :class:`CosineHead`, whose logits are bounded. For two classes the minimiser
    rises with the true probability but jumps near one half, so a ``Calibrator`` only comes close.

    Args:
        max_margin: The rarest class's margin, as a cosine.
        scale: The head's scale, which turns margins into logits. The logits are used as given.
        beta: From 0 (none) to 1 (inverse counts), the strength of the class weights that
            ``DeferredReweighting`` turns on, if ``weight`` and ``pos_weight`` give none.

    Example:
        >>> LDAMLoss([1600, 100], reduction="none")(torch.zeros(2), torch.tensor([0, 1]))
        tensor([ 7.5006, 15.0000])
    """

    def __init__(
        self,
        counts: Counts,
        max_margin: float = 0.5,
        *,
        scale: float = 30.0,
        beta: float = 0.9999,
        weight: list[float] | Tensor | None = None,
        pos_weight: float | list[float] | Tensor | None = None,
        multilabel: bool = False,
        ignore_index: int = IGNORE_INDEX,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight, pos_weight=pos_weight, multilabel=multilabel,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
        sizes = _as_counts(counts, self.multilabel)
        widest = check_range(max_margin, "max_margin") * check_range(scale, "scale")
        self._margins = Constant(-widest * ldam_margins(sizes))
        deferred = class_balanced_weights(sizes, check_range(beta, "beta", 1))
        if not self.has_class_weights:
            self._own_weights, self.reweighted = Constant(deferred), False

    def _adjust(self, batch: Batch) -> Batch:
        logits, target, drops = batch.logits, batch.target, self._fitted(self._margins, batch)
        if batch.sigmoid:
            logits = logits + torch.lerp(-drops[..., 0], drops[..., 1], target)
        elif target.ndim == 1:
            logits = logits.scatter_add(1, target[:, None], drops.index_select(0, target)[:, None])
        else:
            logits = logits.addcmul(target, drops)
        return batch.with_logits(logits)


def _as_counts(counts: Counts, multilabel: bool) -> Tensor:
    sizes = as_class_amounts(counts, "counts")
    if multilabel and sizes.shape[1:] != (2,):
        raise ValueError(
            f"counts has shape {tuple(sizes.shape)}. With multilabel=True pass each label's "
            "negatives and positives: torch.stack([(1 - y).sum(0), y.sum(0)], 1)."
        )
    if not multilabel and (sizes.ndim != 1 or len(sizes) < 2 or not sizes.any()):
        raise ValueError(
            f"counts={sizes.tolist()} is not the number of rows in each class. "
            "Pass labels.bincount(), or your sampler's class_counts."
        )
    if not sizes.any(-1).all():
        raise ValueError("counts has a label with no rows. Count its negatives too.")
    return sizes.maximum(sizes[sizes > 0].min())
