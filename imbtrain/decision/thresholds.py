"""Decide by a threshold that is fitted on labelled scores, which need no calibration."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_tensor, check_count
from imbtrain.costs import CostMatrix, check_shared_costs
from imbtrain.decision.base import FullPrecision
from imbtrain.devices import cpu_fallback, moved_like
from imbtrain.docstrings import fill_args
from imbtrain.functional.decisions.thresholds import (
    Objective,
    best_threshold,
    check_objective,
    recall_floor_threshold,
)
from imbtrain.functional.metrics.scores import as_scores, positive_scores
from imbtrain.functional.tensors.weights import check_open_unit


class _ThresholdRule(FullPrecision):
    threshold: Tensor

    def __init__(self, num_labels: int | None) -> None:
        super().__init__()
        shape = () if num_labels is None else (check_count(num_labels, "num_labels"),)
        self.register_buffer("threshold", torch.full(shape, torch.nan, dtype=torch.float64))

    @cpu_fallback()
    def forward(self, probs: TensorLike) -> Tensor:
        """1 for each score that reaches the threshold, else 0.

        Args:
            probs: Probabilities, ``(N, 2)``, or any score that rises with class 1, ``(N,)``; with
                ``num_labels``, a score for each label, ``(N, L)``.
        """
        if not torch.compiler.is_compiling() and self.threshold.isnan().any():
            raise ValueError(f"This {type(self).__name__} has no threshold yet. Call fit first.")
        scores = self._scores(probs).double()
        return (scores >= moved_like(self.threshold, scores)).long()

    def _scores(self, probs: TensorLike) -> Tensor:
        if not self.threshold.ndim:
            return positive_scores(probs)
        return self._by_label(as_scores(probs, independent=True), "probs")

    def _by_label(self, values: Tensor, name: str) -> Tensor:
        if values.shape[1:] != self.threshold.shape:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)} but num_labels={len(self.threshold)}. "
                "Pass a column for each label."
            )
        return values

    @cpu_fallback()
    def _fit(
        self, choose: Callable[[Tensor, Tensor], Tensor], probs: TensorLike, labels: TensorLike
    ) -> None:
        scores, target = self._scores(probs), as_tensor(labels, "labels")
        if self.threshold.ndim:
            found = torch.stack(list(map(choose, scores.T, self._by_label(target, "labels").T)))
        else:
            found = choose(scores, target)
        with torch.inference_mode(False):  # or it could never be loaded into
            self.threshold = moved_like(found, self.threshold).clone()


class BestThreshold(_ThresholdRule):
    """Flag the rows whose score reaches the threshold that did best on the rows fitted.

    Args:
        objective: ``"cost"``, ``"fbeta"``, ``"gmean"`` or ``"balanced_accuracy"``.
        beta: For ``"fbeta"``, how many times recall outweighs precision.
        costs: For ``"cost"``, the costs to use where a fit brings none.
        num_labels: For a multilabel problem, the number of labels; each gets its own threshold.

    Example:
        >>> rule = BestThreshold("fbeta").fit([0.1, 0.2, 0.4, 0.5, 0.9], [0, 0, 1, 0, 1])
        >>> rule([0.25, 0.35]).tolist()
        [0, 1]
    """

    def __init__(
        self,
        objective: Objective = "fbeta",
        *,
        beta: float = 1.0,
        costs: CostMatrix | None = None,
        num_labels: int | None = None,
    ) -> None:
        super().__init__(num_labels)
        check_objective(objective, beta, costs)
        self.objective, self.beta = objective, beta
        self.costs = None if costs is None else check_shared_costs(costs, type(self).__name__)

    @fill_args(_ThresholdRule.forward)
    def fit(
        self,
        probs: TensorLike,
        labels: TensorLike,
        weights: TensorLike | None = None,
        costs: CostMatrix | None = None,
    ) -> BestThreshold:
        """Fit on rows that the network was not trained on, and return this rule.

        Args:
            labels: 0 or 1, ``(N,)``; with ``num_labels``, ``(N, L)``.
            weights: How many real-life rows each row stands for, ``(N,)``.
            costs: These rows' own costs, shared or per example, in place of the rule's.
        """
        costs = self.costs if costs is None else costs
        choose = partial(
            best_threshold, objective=self.objective, beta=self.beta, costs=costs, weights=weights
        )
        self._fit(choose, probs, labels)
        return self


class RecallFloor(_ThresholdRule):
    """Flag as few rows as will still find ``recall`` of the positives to come, with ``confidence``.

    Args:
        recall: The share of positives to find.
        confidence: The chance that a fit gives a threshold that does.
        num_labels: For a multilabel problem, the number of labels; each gets its own threshold
            and its own guarantee.

    Example:
        >>> scores = torch.arange(100.0)  # of positives: the plain 10% quantile would be 10
        >>> RecallFloor(0.9).fit(scores, [1] * 100).threshold.item()
        4.0
    """

    def __init__(
        self, recall: float, confidence: float = 0.95, *, num_labels: int | None = None
    ) -> None:
        super().__init__(num_labels)
        self.recall = check_open_unit(recall, "recall")
        self.confidence = check_open_unit(confidence, "confidence")

    @fill_args(BestThreshold.fit)
    def fit(
        self,
        probs: TensorLike,
        labels: TensorLike,
        weights: TensorLike | None = None,
        groups: TensorLike | None = None,
    ) -> RecallFloor:
        """Fit on rows that shaped the network in no way, and return this rule.

        Args:
            groups: Rows with the same value, such as a patient's, are not independent, ``(N,)``.

        Raises:
            ValueError: If there are too few positives for any threshold to give the guarantee.
        """
        choose = partial(
            recall_floor_threshold,
            recall=self.recall,
            confidence=self.confidence,
            weights=weights,
            groups=groups,
        )
        self._fit(choose, probs, labels)
        return self
