"""Feed each member of a pack from a sampler of its own."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.ensembles.rows import Index, Rows, take
from imbtrain.functional.rules import blend
from imbtrain.samplers import EpochSampler

ROUND = 20  # steps in each of Lightning's epochs


class Feed:
    """One member's rows: its sampler's epochs laid end to end.

    Args:
        sampler: Draws from ``pool``, whose rows it numbers from 0.
        pool: The rows that this member may train on.
        weights: Of each row of the pool in the loss.
    """

    def __init__(self, sampler: EpochSampler, pool: Index, weights: Tensor) -> None:
        self.sampler, self.pool, self.weights = sampler, pool, weights
        self._epoch, self._entries = -1, np.empty(0)

    def read(self, start: int, count: int) -> tuple[NDArray, ...]:
        """The source row, partner row, gap and weight of ``count`` entries from ``start`` on."""
        first, skip = divmod(start, len(self.sampler))
        epochs = range(first, (start + count - 1) // len(self.sampler) + 1)
        parts = [self._draw(epoch) for epoch in epochs]
        parts[0] = parts[0][skip : skip + count]
        entries = np.concatenate(parts)[:count]
        if entries.dtype.names:
            source, partner, gap = (entries[name] for name in entries.dtype.names)
        else:
            source, partner, gap = entries, entries, np.zeros(count, np.float32)
        return self.pool[source], self.pool[partner], gap, self.weights.numpy()[source]

    def _draw(self, epoch: int) -> NDArray:
        if epoch != self._epoch:
            self.sampler.seek(epoch)
            self._epoch, self._entries = epoch, self.sampler.next_entries()
        return self._entries


class Batches:
    """Batches of ``(x, y, weights)``, ``(M, B, ...)``. A pass depends only on ``rounds`` so far."""

    def __init__(self, rows: Rows, feeds: Sequence[Feed], batch_size: int) -> None:
        self.rows, self.feeds, self.batch_size = rows, feeds, batch_size
        self.rounds = 0

    def log_mix(self) -> Tensor:
        """Each member's log class shares, ``(M, C)``. A class never drawn counts half a row."""
        drawn = torch.zeros(len(self.feeds), self.rows.num_classes)
        for feed, row in zip(self.feeds, drawn, strict=True):
            counts = cast(Tensor, feed.sampler.class_counts)
            row[: len(counts)] = counts
        return drawn.clamp_min(0.5).log().log_softmax(1)

    def __len__(self) -> int:
        return ROUND

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        count, shape = ROUND * self.batch_size, (len(self.feeds), ROUND, self.batch_size)
        start, self.rounds = self.rounds * count, self.rounds + 1
        read = zip(*(feed.read(start, count) for feed in self.feeds), strict=True)
        steps = (np.reshape(field, shape).swapaxes(0, 1).copy() for field in read)
        for source, partner, gap, weights in zip(*steps, strict=True):
            x = take(self.rows.x, source)
            if gap.any():
                ends, gaps = (
                    (x.to_dense(), take(self.rows.x, partner).to_dense()),
                    torch.from_numpy(gap),
                )
                x = blend(*ends, gaps)
                if (flags := self.rows.flags) is not None:  # a fraction would mark a row as rare
                    x = blend(*ends, gaps.round()).where(flags, x)
            yield x, torch.from_numpy(self.rows.y.numpy()[source]), torch.from_numpy(weights)
