"""Exact nearest neighbours."""

import warnings

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, check_count
from imbtrain.devices import cpu_fallback
from imbtrain.functional.neighbours.exact import nearest, nearest_others
from imbtrain.functional.tensors.tables import as_points, as_table


@cpu_fallback()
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
            stacklevel=4,
        )
    return min(k, available)
