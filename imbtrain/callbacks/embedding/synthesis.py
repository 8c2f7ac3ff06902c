"""Draw a synthetic batch from a step's live embeddings and the bank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from imbtrain.callbacks.embedding.bank import Bank
from imbtrain.functional import rules

RIVALS = 256
JUDGES = 10
ENN_VOTERS = 3


@dataclass(frozen=True)
class Recipe:
    """The settings that shape a synthetic batch."""

    k: int
    rows: int
    max_age: int
    metric: Literal["euclidean", "cosine"]
    guard: bool
    clean: Literal["enn", "tomek"] | None
    anchor_weights: Callable[[Tensor, Tensor], Tensor] | None


class Synthetic(NamedTuple):
    """A batch of fixed size, in which a row that does not count has weight 0.

    Attributes:
        rows: The embeddings, ``(S, D)``.
        labels: Their classes.
        weights: How much each counts; about 1.
        made: Which rows had an anchor, whether or not they were then cleaned away.
    """

    rows: Tensor
    labels: Tensor
    weights: Tensor
    made: Tensor


class Plan:
    """The draws for the next ``steps`` steps, made at once. The bank must not change meanwhile."""

    def __init__(
        self,
        recipe: Recipe,
        bank: Bank,
        target: Tensor,
        step: int,
        steps: int,
        generator: torch.Generator,
    ) -> None:
        self.recipe, self.bank = recipe, bank
        shape, device = (steps, recipe.rows), target.device
        # Dealing a systematic draw out across the steps gives each step the target mix.
        labels = rules.draw_anchors(target, steps * recipe.rows, generator)
        labels = labels.view(recipe.rows, steps).T.contiguous()
        stand_ins, recent = bank.draw_recent(labels, step, recipe.max_age, generator)
        fill = bank.fill[labels]
        self.k = min(recipe.k, bank.size)
        ranks = torch.arange(self.k, device=device).expand(*shape, -1)
        ranks = rules.draw_partners(ranks, generator, (fill - 1).clamp(1, self.k))
        picks, gaps = rules.uniform((2, *shape), generator, device)
        self.draws = labels, stand_ins, recent, 1 - picks, ranks, gaps * (fill > 0)
        self.vacant = torch.where(bank.occupied, 0.0, torch.inf)
        self.keys = self._keys(bank.rings)
        if recipe.anchor_weights or recipe.guard or recipe.clean:
            rivals, self.rival_labels = bank.sample(RIVALS, generator)
            self.rivals = self._keys(rivals)

    def draw(self, index: int, live: Tensor, live_labels: Tensor) -> Synthetic:
        """The batch of the plan's ``index``-th step. Gradients flow to its anchors in ``live``."""
        labels, stand_ins, recent, picks, ranks, gaps = (draws[index] for draws in self.draws)
        seen = (labels[:, None] == live_labels).cumsum(1, dtype=torch.float32)
        counts = seen[:, -1:]
        chosen = torch.searchsorted(seen, counts * picks[:, None])[:, 0]
        is_live = counts > 0
        anchors = live.index_select(0, chosen).where(is_live, self.bank.rows[stand_ins])
        made = is_live[:, 0] | recent

        distances = self._to_own_class(anchors, labels)
        nearest = distances.topk(self.k, largest=False).indices.gather(1, ranks[:, None])[:, 0]
        partners = self.bank.rings[labels, nearest]
        rows = rules.blend(anchors, partners, gaps)

        weights = made.float()
        if self.recipe.guard:
            weights = weights * ~(self._stray(anchors, labels) | self._stray(partners, labels))
        if self.recipe.anchor_weights:
            weights = self._favour(weights, self._neighbours(anchors, labels, distances), labels)
        if self.recipe.clean:
            weights = weights * ~self._unclean(rows, labels, made)
        return Synthetic(rows, labels, weights, made)

    def _keys(self, rows: Tensor) -> Tensor:
        """Rows as the search sees them. Unit vectors have the neighbours that the cosine gives."""
        rows = rows.detach()
        return F.normalize(rows, dim=-1) if self.recipe.metric == "cosine" else rows

    def _to_own_class(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Distances to the banked rows of each row's class, ``(S, size)``."""
        apart = self.keys.index_select(0, labels).sub_(self._keys(rows)[:, None])
        distances = torch.linalg.vector_norm(apart, dim=2)
        # A row's own copy comes after all other rows, and before the empty slots.
        return F.threshold(distances, 0, torch.finfo(distances.dtype).max) + self.vacant[labels]

    def _neighbours(
        self,
        rows: Tensor,
        labels: Tensor,
        own: Tensor,
        count: int = JUDGES,
        balanced: bool = False,
    ) -> Tensor:
        """Classes of the nearest among a row's bank and a sample of other classes; -1 for none."""
        usable = (self.rival_labels != labels[:, None]) & (self.rival_labels >= 0)
        if balanced:
            usable &= usable.cumsum(1) <= self.bank.fill[labels, None]
        others = torch.cdist(self._keys(rows), self.rivals).where(usable, torch.inf)
        distances = torch.cat([own, others], 1)
        distances, nearest = distances.topk(min(count, distances.shape[1]), largest=False)
        rival = nearest - own.shape[1]
        found = self.rival_labels[rival.clamp(min=0)].where(rival >= 0, labels[:, None])
        return found.where(distances < torch.finfo(distances.dtype).max, -1)

    def _stray(self, rows: Tensor, labels: Tensor) -> Tensor:
        found = self._neighbours(rows, labels, self._to_own_class(rows, labels), balanced=True)
        return rules.is_outlier(rules.count_others(labels, found), (found >= 0).sum(1))

    def _favour(self, weights: Tensor, found: Tensor, labels: Tensor) -> Tensor:
        """Share each class's weight out by the method's rule; evenly where that favours no row."""
        assert self.recipe.anchor_weights
        favour = self.recipe.anchor_weights(rules.count_others(labels, found), (found >= 0).sum(1))
        same = (labels[:, None] == labels) * weights
        mean = same @ favour / same.sum(1)
        return weights * (favour / mean).nan_to_num(1.0, posinf=0.0)

    def _unclean(self, rows: Tensor, labels: Tensor, made: Tensor) -> Tensor:
        own = self._to_own_class(rows, labels)
        if self.recipe.clean == "enn":
            return rules.outvoted(labels, self._neighbours(rows, labels, own, ENN_VOTERS))
        joined = torch.cat([self._keys(rows), self.rivals])
        classes = torch.cat([labels.where(made, -1), self.rival_labels])
        distances = torch.cdist(joined, joined).where(classes >= 0, torch.inf)
        distance, nearest = distances.fill_diagonal_(torch.inf).min(1)
        linked = rules.in_tomek_link(classes, nearest)[: len(rows)]
        return linked & (distance[: len(rows)] < own.amin(1))
