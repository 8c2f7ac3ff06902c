"""Synthetic rows between an anchor and one of its nearest banked neighbours of the same class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from imbtrain.callbacks.embedding.bank import Bank
from imbtrain.callbacks.embedding.neighbourhood import Metric, Neighbourhood
from imbtrain.callbacks.embedding.plans import Synthetic, pick
from imbtrain.functional import rules

Cleaning: TypeAlias = Literal["enn", "tomek"]
AnchorRule: TypeAlias = Callable[[Tensor, Tensor], Tensor]

RIVALS = 256


@dataclass(frozen=True)
class SmoteRecipe:
    k: int
    rows: int
    max_age: int
    metric: Metric
    guard: bool
    clean: Cleaning | None
    anchor_rule: AnchorRule | None

    def plan(
        self, bank: Bank, target: Tensor, step: int, steps: int, generator: torch.Generator
    ) -> "SmotePlan":
        return SmotePlan(self, bank, target, step, steps, generator)


class SmotePlan:
    """Each row's class is drawn ahead. Its anchor is a live row of that class if the batch has one,
    and otherwise a recent row from the bank, which stands in."""

    def __init__(
        self,
        recipe: SmoteRecipe,
        bank: Bank,
        target: Tensor,
        step: int,
        steps: int,
        generator: torch.Generator,
    ) -> None:
        self.recipe, self.bank, self.k = recipe, bank, min(recipe.k, bank.size)
        shape, device = (steps, recipe.rows), target.device
        # Equal classes come out adjacent, so dealing them round gives every step the target mix.
        labels = rules.draw_anchors(target, steps * recipe.rows, generator)
        labels = labels.view(recipe.rows, steps).T.contiguous()
        stand_ins, recent = bank.draw_recent(labels, step, recipe.max_age, generator)
        fill = bank.fill[labels]
        ranks = torch.arange(self.k, device=device).expand(*shape, -1)
        # One of the banked rows may be the anchor itself.
        ranks = rules.draw_partners(ranks, generator, (fill - 1).clamp(1, self.k))
        picks, gaps = rules.uniform((2, *shape), generator, device)
        columns = labels, recent, 1 - picks, ranks, labels * bank.size, gaps * (fill > 0)
        self.draws = list(zip(labels, stand_ins, *(c[..., None] for c in columns), strict=True))
        self.none = torch.zeros_like(recent[0])
        judges = recipe.anchor_rule or recipe.guard or recipe.clean
        self.around = Neighbourhood(bank, recipe.metric, RIVALS if judges else 0, generator)

    def draw(self, index: int, live: Tensor, labels: Tensor) -> Synthetic:
        classes, stand_ins, column, recent, picks, ranks, starts, gaps = self.draws[index]
        recipe, around, banked = self.recipe, self.around, self.bank.rows
        chosen, matches = pick(column == labels, picks)
        is_live = matches.bool()
        anchors = live.index_select(0, chosen.view(-1)).float()
        anchors = anchors.where(is_live, banked.index_select(0, stand_ins))
        distances = around.to_own_class(anchors, classes)
        nearest = distances.topk(self.k, largest=False).indices.gather(1, ranks)
        partners = banked.index_select(0, nearest.add_(starts).view(-1))
        rows = rules.blend(anchors, partners, gaps)

        made, cleaned = (is_live | recent).view(-1), self.none
        if recipe.guard:
            cleaned = around.is_outlier(anchors, classes) | around.is_outlier(partners, classes)
        if recipe.clean == "enn":
            cleaned = cleaned | around.is_outvoted(rows, classes)
        elif recipe.clean == "tomek":
            cleaned = cleaned | around.in_tomek_link(rows, classes, made)
        if cleaned is not self.none:
            made, cleaned = made & ~cleaned, made & cleaned
        weights = made.float()
        if recipe.anchor_rule:
            favour = recipe.anchor_rule(*around.opposition(anchors, classes, distances))
            weights = self._shared_out(weights, favour.float(), classes)
        return Synthetic(rows, column, weights.unsqueeze(1), cleaned)

    def _shared_out(self, weights: Tensor, favour: Tensor, classes: Tensor) -> Tensor:
        """Each class's weight in proportion to ``favour``; evenly where that favours no row.

        Weighing evenly drawn anchors gives the same expected loss as drawing them by weight, and
        spares judging every row of the batch.
        """
        favoured = weights * favour
        sums = weights.new_zeros(2, self.bank.classes)
        sums.index_add_(1, classes, torch.stack([weights, favoured]))
        total, total_favoured = sums.index_select(1, classes)
        return (favoured * total / total_favoured).where(total_favoured > 0, weights)
