"""Synthetic rows that give every class the spread of all of them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from imbtrain.embedding.bank import Bank, class_sizes
from imbtrain.embedding.plans import Synthetic, pick, stratified_draws
from imbtrain.functional.rules import uniform


@dataclass(frozen=True)
class SpreadPlanner:
    rows: int
    spread: float

    def plan(
        self, bank: Bank, target: Tensor, steps: int, generator: torch.Generator
    ) -> "SpreadPlan":
        return SpreadPlan(self, bank, target, steps, generator)


class SpreadPlan:
    """A row is an anchor plus a multiple of any banked row's deviation from its class's mean.

    Blends stay within the hull of a few rare rows, and these go beyond it.
    """

    def __init__(
        self,
        planner: SpreadPlanner,
        bank: Bank,
        target: Tensor,
        steps: int,
        generator: torch.Generator,
    ) -> None:
        self.spread, self.bank, self.shares = planner.spread, bank, F.pad(target, (0, 1))
        shape, device = (steps, planner.rows), target.device
        self.picks = stratified_draws(shape, generator, device)
        self.donors = pick(bank.occupied.flatten().float(), 1 - uniform(shape, generator, device))[
            0
        ]
        self.means = bank.rings.sum(1) / bank.fill.clamp(min=1)[:, None]

    def draw(self, index: int, live: Tensor, labels: Tensor) -> Synthetic:
        bank, donors = self.bank, self.donors[index]
        odds = self.shares / class_sizes(labels, bank.classes)
        chosen, possible = pick(odds.index_select(0, labels), self.picks[index])
        deviations = bank.rows[donors] - self.means[donors // bank.size]
        rows = live.index_select(0, chosen).float().add(deviations, alpha=self.spread)
        classes = labels.index_select(0, chosen).clamp_(max=bank.classes - 1)[:, None]
        weights = possible.float().expand(len(rows), 1)
        return Synthetic(rows, classes, weights, torch.zeros_like(chosen, dtype=torch.bool))
