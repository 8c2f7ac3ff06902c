"""Exact nearest neighbours."""

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_tensor


def knn(
    query: TensorLike, reference: TensorLike | None = None, k: int = 5
) -> tuple[Tensor, Tensor]:
    """Euclidean distances and indices of each query row's ``k`` nearest reference rows."""
    rows = as_tensor(query, "query").detach().flatten(1)
    others = rows if reference is None else as_tensor(reference, "reference").detach().flatten(1)
    wide = others.double()
    parts = []
    for start in range(0, len(rows), 256):
        distances = torch.cdist(rows[start : start + 256].double(), wide)
        if reference is None:
            distances.diagonal(start).fill_(torch.inf)
        parts.append(distances.topk(k, largest=False))
    distances, indices = (torch.cat(part) for part in zip(*parts, strict=True))
    return distances.to(torch.promote_types(rows.dtype, torch.float32)), indices
