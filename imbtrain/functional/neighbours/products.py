"""Searches that pick likely pairs by a matrix product, then measure those pairs in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from imbtrain.functional.neighbours.bounds import DistanceBounds, middle
from imbtrain.functional.neighbours.minima import shortlist
from imbtrain.functional.tensors import sparse
from imbtrain.functional.tensors.memory import BLOCK, TILE, blocks
from imbtrain.functional.tensors.tables import take

# Distances whose squares differ by less than this share count as tied.
_TIE = 1e-9


def search_float32(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Measure the pairs that the bounds leave. Queries that they give up on stay at infinity."""
    distances, indices = nothing_found(query, k)
    # Tiles fold furthest if a power of two divides their width.
    bounds = DistanceBounds(reference, multiple=min(512, 2 ** (len(reference) // 32).bit_length()))
    encoded = bounds.rows if query is reference else bounds.encode(query)
    if bounds.holds_for(encoded):
        for block in blocks(len(query), 4096, work=len(query) * bounds.rows.numel()):
            pairs = shortlist(bounds, encoded[block], k)
            distances[block], indices[block] = _nearest_of_pairs(query[block], reference, *pairs, k)
    return distances, indices


def search_float64(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Measure the rows of least lower bound, then all others that could still be nearer."""
    distances, indices = nothing_found(query, k)
    for block, lower in _lower_bounds(query, reference):
        own = torch.arange(len(lower), device=query.device)
        some = take(query, own + block.start)
        least, likely = lower.topk(min(k + 1, len(reference)), largest=False)
        owner, row = own.repeat_interleave(k), likely[:, :k].flatten()
        found = _nearest_of_pairs(some, reference, owner, row, k)
        limit = found[0][:, -1:].square() * (1 - _TIE)
        if (least[:, k:].clamp(min=0) < limit).any():
            possible = (lower.clamp(min=0) < limit).scatter_(1, likely[:, :k], True)
            owner, row = possible.nonzero(as_tuple=True)
            found = _nearest_of_pairs(some, reference, owner, row, k)
        distances[block], indices[block] = found
    return distances, indices


def _lower_bounds(query: Tensor, reference: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of queries, and float64 lower bounds on their squared distances, ``(Q, N)``."""
    if reference.is_sparse:
        query, reference = query.double(), reference.double()
        left, right = sparse.to_scipy(query), sparse.to_scipy(reference).T.tocsr()
    else:
        centre = middle(reference).double()
        query, reference = query - centre, reference - centre
    # Shrinking the norms by the greatest rounding error turns estimates into lower bounds.
    shrink = 1 - (query.shape[1] + 8) * torch.finfo(torch.float64).eps
    query_norms, norms = (_squared_norms(rows) * shrink for rows in (query, reference))
    work = 4 * len(query) * len(reference) * min(query.shape[1] + 64, 1024)
    for block in blocks(len(query), max(TILE // 2 // len(reference), 16), work):
        if reference.is_sparse:
            products = torch.from_numpy((left[block] @ right).toarray()).to(query.device)
        else:
            products = query[block] @ reference.T
        yield block, products.mul_(-2).add_(norms).add_(query_norms[block, None])


def _nearest_of_pairs(
    query: Tensor, reference: Tensor, owner: Tensor, row: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Each query's ``k`` nearest among the pairs ``query[owner]``, ``reference[row]``."""
    owner, order = owner.sort(stable=True)
    row = row[order]
    counts = owner.bincount(minlength=len(query))
    slot = torch.arange(len(owner), device=owner.device) - (counts.cumsum(0) - counts)[owner]
    distances, indices = nothing_found(query, max(k, int(counts.max())))
    indices[owner, slot] = row
    query = query.double()
    squares = distances.new_empty(len(owner))
    for part in blocks(len(owner), 2**15 if query.is_sparse else BLOCK // query.shape[1]):
        steps = take(query, owner[part]).sub_(take(reference, row[part]).double())
        squares[part] = _squared_norms(steps)
    distances[owner, slot] = squares.sqrt_()
    distances, order = distances.topk(k, largest=False)
    return distances, indices.gather(1, order)


def _squared_norms(rows: Tensor) -> Tensor:
    if rows.is_sparse:
        return sparse.squared_norms(rows.coalesce())
    return torch.linalg.vector_norm(rows, dim=1).square_()


def nothing_found(query: Tensor, k: int) -> tuple[Tensor, Tensor]:
    distances = torch.full((len(query), k), torch.inf, dtype=torch.float64, device=query.device)
    return distances, torch.zeros_like(distances, dtype=torch.int64)
