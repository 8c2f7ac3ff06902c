"""Spend the common classes' quota on the rows that the model gets wrong."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from imbtrain.checks import TensorLike, check_finite
from imbtrain.docstrings import fill_args
from imbtrain.quotas import undersampled_counts
from imbtrain.samplers.adaptive import AdaptiveSampler
from imbtrain.samplers.by_class import ClassSampler, UnderSampler
from imbtrain.samplers.datasets import Weighted, passes_weights_on
from imbtrain.samplers.draws import bounds, by_weight
from imbtrain.samplers.indices import records
from imbtrain.samplers.strata import Strata
from imbtrain.samplers.weighted import as_weights
from imbtrain.samplers.wiring import layers
from imbtrain.seeding import derive_seed


@fill_args(UnderSampler)
class HardNegativeSampler(AdaptiveSampler):
    r"""Undersamples by the model's scores, and gives the weights that keep the loss unbiased.

    In a class of ``n`` rows that is cut, row ``i`` with score ``s_i`` has the chance and weight

    .. math:: p_i = u / n + (1 - u) s_i / \sum_j s_j, \qquad w_i = 1 / (n p_i)

    so the weighted loss has the expected value that it has under :class:`UnderSampler`. Scores
    come from ``RefreshSampler`` or :meth:`update`. Until then the draw is uniform.

    Args:
        uniform: The share ``u`` that ignores the scores. No weight exceeds ``1 / uniform``.

    Example:
        >>> sampler = HardNegativeSampler([0] * 90 + [1] * 10, uniform=0.1)
        >>> sampler.update(torch.eye(100)[7])  # the model gets only row 7 wrong
        >>> list(sampler).count(7) >= 8  # of the 10 common rows drawn
        True
    """

    learns_from = "scores"

    def __init__(
        self,
        labels: TensorLike,
        ratio: float | None = None,
        *,
        counts: Mapping[int, int] | None = None,
        uniform: float = 0.3,
        rows: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if not 0 < uniform <= 1:
            raise ValueError(
                f"uniform={uniform!r} is out of range. Pass more than 0, so that every row can "
                "be drawn, and at most 1."
            )
        strata = Strata(labels, rows)
        quotas = strata.quotas(undersampled_counts, ratio, counts)
        super().__init__(strata, quotas, seed, num_replicas, rank)
        self.uniform = uniform
        self._cut = quotas < strata.sizes
        self._wrapped = False
        self.needed_rows = strata.members(self._cut)
        self._adopt({})

    def wrap(self, dataset: Dataset[Any]) -> Weighted:
        """``dataset`` with each item's weight as its last field, or under the key ``weight``.

        Train on ``(weight * loss_of_each_row).mean()``.

        Args:
            dataset: The rows that the sampler was built on, in the same order.

        Example:
            >>> sampler = HardNegativeSampler([0, 0, 1])
            >>> x, y, weight = sampler.wrap([(0.5, 0), (0.7, 0), (0.9, 1)])[next(iter(sampler))]
            >>> float(weight)  # until there are scores
            1.0
        """
        self.check_rows(dataset)
        self._wrapped = True
        return Weighted(dataset)

    def check_wiring(self, dataset: Any) -> None:
        super().check_wiring(dataset)
        is_weighted = self._wrapped or any(isinstance(part, Weighted) for part in layers(dataset))
        if is_weighted and dataset is not None and not passes_weights_on(dataset):
            raise ValueError(
                f"The sampler's weights do not reach wrap() through this {type(dataset).__name__}, "
                "so every row would weigh 1. Wrap last: sampler.wrap(Subset(dataset, indices))."
            )

    def update(self, scores: TensorLike, /) -> None:
        """Draw by new scores from the next epoch on.

        Args:
            scores: How hard each row of the dataset is, 0 or more, ``(N,)``: its loss, say, or
                the probability that the model gives to the wrong classes.
        """
        self.learn(self._needed(torch.from_numpy(as_weights(scores, "scores")), "scores"))

    def learn(self, values: Tensor) -> None:
        check_finite(values, "scores")
        self._adopt({"scores": values.cpu().float()})

    def _adopt(self, learnt: dict[str, Tensor]) -> None:
        super()._adopt(learnt)
        self._cumulative = {}
        if not learnt:
            return
        ends = bounds(self.strata.sizes[self._cut])[1:-1]
        parts = np.split(learnt["scores"].cpu().numpy(), ends)
        for label, scores in zip(np.flatnonzero(self._cut), parts, strict=False):
            if mean := scores.mean(dtype=np.float64):
                # In units of the uniform chance, so that a weight is one over a step of the sum.
                chances = self.uniform + (1 - self.uniform) / mean * scores.astype(np.float64)
                self._cumulative[label] = bounds(chances)

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rows, sizes = super().draw(epoch, seed)
        weights, edges = np.ones(len(rows), np.float32), bounds(sizes)
        rng = np.random.default_rng(derive_seed(seed, epoch, 0, 0))
        for label, sums in self._cumulative.items():
            chosen = by_weight(sums[1:], sizes[label], rng)
            run = slice(edges[label], edges[label + 1])
            rows[run] = self.strata[label][chosen]
            weights[run] = 1 / (sums[chosen + 1] - sums[chosen])
        return records(source=rows, weight=weights), sizes

    def next_entries(self) -> np.ndarray:
        if self.epoch == 2 and not self._learnt and not self.before_draw:
            warnings.warn(
                "HardNegativeSampler has had no scores in two epochs, so it still draws uniformly. "
                "Add the RefreshSampler callback, or call update(scores).",
                stacklevel=2,
            )
        return super().next_entries()

    def logit_offset(self) -> Tensor:
        """Right only for a model whose loss used the weights of :meth:`wrap`."""
        if not self._wrapped:
            raise self._needs_calibration(
                "draws by score, and wrap() has not passed on its weights"
            )
        return ClassSampler.logit_offset(self)
