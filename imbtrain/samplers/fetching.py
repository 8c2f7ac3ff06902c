"""Fetch a whole batch from in-memory tensors at once, instead of row by row."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

Fetch: TypeAlias = Callable[[np.ndarray], list[Tensor]]


def batch_fetcher(dataset: object) -> Fetch | None:
    """A function from a sampler's entries to the batch that default collation would make.

    None if the dataset is not plain tensors, or has a way of its own to read a row.
    """
    if _reads_like(dataset, TensorDataset):
        tensors = dataset.tensors

        def fetch(rows: np.ndarray) -> list[Tensor]:
            index = torch.from_numpy(rows)
            return [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]

        return fetch
    if _reads_like(dataset, Subset) and (inner := batch_fetcher(dataset.dataset)):
        indices = np.asarray(dataset.indices)
        return lambda rows: inner(indices[rows])
    return None


def _reads_like(dataset: object, kind: type) -> bool:
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), method, None) is getattr(kind, method, None)
        for method in ("__getitem__", "__getitems__")
    )
