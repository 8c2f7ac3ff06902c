"""Undersample each class cluster by cluster."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import TensorLike, check_count
from imbtrain.docstrings import fill_args
from imbtrain.functional.clusters import assign_clusters, cluster_quotas
from imbtrain.quotas import undersampled_counts
from imbtrain.samplers.adaptive import AdaptiveSampler
from imbtrain.samplers.by_class import UnderSampler
from imbtrain.samplers.draws import Groups, shuffle_runs
from imbtrain.samplers.strata import Strata
from imbtrain.seeding import derive_seed


@fill_args(UnderSampler)
class ClusterSampler(AdaptiveSampler):
    """The quotas of :func:`~imbtrain.functional.cluster_undersample`, filled afresh each epoch.

    Most common rows come from the clusters that hold few rare rows.

    Args:
        features: What k-means groups the rows by, ``(N, ...)``.
        clusters: How many clusters it finds.

    Example:
        >>> x, y = torch.tensor([0.0] * 8 + [9.0] * 11), [0] * 16 + [1] * 3
        >>> rows = sorted(ClusterSampler(x, y, counts={0: 5}, clusters=2))
        >>> x[rows[:5]]  # the rare rows are at 9
        tensor([0., 0., 0., 0., 9.])
    """

    def __init__(
        self,
        features: TensorLike,
        labels: TensorLike,
        ratio: float | None = None,
        *,
        counts: Mapping[int, int] | None = None,
        clusters: int = 3,
        rows: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        strata = Strata(labels, rows)
        quotas = strata.quotas(undersampled_counts, ratio, counts)
        super().__init__(strata, quotas, seed, num_replicas, rank)
        self.clusters = check_count(clusters, "clusters")
        self.needed_rows = strata.rows
        self.update(features)

    def learn(self, values: Tensor) -> None:
        # A fixed seed, since ranks must find the same clusters before they can agree on theirs.
        homes = assign_clusters(values, self.clusters, torch.Generator().manual_seed(0))
        self._adopt({"clusters": homes.to("cpu", torch.int32)})

    def _adopt(self, learnt: dict[str, Tensor]) -> None:
        super()._adopt(learnt)
        sizes, width = self.strata.sizes, self.clusters
        cell = np.repeat(np.arange(len(sizes)) * width, sizes) + learnt["clusters"].cpu().numpy()
        self._cells = Groups(cell, len(sizes) * width, self.needed_rows)
        table = torch.from_numpy(self._cells.sizes).view(-1, width)
        rare = table[np.where(sizes > 0, self.strata.frequencies(sizes), np.inf).argmin()]
        shares = [
            cluster_quotas(held, rare, quota) if quota < held.sum() else held
            for held, quota in zip(table, self.quotas.tolist(), strict=True)
        ]
        self._cell_quotas = torch.cat(shares).numpy()

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(derive_seed(seed, epoch))
        rows = self._cells.cycle(self._cell_quotas, epoch, seed, rng)
        return shuffle_runs(rows, self.quotas, rng), self.quotas
