"""Synthetic rows between rows of any two classes, with their labels blended too."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from imbtrain.embedding.bank import Bank, class_sizes
from imbtrain.embedding.plans import Synthetic, pick, stratified_draws
from imbtrain.functional import rules


@dataclass(frozen=True)
class MixupPlanner:
    rows: int
    spread: float

    def plan(
        self, bank: Bank, target: Tensor, steps: int, generator: torch.Generator
    ) -> "MixupPlan":
        return MixupPlan(self, target, steps, generator)


class MixupPlan:
    """All of a row's parents are among the rows given, so gradients can reach each."""

    def __init__(
        self, planner: MixupPlanner, target: Tensor, steps: int, generator: torch.Generator
    ) -> None:
        self.spread, self.classes = planner.spread, len(target)
        shape, device = (steps, planner.rows), target.device
        draws = 1 - rules.uniform((steps, 3, planner.rows), generator, device)
        gaps = draws[:, 0]
        shares = torch.stack([1 - gaps, gaps], 2)
        leading = stratified_draws(shape, generator, device)
        self.draws = list(zip(leading, draws[:, 1:].flatten(1), gaps, shares, strict=True))
        self.none = torch.zeros(planner.rows, dtype=torch.bool, device=device)
        self.real = F.pad(torch.ones_like(target), (0, 1))

    def draw(self, index: int, live: Tensor, labels: Tensor) -> Synthetic:
        leading, following, gaps, shares = self.draws[index]
        sizes = class_sizes(labels, self.classes).clamp_(min=1)
        # Halfway between the batch's mix and an even one, so a lone rare row is not every anchor.
        anchors, possible = pick((self.real * sizes.rsqrt()).index_select(0, labels), leading)
        others, _ = pick(self.real.index_select(0, labels), following)
        chosen, live = torch.cat([anchors, others]), live.float()
        anchors, partners, donors = live.index_select(0, chosen).chunk(3)
        classes = labels.index_select(0, chosen).clamp_(max=self.classes - 1).view(3, -1)
        rows = rules.blend(anchors, partners, gaps)
        if self.spread:
            sums = live.new_zeros(len(sizes), live.shape[1]).index_add_(0, labels, live)
            means = (sums / sizes.unsqueeze(1)).index_select(0, classes[2])
            rows = rows.add(donors - means, alpha=self.spread)
        return Synthetic(rows, classes[:2].T, shares * possible, self.none)
