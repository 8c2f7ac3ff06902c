"""Search the bank around a few rows, and put the resampling rules' questions to what is found."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

from imbtrain.embedding.bank import Bank
from imbtrain.functional import rules

Metric: TypeAlias = Literal["euclidean", "cosine"]

JUDGES = 10
ENN_VOTERS = 3
# A row's own copy sorts after all other rows, and before the empty slots at infinity.
COPY = torch.finfo(torch.float32).max


class Neighbourhood:
    """Each row is compared with all banked rows of its class, and with a sample of ``rivals``.

    The sample bounds the work, however many classes there are.
    """

    def __init__(self, bank: Bank, metric: Metric, rivals: int, generator: torch.Generator) -> None:
        self.metric, self.fill = metric, bank.fill
        self.own = self._keys(bank.rings)
        self.vacant = torch.zeros_like(self.own[..., 0]).masked_fill_(~bank.occupied, torch.inf)
        if rivals:
            sample, self.rival_labels = bank.sample(rivals, generator)
            # Centring keeps small distances from drowning in large norms.
            self.centre = self._keys(sample).mean(0)
            self.rivals = self._keys(sample) - self.centre
            # A row for each class: the rivals' squared norms, and the classes of all it compares.
            classes = torch.arange(bank.classes, device=sample.device).unsqueeze(1)
            usable = (self.rival_labels != classes) & (self.rival_labels >= 0)
            self.rival_norms = self.rivals.square().sum(1).where(usable, torch.inf)
            candidates = classes.expand_as(self.vacant), self.rival_labels.expand_as(usable)
            self.candidates = torch.cat(candidates, 1)

    def to_own_class(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Distances to the slots of each row's class, ``(S, size)``."""
        apart = self.own.index_select(0, labels).sub_(self._keys(rows).unsqueeze(1))
        distances = torch.threshold_(torch.linalg.vector_norm(apart, dim=2), 0, COPY)
        return distances.add_(self.vacant.index_select(0, labels))

    def opposition(
        self, rows: Tensor, labels: Tensor, own: Tensor, *, balanced: bool = False
    ) -> tuple[Tensor, Tensor]:
        """How many of each row's neighbours are of other classes, and how many it has."""
        found = self._nearest_labels(rows, labels, own, JUDGES, balanced)
        return rules.count_others(labels, found), (found >= 0).sum(1)

    def is_outlier(self, rows: Tensor, labels: Tensor) -> Tensor:
        own = self.to_own_class(rows, labels)
        return rules.is_outlier(*self.opposition(rows, labels, own, balanced=True))

    def is_outvoted(self, rows: Tensor, labels: Tensor) -> Tensor:
        own = self.to_own_class(rows, labels)
        return rules.outvoted(labels, self._nearest_labels(rows, labels, own, ENN_VOTERS, False))

    def in_tomek_link(self, rows: Tensor, labels: Tensor) -> Tensor:
        """Links among the rows, and between them and the rivals."""
        joined = torch.cat([self._keys(rows) - self.centre, self.rivals])
        classes = torch.cat([labels, self.rival_labels])
        distances = torch.cdist(joined, joined).where(classes >= 0, torch.inf)
        distance, nearest = distances.fill_diagonal_(torch.inf).min(1)
        linked = rules.in_tomek_link(classes, nearest)[: len(rows)]
        return linked & (distance[: len(rows)] < self.to_own_class(rows, labels).amin(1))

    def _keys(self, rows: Tensor) -> Tensor:
        """Rows as the search sees them. Unit vectors have the neighbours that the cosine gives."""
        rows = rows.detach()
        return F.normalize(rows, dim=-1) if self.metric == "cosine" else rows

    def _nearest_labels(
        self, rows: Tensor, labels: Tensor, own: Tensor, count: int, balanced: bool
    ) -> Tensor:
        """The classes of each row's ``count`` nearest; -1 where it has fewer."""
        keys = self._keys(rows) - self.centre
        others = self.rival_norms.index_select(0, labels)
        if balanced:
            others.masked_fill_(others.isfinite().cumsum(1) > self.fill[labels, None], torch.inf)
        # In place, which also keeps autocast from lowering the precision.
        others.addmm_(keys, self.rivals.T, alpha=-2).add_(keys.square_().sum(1, keepdim=True))
        squares = torch.cat([own.square(), others], 1)
        squares, nearest = squares.topk(min(count, squares.shape[1]), largest=False, sorted=False)
        found = self.candidates.index_select(0, labels).gather(1, nearest)
        return found.masked_fill_(squares == torch.inf, -1)
