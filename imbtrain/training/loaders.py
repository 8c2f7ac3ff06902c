"""From rows and a sampler to batches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from imbtrain.batches import NamedBatch, named_batch
from imbtrain.samplers import (
    BalancedStream,
    DataLoader,
    HardNegativeSampler,
    Interpolated,
    SMOTESampler,
)
from imbtrain.training.rows import SCORING_ROWS, Index, Rows, chunk_rows, take


class RowDataset(Dataset[NamedBatch]):
    """``x``, ``y``, any ``weights`` and, if asked for, the rows' own ``costs``.

    Sparse rows are made dense a batch at a time, unless ``sparse`` is set.
    """

    def __init__(
        self, rows: Rows, weights: Tensor | None, costs: bool = False, sparse: bool = False
    ) -> None:
        self.x, self.sparse, self.fields = rows.x, sparse, {"y": rows.y}
        if weights is not None:
            self.fields["weights"] = weights.float()  # MPS has no float64
        if costs and rows.costs is not None and rows.costs.per_example:
            self.fields["costs"] = rows.costs.by_action.float()

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, row: int) -> NamedBatch:
        batch: Any = self.fetch_batch(np.array([row]))
        return batch._make(field[0] for field in batch)

    def fetch_batch(self, rows: Index) -> NamedBatch:
        x = take(self.x, rows)
        fields = {name: take(values, rows) for name, values in self.fields.items()}
        return named_batch(x=x if self.sparse else x.to_dense(), **fields)


def training_dataset(rows: Rows, sampler: Any, costs: bool = False, sparse: bool = False) -> Any:
    """``rows`` as a dataset that can serve all that ``sampler`` names: blends and weights too."""
    blends = isinstance(sampler, SMOTESampler)
    weights = None if rows.weights is None else rows.within_class()
    dataset: Any = RowDataset(rows, weights, costs, sparse and not blends)
    if blends:  # a fraction in a flag would mark a row as rare
        dataset, sampler = Interpolated(dataset, discrete=rows.flags), sampler.undersampler
    return sampler.wrap(dataset) if isinstance(sampler, HardNegativeSampler) else dataset


def training_loader(
    rows: Rows, sampler: Any, batch_size: int, num_workers: int = 0, costs: bool = False
) -> DataLoader:
    """Shuffled batches of ``rows``, or those that ``sampler`` draws. A stream brings its own."""
    if isinstance(sampler, BalancedStream):
        return DataLoader(sampler, None, num_workers=num_workers)
    if not isinstance(sampler, torch.utils.data.Sampler | None):
        raise ValueError(
            f"sampler gave a {type(sampler).__name__}, which is not a sampler. "
            "A function such as smote goes under resampler."
        )
    dataset = training_dataset(rows, sampler, costs)
    drawn: Any = dataset if sampler is None else sampler
    # Batch norm cannot train on a last batch of one row.
    lone = len(drawn) % batch_size == 1
    return DataLoader(
        dataset, batch_size, sampler is None, sampler, num_workers=num_workers, drop_last=lone
    )


def scoring_loader(rows: Rows, costs: bool = False) -> DataLoader:
    """Large batches of ``rows`` in order, with their real-life weights."""
    return DataLoader(RowDataset(rows, rows.weights, costs), chunk_rows(rows.x, SCORING_ROWS))
