"""Choose the quickest exact search for the shapes and the data at hand."""

import math

import torch
from scipy.spatial import KDTree
from torch import Tensor

from imbtrain.functional.neighbours.products import nothing_found, search_float32, search_float64
from imbtrain.functional.tensors.memory import blocks
from imbtrain.functional.tensors.tables import rows_where, take

_TREE_FEATURES = 16


def nearest_others(points: Tensor, rows: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """:func:`nearest` for some ``rows`` of ``points`` (None is all), each leaving itself out."""
    distances, indices = nearest(points if rows is None else take(points, rows), points, k + 1)
    own = torch.arange(len(points), device=points.device) if rows is None else rows
    # A row that has copies need not come first in its own list, nor appear at all.
    past_itself = (indices[:, :k] == own[:, None]).cumsum(1) > 0
    return distances[:, 1:], torch.where(past_itself, indices[:, 1:], indices[:, :k])


def nearest(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """:func:`knn` for checked matrices from ``as_points``, with float64 distances."""
    if not len(query):
        return nothing_found(query, k)
    if query.is_sparse != reference.is_sparse:
        query, reference = query.to_sparse(), reference.to_sparse()
    scale, query, reference = in_safe_range(query, reference)
    pairs, features = len(query) * len(reference), query.shape[1]
    if query.is_sparse:
        distances, indices = search_float64(query, reference, k)
    elif pairs * features <= 2**19:
        distances, indices = exact_distances(query, reference).topk(k, largest=False)
    elif pairs <= 2**16:
        distances, indices = search_float64(query, reference, k)
    elif suits_tree(query, reference, rival=2.5 + 3e-4 * len(reference)):
        distances, indices = _search_tree(query, reference, k)
    else:
        distances, indices = search_float32(query, reference, k)
        crowded = rows_where(distances[:, -1].isinf())
        if len(crowded):
            narrow = query.is_cpu and features <= _TREE_FEATURES
            search = _search_tree if narrow else search_float64
            # Crowds are often copies of one row, which need only one search.
            distinct, copy_of = take(query, crowded).unique(dim=0, return_inverse=True)
            found = search(distinct, reference, k)
            distances[crowded], indices[crowded] = found[0][copy_of], found[1][copy_of]
    return distances / scale, indices


def in_safe_range(query: Tensor, reference: Tensor) -> tuple[float, Tensor, Tensor]:
    """A scale, and both tables times it, such that squares neither overflow nor vanish."""
    if query.dtype == reference.dtype == torch.float32:
        return 1.0, query, reference
    query, reference = query.double(), reference.double()
    entries = [table.values() if table.is_sparse else table for table in (query, reference)]
    bounds = [abs(float(bound)) for part in entries if part.numel() for bound in part.aminmax()]
    exponent = math.frexp(max(bounds, default=0))[1]
    if -100 < exponent < 480:
        return 1.0, query, reference
    scale = 2.0 ** min(480 - exponent, 1000)
    return scale, query * scale, reference * scale


def exact_distances(query: Tensor, reference: Tensor) -> Tensor:
    """All distances, ``(Q, N)``, in float64 and free of a matrix product's cancellation."""
    mode = "donot_use_mm_for_euclid_dist"
    return torch.cdist(query.double(), reference.double(), compute_mode=mode)


def suits_tree(query: Tensor, reference: Tensor, rival: float) -> bool:
    """Whether a k-d tree should beat a search that takes about ``rival`` microseconds a query.

    A model decides and not a clock, so that ties fall the same way on every run.
    """
    if not query.is_cpu or query.shape[1] > _TREE_FEATURES:
        return False
    after_building = rival - 0.2 * len(reference) / len(query)
    if _tree_cost(torch.tensor(query.shape[1])) < after_building:
        return True
    if after_building * len(query) < 30_000 or len(reference) < 1000:
        return False
    # Rows often span fewer dimensions than they have features, which is worth a look on a long job.
    # In n dimensions, four times the neighbours lie within 4 ** (1 / n) times the distance.
    radii = search_float64(query[:: len(query) // 24 + 1], reference, 32)[0]
    spanned = (math.log(4) / (radii[:, 31] / radii[:, 7]).log()).nan_to_num(0)
    # In many dimensions a query visits a share of the tree, and a large one outgrows the cache.
    growth = max(len(reference) / 20_000, 1) ** 0.6
    cost = _tree_cost((spanned + 1).clamp(max=query.shape[1])).mean() * growth
    return bool(cost < after_building)


def _tree_cost(dimensions: Tensor) -> Tensor:
    """Rough microseconds a query, for rows that span so many ``dimensions``."""
    return 0.15 * 1.55**dimensions


def _search_tree(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    tree = KDTree(reference.numpy(), leafsize=64, balanced_tree=False)
    distances, indices = nothing_found(query, k)
    # Queries in the tree's own order keep visiting the leaves that are in the cache.
    order = torch.from_numpy(tree.indices) if query is reference else torch.arange(len(query))
    for block in blocks(len(query), 2**16, work=len(query) * 2**20):
        rows = order[block]
        points = take(query, rows).numpy()
        found = tree.query(points, range(1, k + 1), workers=torch.get_num_threads())
        distances[rows], indices[rows] = map(torch.from_numpy, found)
    return distances, indices
