"""Which rows synthetic ones start from, how often and with which partners. Indices only."""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import check_count
from imbtrain.devices import cpu_fallback
from imbtrain.functional import rules
from imbtrain.functional.neighbours.exact import nearest, nearest_others
from imbtrain.functional.tensors.tables import rows_where, take

# From all points, all labels and some rows to a weight for each of those rows.
Weigh: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_GUARD_NEIGHBOURS = 10


class Anchors(NamedTuple):
    """The rows of one class that synthetic rows start from.

    Attributes:
        rows: Their indices in the input, ``(A,)``.
        weights: Each one's part of the new rows, ``(A,)``, in any unit.
        partners: The rows that each may blend with, ``(A, k)``.
    """

    rows: Tensor
    weights: Tensor
    partners: Tensor

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The source row, partner row and gap of ``count`` new rows, grouped by source."""
        chosen = rules.draw_anchors(self.weights, count, generator)
        partner = rules.draw_partners(self.partners.index_select(0, chosen), generator)
        gap = rules.uniform((count,), generator, partner.device)
        return self.rows.index_select(0, chosen), partner, gap


@cpu_fallback()
def find_anchors(
    points: Tensor,
    y: Tensor,
    classes: Iterable[int],
    k: int,
    guard: bool,
    weigh: Weigh | None = None,
) -> dict[int, Anchors]:
    """The anchors of each of ``classes``, which must have rows, in a matrix from ``as_points``.

    They are evenly weighted, as in SMOTE, unless ``weigh`` says otherwise.
    """
    k = check_count(k, "k")
    members = {label: rows_where(y == label) for label in classes}
    small = {label: len(rows) for label, rows in members.items() if len(rows) <= k}
    if small:
        warnings.warn(
            f"k={k} needs {k + 1} rows of a class, but these classes have fewer: {small}. "
            "Their rows blend with the neighbours that exist, and a lone row is copied.",
            stacklevel=6,
        )
    if not members:
        return {}

    # One search serves every class.
    candidates = torch.cat(list(members.values()))
    weights = weigh(points, y, candidates) if weigh else torch.ones_like(candidates).float()
    found, unweighted = {}, []
    sizes = [len(rows) for rows in members.values()]
    for (label, rows), shares in zip(members.items(), weights.split(sizes), strict=True):
        if len(rows) == 1:
            found[label] = Anchors(rows, torch.ones_like(shares), rows[:, None])
            continue
        partners = nearest_others(take(points, rows), None, min(k, len(rows) - 1))[1]
        trusted = torch.ones_like(rows, dtype=torch.bool)
        if guard and len(rows) > _GUARD_NEIGHBOURS:
            trusted, partners = _guard(points, y, rows, partners)
        shares = shares * trusted
        if not shares.any():
            unweighted.append(label)
            shares = trusted.float()
        chosen = rows_where(shares > 0)
        found[label] = Anchors(rows[chosen], shares[chosen], rows[partners[chosen]])
    if unweighted:
        warnings.warn(
            f"No row of classes {unweighted} lies on a border with another class. "
            "Falling back to SMOTE for them.",
            stacklevel=6,
        )
    return found


def weigh_by_others(
    points: Tensor,
    y: Tensor,
    rows: Tensor,
    k: int,
    rule: Callable[[Tensor, int], Tensor] = rules.adasyn_weights,
) -> Tensor:
    """Apply ``rule`` to the number of other classes' rows among each row's ``k`` nearest."""
    k = min(k, len(points) - 1)
    return rule(rules.count_others(y[rows], y[nearest_others(points, rows, k)[1]]), k)


def weigh_by_distance(
    points: Tensor, y: Tensor, rows: Tensor, k: int, max_distance: float
) -> Tensor:
    """1 for a row whose ``k`` nearest of other classes are on average within ``max_distance``."""
    weights = torch.empty(len(rows), device=rows.device)
    labels = y[rows]
    for label in labels.unique():
        distances, _ = nearest_of_other_classes(points, y, rows[labels == label], k)
        weights[labels == label] = (distances.mean(1) < max_distance).float()
    return weights


def nearest_of_other_classes(
    points: Tensor, y: Tensor, rows: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """For ``rows`` of one class, the distances and indices of the nearest rows of other classes."""
    others = rows_where(y != y[rows[0]])
    distances, found = nearest(take(points, rows), take(points, others), min(k, len(others)))
    return distances, others[found]


def _guard(points: Tensor, y: Tensor, rows: Tensor, partners: Tensor) -> tuple[Tensor, Tensor]:
    """Which ``rows`` of one class may be anchors, and their ``partners`` without outliers."""
    others = rows_where(y != y[rows[0]])
    # A fixed sample makes the anchors depend on the data alone.
    sample = np.random.default_rng(0).choice(len(others), min(len(rows), len(others)), False)
    pool = torch.cat([rows, others[sample]])
    own = torch.arange(len(rows), device=rows.device)
    sound = ~weigh_by_others(take(points, pool), y[pool], own, _GUARD_NEIGHBOURS, rules.is_outlier)
    usable = sound[partners]
    trusted = sound & usable.any(1)
    if not trusted.any():
        return ~trusted, partners
    nearest_usable = partners.gather(1, usable.byte().argmax(1, keepdim=True))
    return trusted, partners.where(usable, nearest_usable)
