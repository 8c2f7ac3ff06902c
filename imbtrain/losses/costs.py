"""Losses that learn from a cost matrix."""

import torch
from torch import Tensor

from imbtrain.checks import IGNORE_INDEX, TensorLike
from imbtrain.costs import check_finite_costs
from imbtrain.docstrings import fill_args
from imbtrain.functional.decisions.cost_tables import (
    Costs,
    check_table,
    cost_table,
    missing_costs,
    shared_cost_table,
)
from imbtrain.functional.losses import (
    mean_regrets,
    regrets,
    sigmoid_expected_cost,
    softmax_expected_cost,
)
from imbtrain.functional.tensors.weights import check_range
from imbtrain.losses.base import Constant, Loss, Reduction
from imbtrain.losses.targets import Batch, read_batch


@fill_args(Loss)
class CostLoss(Loss):
    """A loss that takes ``costs``, when it is built or with each batch.

    Args:
        costs: The costs to use where a call brings none. If multilabel, one two-class matrix for
            all labels or a list with one for each.
        unit: The cost that counts as 1. By default it is the mean regret of the class with the
            least, so that the currency does not matter. Per-example costs are measured in the
            unit of ``costs``, or else in their own.

    Example:
        >>> from imbtrain import CostMatrix
        >>> loss: CostLoss = CostWeightedCrossEntropy(reduction="none")
        >>> loss(torch.zeros(2), torch.tensor([1, 1]), costs=CostMatrix.binary(fp=1, fn=[1, 10]))
        tensor([0.6931, 6.9315])
    """

    def __init__(
        self,
        costs: Costs | None = None,
        *,
        unit: float | None = None,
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
        if unit is not None and not check_range(unit, "unit"):
            raise ValueError("unit=0 would divide by zero. Pass a typical cost of an error.")
        self.unit = unit
        self._stored: tuple[Tensor, Constant] | None = None
        self._latest: Tensor | None = None
        self._declared: Tensor | None = None
        if costs is not None:
            self._latest = table = shared_cost_table(costs, type(self).__name__, self.multilabel)
            check_finite_costs(table)
            self.unit = unit or _least_regret(table.cpu()).item()
            self._stored = table, Constant(self._prepare(table.squeeze(-3)) / self.unit)

    @fill_args(Loss.forward)
    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        weights: TensorLike | None = None,
        costs: Costs | None = None,
    ) -> Tensor:
        """The loss of one batch.

        Args:
            costs: This batch's own costs, shared or per example, in place of the loss's.
        """
        if costs is not None:
            table = cost_table(costs, self.multilabel)
            unit = self.unit or (1 if table.ndim == 4 else _least_regret(table))
            prepared = Constant(self._prepare(table.squeeze(-3)) / unit)
        elif self._stored is not None:
            table, prepared = self._stored
        else:
            raise missing_costs(self)
        batch = read_batch(logits, target, self.multilabel, self.ignore_index, self._classes(table))
        check_table(
            table,
            rows=batch.shape[0] if batch.shape else 1,
            labels=batch.shape[-1] if self.multilabel and len(batch.shape) > 1 else 1,
            classes=batch.classes,
        )
        values = prepared.like(batch.logits)
        if table is not self._latest:
            self._latest, self._declared = table, None
        if table.ndim == 4:
            self.calibratable = False
            values = batch.spread_rows(values, by_label=table.shape[1] > 1)
        return self._loss(batch, values, weights)

    def _prepare(self, table: Tensor) -> Tensor:
        """What the loss needs of costs ``(..., A, C)``."""
        raise NotImplementedError

    def _loss(self, batch: Batch, prepared: Tensor, weights: TensorLike | None) -> Tensor:
        raise NotImplementedError

    def _classes(self, table: Tensor) -> int | None:
        """The number of classes, where the logits do not tell."""
        return None

    def _declared_weights(self) -> list[Tensor]:
        table = self._latest
        if table is None or table.shape[-2] != table.shape[-1]:
            return super()._declared_weights()
        if self._declared is None:  # kept, since callbacks ask at every step
            weights = mean_regrets(table).squeeze(-2)
            self._declared = weights.mean(0) if table.ndim == 4 else weights
        return [*super()._declared_weights(), self._declared]


