"""Pick rows by their mean distance to some targets, without measuring most of them exactly."""

import torch
from torch import Tensor

from imbtrain.functional.neighbours.bounds import DistanceBounds
from imbtrain.functional.neighbours.exact import exact_distances, in_safe_range, nearest
from imbtrain.functional.neighbours.minima import extremes
from imbtrain.functional.tensors.memory import TILE, blocks
from imbtrain.functional.tensors.tables import take


class MeanDistance:
    """Each point's mean distance to its ``k`` nearest targets, or to its ``k`` farthest."""

    def __init__(self, points: Tensor, targets: Tensor, k: int, to_farthest: bool = False) -> None:
        _, self.points, self.targets = in_safe_range(points, targets)
        self.k, self.to_farthest = k, to_farthest
        self.low, self.high = self._bounds()

    def select(self, rows: Tensor, count: int, largest: bool = False) -> Tensor:
        """The ``count`` of ``rows`` with the smallest or largest mean; ties go to the earlier."""
        if count in (0, len(rows)):
            return rows[:count]
        low, high = self.low.index_select(0, rows), self.high.index_select(0, rows)
        if largest:
            low, high = -high, -low
        inside = high < low.kthvalue(count + 1).values
        unsure = rows[~inside & (low <= high.kthvalue(count).values)]
        order = self._measure(unsure).argsort(descending=largest, stable=True)
        return torch.cat([rows[inside], unsure[order]])[:count]

    def _bounds(self) -> tuple[Tensor, Tensor]:
        bounds = DistanceBounds(self.targets)
        queries = bounds.encode(self.points)
        if not bounds.holds_for(queries):
            return torch.zeros_like(queries[:, 0]), torch.full_like(queries[:, 0], torch.inf)
        estimates = extremes(queries, bounds.rows, self.k, largest=self.to_farthest)
        slack = bounds.slack(queries)
        low, high = bounds.at_least(estimates, slack), bounds.at_most(estimates, slack)
        return low.sqrt_().mean(1), high.sqrt_().mean(1)

    def _measure(self, rows: Tensor) -> Tensor:
        points = take(self.points, rows)
        if not self.to_farthest:
            return nearest(points, self.targets, self.k)[0].mean(1)
        means = torch.empty_like(rows, dtype=torch.float64)
        for block in blocks(len(rows), TILE // len(self.targets)):
            means[block] = exact_distances(points[block], self.targets).topk(self.k).values.mean(1)
        return means
