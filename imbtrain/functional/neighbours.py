"""Exact nearest neighbours."""

import math
import warnings

import torch
from scipy.spatial import KDTree
from torch import Tensor

from imbtrain.checks import TensorLike, check_count
from imbtrain.functional.minima import shortlist
from imbtrain.functional.screen import Screen, middle
from imbtrain.functional.tables import BLOCK, TILE, as_points, as_table, blocks, rows_where, take

# Distances whose squares differ by less than this share count as tied.
_TIE = 1e-9


def knn(
    query: TensorLike, reference: TensorLike | None = None, k: int = 5
) -> tuple[Tensor, Tensor]:
    """Each query row's ``k`` nearest reference rows, by Euclidean distance.

    The result equals that of a float64 brute-force search up to ties. No gradient flows through it.

    Args:
        query: Rows, ``(Q, ...)``, dense or sparse.
        reference: Rows to search, ``(N, ...)``. The default is the other rows of ``query``.
        k: Neighbours to find.

    Returns:
        Distances and indices, both ``(Q, k)``, nearest first.

    Example:
        >>> distances, indices = knn(torch.tensor([[0.0], [1.0], [5.0]]), k=1)
        >>> distances.tolist(), indices.tolist()
        ([[1.0], [1.0], [4.0]], [[1], [0], [1]])
    """
    k = check_count(k, "k")
    table = as_table(query, "query")
    searched = table if reference is None else as_table(reference, "reference")
    if searched.shape[1:] != table.shape[1:] or searched.device != table.device:
        raise ValueError(
            f"query is {tuple(table.shape)} on {table.device}, but reference is "
            f"{tuple(searched.shape)} on {searched.device}. Pass like rows on one device."
        )
    available = max(len(searched) - (reference is None), 0)
    if k > available:
        raise ValueError(f"k={k} is more than the {available} rows to choose from. Lower k.")
    points = as_points(table)
    if reference is None:
        distances, indices = nearest_others(points, None, k)
    else:
        distances, indices = nearest(points, as_points(searched), k)
    return distances.to(torch.promote_types(points.dtype, searched.dtype)), indices


def usable_k(k: int, available: int, name: str = "k") -> int:
    """``k``, or with a warning the smaller number that is ``available``."""
    if check_count(k, name) > available:
        warnings.warn(
            f"{name}={k} is more than the {available} rows to choose from. Using {available}.",
            stacklevel=3,
        )
    return min(k, available)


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
        return _nothing_found(query, k)
    if query.is_sparse != reference.is_sparse:
        query, reference = query.to_sparse(), reference.to_sparse()
    scale, query, reference = in_safe_range(query, reference)
    pairs, features = len(query) * len(reference), query.shape[1]
    if query.is_sparse:
        distances, indices = _search_float64(query, reference, k)
    elif pairs * features <= 2**19:
        distances, indices = _search_directly(query, reference, k)
    elif pairs <= 2**16:
        distances, indices = _search_float64(query, reference, k)
    elif suits_tree(query, len(reference)):
        distances, indices = _search_tree(query, reference, k)
    else:
        distances, indices = _search_float32(query, reference, k)
        crowded = rows_where(distances[:, -1].isinf())
        if len(crowded):
            search = _search_tree if query.is_cpu and features <= 16 else _search_float64
            distances[crowded], indices[crowded] = search(take(query, crowded), reference, k)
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


