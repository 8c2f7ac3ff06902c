"""k-means clusters, and how a class's quota is shared among them."""

import torch
from torch import Tensor

from imbtrain.checks import TensorLike
from imbtrain.devices import cpu_fallback
from imbtrain.functional.neighbours.knn import usable_k
from imbtrain.functional.tensors import sparse
from imbtrain.functional.tensors.tables import as_points, as_table


@cpu_fallback()
def assign_clusters(x: TensorLike, clusters: int, generator: torch.Generator) -> Tensor:
    """Each row's k-means cluster, ``(N,)``, with every feature scaled to unit variance."""
    return k_means(as_points(as_table(x, "x")), clusters, generator, scale=True)[0]


def k_means(
    points: Tensor, clusters: int, generator: torch.Generator, scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Each row's cluster and the clusters' centroids, found on the CPU."""
    # Importing scikit-learn takes a second, which the other resamplers need not pay.
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import StandardScaler

    rows = sparse.to_scipy(points) if points.is_sparse else points.cpu().numpy()
    if scale:
        rows = StandardScaler(with_mean=False).fit_transform(rows)
    seed = int(torch.randint(2**31, (), generator=generator, device=generator.device))
    model = KMeans(usable_k(clusters, len(points), "clusters"), random_state=seed).fit(rows)
    assignment = torch.as_tensor(model.labels_, dtype=torch.int64, device=points.device)
    return assignment, torch.as_tensor(model.cluster_centers_, device=points.device)


@cpu_fallback(nondeterministic=True)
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
