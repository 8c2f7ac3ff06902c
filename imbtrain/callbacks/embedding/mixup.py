"""Synthetic rows between live rows of any two classes, with their labels blended too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from imbtrain.callbacks.embedding.bank import Bank
from imbtrain.callbacks.embedding.plans import Synthetic, pick
from imbtrain.functional import rules


@dataclass(frozen=True)
class MixupRecipe:
    rows: int
    spread: float

    def plan(
        self, bank: Bank, target: Tensor, step: int, steps: int, generator: torch.Generator
    ) -> "MixupPlan":
        return MixupPlan(self, target, steps, generator)


class MixupPlan:
    """Every parent is live: the gain comes from the gradient that reaches them all."""

    def __init__(
        self, recipe: MixupRecipe, target: Tensor, steps: int, generator: torch.Generator
    ) -> None:
        self.spread, self.classes = recipe.spread, len(target)
        draws = 1 - rules.uniform((steps, 4, recipe.rows), generator, target.device)
        gaps = draws[:, 3]
        self.draws = list(zip(draws[:, :3], torch.stack([1 - gaps, gaps], 2), gaps, strict=True))
        self.none = torch.zeros_like(gaps[0], dtype=torch.bool)

    def draw(self, index: int, live: Tensor, labels: Tensor) -> Synthetic:
        picks, shares, gaps = self.draws[index]
        real = (labels < self.classes).float()
        sizes = real.new_zeros(self.classes + 1).index_add_(0, labels, real).clamp_(min=1)
        # Halfway between the batch's mix and an even one, so a lone rare row is not every anchor.
        odds = torch.stack([real * sizes.rsqrt().index_select(0, labels), real, real])
        chosen, totals = pick(odds, picks)
        live = live.float()
        anchors, partners, donors = live.index_select(0, chosen.view(-1)).chunk(3)
        classes = labels[chosen]
        rows = rules.blend(anchors, partners, gaps)
        if self.spread:
            sums = live.new_zeros(len(sizes), live.shape[1]).index_add_(0, labels, live)
            means = (sums / sizes.unsqueeze(1)).index_select(0, classes[2])
            rows = rows.add(donors - means, alpha=self.spread)
        weights = shares * totals[1].bool()
        return Synthetic(rows, classes[:2].T.clamp(max=self.classes - 1), weights, self.none)
