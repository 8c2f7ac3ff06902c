"""Batches in which each member has rows from a sampler of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.batches import WeightedBatch
from imbtrain.samplers import EpochSampler
from imbtrain.samplers.datasets import Weighted
from imbtrain.samplers.fetching import batch_fetcher
from imbtrain.samplers.indices import has_field, records, source_rows
from imbtrain.training.loaders import training_dataset
from imbtrain.training.rows import Index, Rows

ROUND = 20  # steps in each of Lightning's epochs


class MemberDraws:
    """One member's rows: its sampler's epochs laid end to end.

    Args:
        sampler: Draws from ``pool``, whose rows it numbers from 0.
        pool: The rows that this member may train on.
        weights: Of each row of the pool in the loss.
    """

    def __init__(self, sampler: EpochSampler, pool: Index, weights: Tensor) -> None:
        self.sampler, self.pool, self.weights = sampler, pool, weights
        self._epoch, self._entries = -1, np.empty(0)

    def read(self, start: int, count: int) -> NDArray:
        """``count`` entries from ``start`` on, by their places among all rows and with weights."""
        first, skip = divmod(start, len(self.sampler))
        epochs = range(first, (start + count - 1) // len(self.sampler) + 1)
        parts = [self._draw(epoch) for epoch in epochs]
        parts[0] = parts[0][skip : skip + count]
        entries = np.concatenate(parts)[:count]
        source = source_rows(entries)
        fields = {"source": self.pool[source], "weight": self.weights.numpy()[source]}
        if has_field(entries, "gap"):
            fields |= {"partner": self.pool[entries["partner"]], "gap": entries["gap"]}
        return records(**fields)

    def _draw(self, epoch: int) -> NDArray:
        if epoch != self._epoch:
            self.sampler.seek(epoch)
            self._epoch, self._entries = epoch, self.sampler.next_entries()
        return self._entries


class MemberBatches:
    """Batches of ``(x, y, weights)``, ``(M, B, ...)``. A pass depends only on ``rounds`` so far."""

    def __init__(self, rows: Rows, draws: Sequence[MemberDraws], batch_size: int) -> None:
        self.rows, self.draws, self.batch_size = rows, draws, batch_size
        self.rounds = 0
        self._shape = rows.x.shape[1:] if rows.x.ndim > 2 else None
        flat = replace(rows, x=cast(Tensor, rows.x).flatten(1)) if self._shape else rows
        dataset = training_dataset(replace(flat, weights=None), draws[0].sampler, sparse=True)
        self._fetch: Any = batch_fetcher(Weighted(dataset))

    def log_mix(self) -> Tensor:
        """Each member's log class shares, ``(M, C)``. A class never drawn counts half a row."""
        drawn = torch.zeros(len(self.draws), self.rows.num_classes)
        for member, row in zip(self.draws, drawn, strict=True):
            counts = cast(Tensor, member.sampler.class_counts)
            row[: len(counts)] = counts
        return drawn.clamp_min(0.5).log().log_softmax(1)

    def __len__(self) -> int:
        return ROUND

    def __iter__(self) -> Iterator[WeightedBatch]:
        count, shape = ROUND * self.batch_size, (len(self.draws), ROUND, self.batch_size)
        start, self.rounds = self.rounds * count, self.rounds + 1
        entries = np.reshape([member.read(start, count) for member in self.draws], shape)
        for batch in map(self._fetch, entries.swapaxes(0, 1)):
            yield batch._replace(x=batch.x.unflatten(2, self._shape)) if self._shape else batch
