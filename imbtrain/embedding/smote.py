"""Synthetic rows between an anchor and one of its nearest banked neighbours of the same class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

from imbtrain.embedding.bank import Bank, class_sizes
from imbtrain.embedding.neighbourhood import Metric, Neighbourhood
from imbtrain.embedding.plans import Synthetic, pick, stratified_draws
from imbtrain.functional import rules

Cleaning: TypeAlias = Literal["enn", "tomek"]
AnchorRule: TypeAlias = Callable[[Tensor, Tensor], Tensor]

RIVALS = 256


@dataclass(frozen=True)
class SmotePlanner:
    k: int
    rows: int
    metric: Metric
    guard: bool
    clean: Cleaning | None
    anchor_rule: AnchorRule | None

    def plan(
        self, bank: Bank, target: Tensor, steps: int, generator: torch.Generator
    ) -> "SmotePlan":
        return SmotePlan(self, bank, target, steps, generator)


class SmotePlan:
    """Anchors are the rows given, at the target mix of the classes that the bank holds too."""

    def __init__(
        self,
        planner: SmotePlanner,
        bank: Bank,
        target: Tensor,
        steps: int,
        generator: torch.Generator,
    ) -> None:
        self.planner, self.bank = planner, bank
        shape, device, k = (steps, planner.rows), target.device, planner.k
        self.shares = F.pad(target * (bank.fill > 0), (0, 1))
        # One of the banked rows may be the anchor's own copy.
        self.last_rank = (bank.fill - 2).clamp_(0, k - 1).unsqueeze(1)
        # A partner's rank among the neighbours, for each number of them that a class may have.
        ranks = torch.arange(k, device=device)
        ranks = rules.draw_partners(ranks.expand(*shape, k, k), generator, ranks + 1)
        gaps = rules.uniform((*shape, 1), generator, device)
        self.draws = list(zip(stratified_draws(shape, generator, device), ranks, gaps, strict=True))
        self.none = torch.zeros(planner.rows, dtype=torch.bool, device=device)
        judges = planner.anchor_rule or planner.guard or planner.clean
        self.around = Neighbourhood(bank, planner.metric, RIVALS if judges else 0, generator)

    def draw(self, index: int, live: Tensor, labels: Tensor) -> Synthetic:
        planner, around, bank = self.planner, self.around, self.bank
        picks, ranks, gaps = self.draws[index]
        odds = self.shares / class_sizes(labels, bank.classes)
        chosen, possible = pick(odds.index_select(0, labels), picks)
        classes = labels.index_select(0, chosen).clamp_(max=bank.classes - 1)
        anchors = live.index_select(0, chosen).float()
        distances = around.to_own_class(anchors, classes)
        ranks = ranks.gather(1, self.last_rank.index_select(0, classes))
        nearest = distances.topk(planner.k, largest=False).indices.gather(1, ranks)
        partners = bank.rows.index_select(0, nearest.view(-1).add_(classes, alpha=bank.size))
        rows = rules.blend(anchors, partners, gaps)

        kept, cleaned = possible.expand(planner.rows), self.none
        if planner.guard:
            cleaned = around.is_outlier(anchors, classes) | around.is_outlier(partners, classes)
        if planner.clean:
            rule = around.is_outvoted if planner.clean == "enn" else around.in_tomek_link
            cleaned = cleaned | rule(rows, classes)
        if cleaned is not self.none:
            kept, cleaned = kept & ~cleaned, kept & cleaned
        weights = kept.float()
        if planner.anchor_rule:
            favour = planner.anchor_rule(*around.opposition(anchors, classes, distances))
            weights = self._shared_out(weights, favour.float(), classes)
        return Synthetic(rows, classes.unsqueeze(1), weights.unsqueeze(1), cleaned)

    def _shared_out(self, weights: Tensor, favour: Tensor, classes: Tensor) -> Tensor:
        """Each class's weight in proportion to ``favour``; evenly where that favours no row.

        Weighing evenly drawn anchors stands for drawing them by weight, and spares judging every
        row of the batch.
        """
        favoured, zeros = weights * favour, torch.zeros_like(self.shares)
        means = zeros.index_add(0, classes, favoured).div_(zeros.index_add_(0, classes, weights))
        means = means.index_select(0, classes)
        return favoured.div_(means).where(means > 0, weights)
