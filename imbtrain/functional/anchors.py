"""Which rows breed, how often and with whom."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor
from imbtrain.functional import rules
from imbtrain.functional.neighbours import knn


class Anchors(NamedTuple):
    """The rows of one class that breed."""

    rows: Tensor
    weights: Tensor
    partners: Tensor

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The source row, partner row and gap of ``count`` new rows."""
        chosen = rules.draw_anchors(self.weights, count, generator)
        partner = rules.draw_partners(self.partners[chosen], generator)
        return self.rows[chosen], partner, rules.uniform((count,), generator, partner.device)


def smote_anchors(
    x: TensorLike, y: TensorLike, classes: Iterable[int], *, k: int = 5, guard: bool = False
) -> dict[int, Anchors]:
    """SMOTE's anchors for each of ``classes``."""
    x, y = as_tensor(x, "x"), as_labels(y, "y")
    found = {}
    for label in classes:
        rows = (y == label).nonzero()[:, 0]
        lone = len(rows) == 1
        partners = rows[:, None] if lone else rows[knn(x[rows], k=min(k, len(rows) - 1))[1]]
        found[label] = Anchors(rows, torch.ones(len(rows), device=rows.device), partners)
    return found


def adasyn_anchors(
    x: TensorLike, y: TensorLike, classes: Iterable[int], *, k: int = 5, guard: bool = False
) -> dict[int, Anchors]:
    """ADASYN's anchors for each of ``classes``."""
    x, y = as_tensor(x, "x"), as_labels(y, "y")
    found = smote_anchors(x, y, classes, k=k)
    for label, anchors in found.items():
        near = knn(x[anchors.rows], x, k + 1)[1][:, 1:]
        weights = rules.adasyn_weights(rules.count_others(y[anchors.rows], y[near]), k)
        if weights.any():
            found[label] = anchors._replace(weights=weights)
    return found