def _search_directly(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return exact_distances(query, reference).topk(k, largest=False)


def suits_tree(query: Tensor, rows: int) -> bool:
    """Whether a k-d tree should beat a product with ``rows`` rows, by rough costs in microseconds."""
    queries, features = query.shape
    if features > 12 or not query.is_cpu:
        return False
    return 0.2 * rows + queries * 0.2 * 1.55**features < queries * (1.5 + 2.5e-4 * rows)


def _search_tree(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    tree = KDTree(reference.numpy(), leafsize=64, balanced_tree=False)
    distances, indices = _nothing_found(query, k)
    # Queries in the tree's own order keep visiting the leaves that are in the cache.
    order = torch.from_numpy(tree.indices) if query is reference else torch.arange(len(query))
    for block in blocks(len(query), 2**16, work=len(query) * 2**20):
        rows = order[block]
        found = tree.query(
            take(query, rows).numpy(), range(1, k + 1), workers=torch.get_num_threads()
        )
        distances[rows], indices[rows] = map(torch.from_numpy, found)
    return distances, indices


def _search_float32(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Measure only the pairs that pass the screen. Queries that it gives up on stay at infinity."""
    distances, indices = _nothing_found(query, k)
    # Tiles fold furthest if a power of two divides their width.
    screen = Screen(reference, multiple=min(512, 2 ** (len(reference) // 32).bit_length()))
    encoded = screen.rows if query is reference else screen.encode(query)
    if screen.holds_for(encoded):
        for block in blocks(len(query), 4096, work=len(query) * screen.rows.numel()):
            pairs = shortlist(screen, encoded[block], k)
            distances[block], indices[block] = _nearest_of_pairs(query[block], reference, *pairs, k)
    return distances, indices


def _search_float64(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Measure the rows of least lower bound, then all others that could still be nearer."""
    distances, indices = _nothing_found(query, k)
    centre = None if reference.is_sparse else middle(reference).double()
    rows = reference.double() if centre is None else reference - centre
    # Shrinking the norms by the greatest rounding error turns estimates into lower bounds.
    shrink = 1 - (query.shape[1] + 8) * torch.finfo(torch.float64).eps
    norms = _squared_norms(rows) * shrink
    work = 4 * len(query) * len(reference) * min(query.shape[1] + 64, 1024)
    for block in blocks(len(query), TILE // 2 // max(reference.shape), work):
        own = torch.arange(block.stop - block.start, device=query.device)
        some = take(query, own + block.start)
        probes = some.to_dense().double() if centre is None else some - centre
        lower = torch.addmm(
            _squared_norms(probes) * shrink + norms[:, None], rows, probes.T, alpha=-2
        ).T
        least, likely = lower.topk(min(k + 1, len(reference)), largest=False)
        found = _nearest_of_pairs(
            some, reference, own.repeat_interleave(k), likely[:, :k].flatten(), k
        )
        limit = found[0][:, -1:].square() * (1 - _TIE)
        if (least[:, k:].clamp(min=0) < limit).any():
            possible = (lower.clamp(min=0) < limit).scatter_(1, likely[:, :k], True)
            found = _nearest_of_pairs(some, reference, *possible.nonzero(as_tuple=True), k)
        distances[block], indices[block] = found
    return distances, indices


def _nearest_of_pairs(
    query: Tensor, reference: Tensor, owner: Tensor, row: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Each query's ``k`` nearest among the pairs ``query[owner]``, ``reference[row]``."""
    owner, order = owner.sort(stable=True)
    row = row[order]
    counts = owner.bincount(minlength=len(query))
    slot = torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[owner]
    distances, indices = _nothing_found(query, max(k, int(counts.max())))
    indices[owner, slot] = row
    query = query.double()
    squares = distances.new_empty(len(owner))
    for part in blocks(len(owner), 2**15 if query.is_sparse else BLOCK // query.shape[1]):
        steps = query.index_select(0, owner[part]).sub_(
            reference.index_select(0, row[part]).double()
        )
        squares[part] = _squared_norms(steps)
    distances[owner, slot] = squares.sqrt_()
    distances, order = distances.topk(k, largest=False)
    return distances, indices.gather(1, order)


def _squared_norms(rows: Tensor) -> Tensor:
    if not rows.is_sparse:
        return torch.linalg.vector_norm(rows, dim=1).square_()
    rows = rows.coalesce()
    return rows.values().new_zeros(len(rows)).index_add_(0, rows.indices()[0], rows.values() ** 2)


def _nothing_found(query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    distances = torch.full((len(query), k), torch.inf, dtype=torch.float64, device=query.device)
    return distances, torch.zeros_like(distances, dtype=torch.int64)
