"""Losses that learn from a cost matrix."""

from typing import Any

from torch import Tensor

from imbtrain.checks import TensorLike
from imbtrain.functional.cost_tables import (
    Costs,
    check_table,
    cost_table,
    is_per_example,
    missing_costs,
    shared_cost_table,
)
from imbtrain.functional.losses import (
    mean_regrets,
    regrets,
    sigmoid_expected_cost,
    softmax_expected_cost,
)
from imbtrain.losses.base import Constant, Loss, check_range
from imbtrain.losses.targets import Batch, read_batch


class CostLoss(Loss):
    """A loss that takes ``costs``, when it is built or with each batch.

    Args:
        costs: The costs to use where a call brings none. If multilabel, one two-class matrix for
            all labels or a list with one for each.
        unit: The cost that counts as 1. By default it is the mean regret of the class with the
            least, so that the currency does not matter. Per-example costs are measured in the
            unit of ``costs``, or else in their own.
        options: Those of :class:`Loss`.
    """

    def __init__(
        self, costs: Costs | None = None, *, unit: float | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        if unit is not None and not check_range(unit, "unit"):
            raise ValueError("unit=0 would divide by zero. Pass a typical cost of an error.")
        self.unit = unit
        self._stored = self._latest = None
        if costs is not None:
            self._latest = shared_cost_table(costs, type(self).__name__, self.multilabel)
            self.unit = unit or _least_regret(self._latest)
            self._stored = Constant(self._prepare(self._latest) / self.unit)

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        weights: TensorLike | None = None,
        costs: Costs | None = None,
    ) -> Tensor:
        """The loss, where ``weights`` and ``costs`` belong to this batch's rows."""
        if costs is not None:
            self._latest = table = cost_table(costs, self.multilabel)
            per_example = is_per_example(costs, self.multilabel)
            self.calibratable &= not per_example
            unit = self.unit or (1 if per_example else _least_regret(table))
            prepared = Constant(self._prepare(table) / unit)
        elif self._stored is not None:
            prepared = self._stored
        else:
            raise missing_costs(self)
        shape = prepared.values.shape
        batch = read_batch(
            logits, target, self.multilabel, self.ignore_index, self._classes(shape[-1])
        )
        check_table(
            shape,
            rows=batch.shape[0] if batch.shape else 1,
            labels=batch.shape[-1] if self.multilabel and len(batch.shape) > 1 else 1,
            classes=batch.classes,
        )
        values = _laid_out(prepared.like(batch.logits), batch)
        return self._reduce(self._losses(batch, values), batch, weights)

    def _prepare(self, table: Tensor) -> Tensor:
        """What the loss needs of the costs: ``(rows, labels, ..., C)``."""
        raise NotImplementedError

    def _losses(self, batch: Batch, prepared: Tensor) -> Tensor:
        raise NotImplementedError

    def _classes(self, in_costs: int) -> int | None:
        """The number of classes, where the logits do not tell."""
        return None

    def _declared_weights(self) -> list[Tensor]:
        declared, table = super()._declared_weights(), self._latest
        if table is not None and table.shape[-2] == table.shape[-1]:
            declared.append(mean_regrets(table).mean(0).squeeze(0))
        return declared


class CostWeightedCrossEntropy(CostLoss):
    """Cross-entropy, with each row weighted by the mean regret of its class.

    A regret is ``max(0, cost of a wrong action - cost of the right one)``. The minimiser is the
    log probability plus the log weight, so for two classes argmax is the cheapest action; for
    more it is a heuristic. A ``Calibrator`` removes the weights again, unless they differ row by
    row. Arguments are those of :class:`CostLoss`.

    Example:
        >>> import torch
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

    def _losses(self, batch: Batch, prepared: Tensor) -> Tensor:
        return self._cross_entropy(batch, prepared)


class ExpectedCostLoss(CostLoss):
    """The regret of an action drawn from the softmax, blended with a cross-entropy over actions.

    The network has one logit for each action, so extra actions such as review work. For any
    blend the minimiser's argmax is the cheapest action. Its scores are not probabilities and
    cannot be calibrated: decide by argmax.

    Args:
        costs: As for :class:`CostLoss`.
        blend: The share of cross-entropy, whose target weighs each action by what it saves over
            the worst. At 0, the pure expected cost, rare events often collapse to one action.
        options: Those of :class:`CostLoss`.

    Reference:
        Mozannar and Sontag (2020), Consistent Estimators for Learning to Defer to an Expert, ICML.
    """

    calibratable = False

    def __init__(self, costs: Costs | None = None, *, blend: float = 0.5, **options: Any) -> None:
        super().__init__(costs, **options)
        self.blend = check_range(blend, "blend", 1)

    def _prepare(self, table: Tensor) -> Tensor:
        # Stored class by class, so that a row's regrets lie together.
        return regrets(table).mT.contiguous().mT

    def _classes(self, in_costs: int) -> int:
        return in_costs

    def _losses(self, batch: Batch, prepared: Tensor) -> Tensor:
        scored = 2 if batch.sigmoid else batch.logits.shape[1]
        if scored != prepared.shape[-2]:
            raise ValueError(
                f"costs has {prepared.shape[-2]} actions but the logits score {scored}. "
                "Give the network one output for each action."
            )
        if batch.sigmoid:
            negative, positive = self._sigmoid_masses(batch, None)
            miss, alarm = (negative * r[..., 0] + positive * r[..., 1] for r in prepared.unbind(-2))
            return sigmoid_expected_cost(batch.logits, alarm, miss, self.blend)
        target, scale = self._softmax_masses(batch, None)
        losses = softmax_expected_cost(batch.logits, target, prepared.mT, self.blend)
        return losses if scale is None else losses * scale


def _least_regret(table: Tensor) -> float:
    by_class = regrets(table).sum(-2) / (table.shape[-2] - 1)
    if not by_class.any():
        raise ValueError("All actions cost the same, so there is nothing to learn. Check costs.")
    return by_class[by_class > 0].min().item()


def _laid_out(values: Tensor, batch: Batch) -> Tensor:
    """``(rows, labels, ...)`` values, arranged to broadcast against the batch's targets."""
    rows, labels, *rest = values.shape
    if rows == 1:
        return values[0, 0] if labels == 1 else values[0]
    if not batch.sigmoid:
        return values[:, 0].repeat_interleave(batch.shape[1:].numel(), 0)
    between = len(batch.shape) - 2
    return values[:, 0] if between < 0 else values.reshape(rows, *[1] * between, labels, *rest)