@fill_args(CostLoss)
class CostWeightedCrossEntropy(CostLoss):
    """Cross-entropy, with each row weighted by the mean regret of its class.

    A regret is ``max(0, cost of a wrong action - cost of the right one)``. The minimiser is the
    log probability plus the log weight, so for two classes argmax is the cheapest action; for
    more it is a heuristic. A ``Calibrator`` removes the weights again, unless they differ row by
    row.

    Example:
        >>> from imbtrain import CostMatrix
        >>> loss = CostWeightedCrossEntropy(CostMatrix.binary(fp=2, fn=20), reduction="none")
        >>> loss(torch.zeros(2), torch.tensor([0, 1]))
        tensor([0.6931, 6.9315])
    """

    @property
    def has_class_weights(self) -> bool:
        return True

    def _prepare(self, table: Tensor) -> Tensor:
        return mean_regrets(table)

    def _loss(self, batch: Batch, prepared: Tensor, weights: TensorLike | None) -> Tensor:
        return self._cross_entropy(batch, prepared, weights)


@fill_args(CostLoss)
class ExpectedCostLoss(CostLoss):
    """The regret of an action drawn from the softmax, blended with a cross-entropy over actions.

    The network has one logit for each action, so extra actions such as review work. For any
    blend the minimiser's argmax is the cheapest action. Its scores are not probabilities and
    cannot be calibrated: decide by argmax.

    Args:
        blend: The share of cross-entropy, whose target weighs each action by what it saves over
            the worst. At 0, the pure expected cost, rare events often collapse to one action.

    Reference:
        Mozannar and Sontag (2020), Consistent Estimators for Learning to Defer to an Expert, ICML.

    Example:
        >>> from imbtrain import CostMatrix
        >>> loss = ExpectedCostLoss(CostMatrix.binary(fp=1, fn=9), blend=0, reduction="none")
        >>> loss(torch.zeros(2), torch.tensor([0, 1]))  # either action is drawn half of the time
        tensor([0.5000, 4.5000])
    """

    calibratable = False

    def __init__(
        self,
        costs: Costs | None = None,
        *,
        blend: float = 0.5,
        unit: float | None = None,
        weight: list[float] | Tensor | None = None,
        pos_weight: float | list[float] | Tensor | None = None,
        multilabel: bool = False,
        ignore_index: int = IGNORE_INDEX,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            costs, unit=unit, weight=weight, pos_weight=pos_weight, multilabel=multilabel,
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing,
        )  # fmt: skip
        self.blend = check_range(blend, "blend", 1)

    @property
    def scores_classes(self) -> bool:
        table = self._latest
        if table is None:
            return True
        if table.shape[-2] != table.shape[-1]:
            return False
        # In single rows a wrong action may well be the cheapest, so only shared costs are judged.
        return table.ndim == 4 or not regrets(table).diagonal(dim1=-2, dim2=-1).any()

    def _prepare(self, table: Tensor) -> Tensor:
        # What each action saves over the worst, stored so that a class's values lie together.
        return (table.amax(-2, keepdim=True) - table).mT.contiguous().mT

    def _classes(self, table: Tensor) -> int:
        return table.shape[-1]

    def _loss(self, batch: Batch, prepared: Tensor, weights: TensorLike | None) -> Tensor:
        scored = 2 if batch.sigmoid else batch.logits.shape[1]
        if scored != prepared.shape[-2]:
            raise ValueError(
                f"costs has {prepared.shape[-2]} actions but the logits score {scored}. "
                "Give the network one output for each action."
            )
        by_class = self._class_weights(batch, None)
        if batch.sigmoid:
            negative, positive = batch.sigmoid_masses(by_class, self.label_smoothing)
            alarm, miss = (
                torch.addcmul(negative * saved[..., 0], positive, saved[..., 1])
                for saved in prepared.unbind(-2)
            )
            losses = sigmoid_expected_cost(batch.logits, alarm, miss, self.blend)
        else:
            target, scale = batch.softmax_masses(by_class, self.label_smoothing)
            losses = softmax_expected_cost(batch.logits, target, prepared.mT, self.blend)
            losses = losses if scale is None else losses * scale
        return self._reduce(losses, batch, weights)


def _least_regret(table: Tensor) -> Tensor:
    by_class = regrets(table).sum(-2) / (table.shape[-2] - 1)
    if table.is_cpu and not by_class.any():
        raise ValueError("All actions cost the same, so there is nothing to learn. Check costs.")
    return by_class.where(by_class > 0, torch.inf).min()
