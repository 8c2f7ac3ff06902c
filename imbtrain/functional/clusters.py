"""k-means clusters, and how a class's quota is shared among them."""

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_tensor
from imbtrain.functional.neighbours import knn


def assign_clusters(x: TensorLike, clusters: int, generator: torch.Generator) -> Tensor:
    """Each row's k-means cluster, ``(N,)``, with every feature scaled to unit variance."""
    rows = as_tensor(x, "x").detach().flatten(1).float()
    rows = rows / rows.std(0).clamp(min=1e-12)
    centres = rows[torch.randperm(len(rows), generator=generator)[:clusters]]
    for _ in range(20):
        nearest = knn(rows, centres, 1)[1][:, 0]
        sums = torch.zeros_like(centres).index_add_(0, nearest, rows)
        centres = sums / nearest.bincount(minlength=len(centres)).clamp(min=1)[:, None]
    return nearest


def cluster_quotas(common: Tensor, rare: Tensor, total: int) -> Tensor:
    """Share ``total`` rows among clusters in proportion to ``common / (rare + 1)``.

    A cluster that cannot fill its part passes the rest on to the others.

    Args:
        common: Rows of the class to cut in each cluster, ``(K,)``.
        rare: Rows of the rare class in each cluster, ``(K,)``.
        total: Rows to keep, at most ``common.sum()``.

    Example:
        >>> cluster_quotas(torch.tensor([10, 90, 100]), torch.tensor([0, 8, 19]), 40)
        tensor([10, 20, 10])
    """
    weights = common.double() / (rare + 1)
    # As the rows per unit of weight rise, a cluster is full when they reach its rare + 1.
    order = rare.argsort()
    in_full_clusters = common[order].cumsum(0) - common[order]
    open_weight = weights[order].flip(0).cumsum(0).flip(0)
    level = ((total - in_full_clusters) / open_weight).nan_to_num(0.0, 0.0, 0.0).max()
    shares = torch.minimum(level * weights, common)
    quotas = shares.long()
    rank = (shares - quotas).argsort(descending=True, stable=True).argsort()
    return quotas + (rank < total - quotas.sum())
