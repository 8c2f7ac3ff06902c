"""Fetch a whole batch at once, instead of row by row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, Dataset, SequentialSampler, Subset, TensorDataset

from imbtrain.devices import moved
from imbtrain.samplers.base import EpochSampler
from imbtrain.samplers.datasets import Interpolated, Weighted, with_weight
from imbtrain.samplers.indices import has_field, row_weights, source_rows

# Partial functions, unlike closures, can be pickled for a worker.
Fetch: TypeAlias = Callable[[np.ndarray], Any]


def batch_fetcher(dataset: Any) -> Fetch | None:
    """A function from a sampler's entries to the batch that default collation would make.

    None if the dataset can only be read a row at a time.
    """
    if hasattr(type(dataset), "fetch_batch"):
        return partial(_from_own_method, dataset)
    if _reads_like(dataset, TensorDataset):
        dense = all(isinstance(t, Tensor) and t.layout == torch.strided for t in dataset.tensors)
        return partial(_from_tensors, dataset.tensors) if dense else None
    if _reads_like(dataset, Subset) and (inner := batch_fetcher(dataset.dataset)):
        return partial(_from_subset, inner, _as_rows(dataset.indices, len(dataset.dataset)))
    if _reads_like(dataset, Interpolated) and (inner := batch_fetcher(dataset.dataset)):
        return partial(_with_blends, inner, dataset)
    if _reads_like(dataset, Weighted) and (inner := batch_fetcher(dataset.dataset)):
        return partial(_with_weights, inner)
    return None


def _reads_like(dataset: Any, kind: Any) -> bool:
    """False for a subclass that reads rows in its own way, to transform them say."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), method, None) is getattr(kind, method, None)
        for method in ("__getitem__", "__getitems__")
    )


def _as_rows(indices: Any, num_rows: int) -> np.ndarray:
    rows = np.asarray(indices, np.int64)
    return np.where(rows < 0, rows + num_rows, rows)


def _from_own_method(dataset: Any, entries: np.ndarray) -> Any:
    return dataset.fetch_batch(source_rows(entries))


def _from_tensors(tensors: tuple[Tensor, ...], entries: np.ndarray) -> list[Tensor]:
    rows = torch.from_numpy(source_rows(entries))
    return [t.index_select(0, rows if t.is_cpu else moved(rows, t.device)) for t in tensors]


def _from_subset(inner: Fetch, indices: np.ndarray, entries: np.ndarray) -> Any:
    return inner(indices[source_rows(entries)])


def _with_blends(inner: Fetch, dataset: Interpolated, entries: np.ndarray) -> Any:
    if not has_field(entries, "gap"):
        return inner(entries)
    gaps = torch.from_numpy(entries["gap"].copy())
    return dataset.mix(inner(entries), inner(entries["partner"].copy()), gaps)


def _with_weights(inner: Fetch, entries: np.ndarray) -> Any:
    return with_weight(inner(entries), torch.from_numpy(row_weights(entries)))


@dataclass
class WholeBatches(Dataset[Any]):
    """A dataset whose index is an array of entries, and whose item is their batch."""

    fetch: Fetch

    def __getitem__(self, entries: Any) -> Any:
        return self.fetch(entries)


@dataclass
class EntryBatches:
    """What ``batches`` yields, as arrays, and where it can without a Python object for each row."""

    batches: BatchSampler
    num_rows: int

    def __iter__(self) -> Iterator[np.ndarray]:
        sampler, size = self.batches.sampler, self.batches.batch_size
        if isinstance(sampler, EpochSampler):
            entries = sampler.next_entries()
        elif type(sampler) is SequentialSampler:
            entries = np.arange(len(sampler))
        elif isinstance(sampler, np.ndarray):
            entries = _as_rows(sampler, self.num_rows)
        else:
            yield from (_as_rows(batch, self.num_rows) for batch in self.batches)
            return
        stop = len(entries) - size + 1 if self.batches.drop_last else len(entries)
        for start in range(0, stop, size):
            yield entries[start : start + size]
