"""Methods that cut the common classes to a given size."""

import warnings
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, check_choice, check_count
from imbtrain.devices import cpu_fallback
from imbtrain.docstrings import fill_args
from imbtrain.functional.clusters import assign_clusters, cluster_quotas, k_means
from imbtrain.functional.neighbours.exact import nearest
from imbtrain.functional.neighbours.knn import usable_k
from imbtrain.functional.neighbours.ranking import MeanDistance
from imbtrain.functional.resampling.resampled import Resampled, keep_rows
from imbtrain.functional.tensors.tables import (
    as_labelled,
    as_points,
    rarest_class,
    rows_where,
    take,
)
from imbtrain.quotas import undersampled_counts
from imbtrain.seeding import resolve_generator


@cpu_fallback()
def random_undersample(
    x: TensorLike,
    y: TensorLike,
    *,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    """Keep a random part of each common class.

    Args:
        x: Rows, ``(N, ...)``, or a sparse matrix.
        y: Class indices, ``(N,)``.
        ratio: Cut each class to at most the smallest divided by this. The default is 1.
        counts: Instead of ``ratio``, the exact size of each class named.
        generator: The source of randomness.

    Example:
        >>> random_undersample(torch.arange(6.0), [0, 0, 0, 0, 0, 1], ratio=0.5).y
        tensor([0, 0, 1])
    """
    x, y = as_labelled(x, y)
    generator = resolve_generator(generator, x.device)
    cuts, keep = _plan(y, ratio, counts)
    for rows, quota in cuts:
        keep[_draw(rows, quota, generator)] = True
    return keep_rows(x, y, keep)


@fill_args(random_undersample)
@cpu_fallback()
def cluster_undersample(
    x: TensorLike,
    y: TensorLike,
    *,
    clusters: int = 3,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    """Keep random common rows, most of them from the clusters that hold few rare rows.

    k-means runs on all rows, with each feature scaled to unit variance. A class's quota is shared
    among the ``clusters`` in proportion to ``common / (rare + 1)``, where ``rare`` counts the
    smallest class.

    Args:
        clusters: How many clusters k-means finds.

    Reference:
        Yen and Lee (2009), Cluster-based under-sampling approaches for imbalanced data
        distributions, Expert Systems with Applications 36.

    Example:
        >>> x, y = torch.tensor([0.0] * 8 + [9.0] * 11), [0] * 16 + [1] * 3
        >>> cluster_undersample(x, y, clusters=2, counts={0: 5}).x[:5]  # the rare rows are at 9
        tensor([0., 0., 0., 0., 9.])
    """
    x, y = as_labelled(x, y)
    generator = resolve_generator(generator, x.device)
    cuts, keep = _plan(y, ratio, counts)
    assignment = assign_clusters(x, clusters, generator)
    rare = assignment[y == rarest_class(y)].bincount(minlength=clusters)
    for rows, quota in cuts:
        homes = assignment[rows]
        sizes = homes.bincount(minlength=clusters)
        members = rows[homes.argsort(stable=True)].split(sizes.tolist())
        for part, share in zip(members, cluster_quotas(sizes, rare, quota).tolist(), strict=True):
            keep[_draw(part, share, generator)] = True
    return keep_rows(x, y, keep)


@fill_args(random_undersample)
@cpu_fallback(nondeterministic=True)
def near_miss(
    x: TensorLike,
    y: TensorLike,
    *,
    version: Literal[1, 2, 3] = 1,
    k: int = 3,
    m: int = 3,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
) -> Resampled:
    """Keep common rows by their mean distance to ``k`` rows of the smallest class.

    Args:
        x: Dense rows, ``(N, ...)``.
        version: 1 keeps the rows closest to their ``k`` nearest rare rows, and 2 those closest to
            their ``k`` farthest. 3 shortlists each rare row's ``m`` nearest common rows and keeps
            the farthest of them from their ``k`` nearest rare rows. If the shortlist is too short,
            it warns and fills up as version 1 does.
        k: Rare rows to take the mean distance to.
        m: For version 3, the common rows that each rare row puts on the shortlist.

    Reference:
        Mani and Zhang (2003), kNN Approach to Unbalanced Data Distributions: A Case Study involving
        Information Extraction, ICML Workshop on Learning from Imbalanced Data Sets.

    Example:
        >>> near_miss(torch.tensor([0.0, 8.0, 3.0, 9.0]), [0, 0, 0, 1], k=1).x
        tensor([8., 9.])
    """
    check_choice(version, "version", (1, 2, 3))
    m = check_count(m, "m")
    x, y = as_labelled(x, y, allow_sparse=False)
    cuts, keep = _plan(y, ratio, counts)
    points = as_points(x)
    rare = take(points, rows_where(y == rarest_class(y)))
    distance = MeanDistance(points, rare, usable_k(k, len(rare)), to_farthest=version == 2)
    missing = 0
    for rows, quota in cuts:
        if version == 3:
            shortlist = rows[nearest(rare, take(points, rows), min(m, len(rows)))[1].unique()]
            keep[distance.select(shortlist, min(quota, len(shortlist)), largest=True)] = True
            rows, quota = rows[~keep[rows]], max(quota - len(shortlist), 0)
            missing += quota
        keep[distance.select(rows, quota)] = True
    if missing:
        warnings.warn(
            f"With m={m}, the shortlist is {missing} rows short. Filling up with the rows nearest "
            "to the rare class.",
            stacklevel=3,
        )
    return keep_rows(x, y, keep)


@fill_args(near_miss, random_undersample)
@cpu_fallback(nondeterministic=True)
def distance_undersample(
    x: TensorLike,
    y: TensorLike,
    *,
    keep: Literal["nearest", "farthest"] = "nearest",
    by: Literal["row", "cluster"] = "row",
    to: Literal["row", "cluster"] = "row",
    k: int = 1,
    clusters: int = 8,
    rare_clusters: int = 3,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    """Keep the common rows that are nearest to, or farthest from, the smallest class.

    Args:
        keep: Which end of the ranking to keep.
        by: Rank each common ``"row"``, or each k-means ``"cluster"`` by its centroid. Clusters are
            kept whole, except for the last, whose rows are ranked to meet the quota exactly.
        to: Measure to the rare class's rows, or to the centroids of its clusters.
        k: The distance is the mean over this many of the nearest of those.
        clusters: Clusters in each common class, with ``by="cluster"``.
        rare_clusters: Clusters in the rare class, with ``to="cluster"``.

    Example:
        >>> x = torch.tensor([0.0, 8.0, 3.0, 9.0])
        >>> distance_undersample(x, [0, 0, 0, 1], keep="farthest").x
        tensor([0., 9.])
    """
    check_choice(keep, "keep", ("nearest", "farthest"))
    check_choice(by, "by", ("row", "cluster"))
    check_choice(to, "to", ("row", "cluster"))
    x, y = as_labelled(x, y, allow_sparse=False)
    generator = resolve_generator(generator, x.device)
    cuts, kept = _plan(y, ratio, counts)
    points, largest = as_points(x), keep == "farthest"
    targets = take(points, rows_where(y == rarest_class(y)))
    if to == "cluster":
        count = usable_k(rare_clusters, len(targets), "rare_clusters")
        targets = k_means(targets, count, generator)[1]
    k = usable_k(k, len(targets))
    distance = MeanDistance(points, targets, k)
    for rows, quota in cuts:
        if by == "cluster":
            homes, centroids = k_means(take(points, rows), clusters, generator)
            order = nearest(centroids, targets, k)[0].mean(1).argsort(descending=largest)
            whole = homes.bincount(minlength=len(order))[order].cumsum(0) <= quota
            in_whole = torch.isin(homes, order[whole])
            kept[rows[in_whole]] = True
            rows, quota = rows[homes == order[~whole][0]], quota - int(in_whole.sum())
        kept[distance.select(rows, quota, largest=largest)] = True
    return keep_rows(x, y, kept)


def _plan(
    y: Tensor, ratio: float | None, counts: Mapping[int, int] | None
) -> tuple[list[tuple[Tensor, int]], Tensor]:
    """The rows and quota of each class that shrinks, and a mask of the other classes' rows."""
    sizes = y.bincount()
    quotas = undersampled_counts(sizes, ratio, counts)
    shrinking = rows_where(quotas < sizes).tolist()
    cuts = [(rows_where(y == label), int(quotas[label])) for label in shrinking]
    return cuts, (quotas == sizes).index_select(0, y)


def _draw(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    order = torch.randperm(len(rows), generator=generator, device=generator.device)
    return rows[order[:count].to(rows.device)]
