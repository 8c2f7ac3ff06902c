"""Feed each member of a pack from a sampler of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from imbtrain.ensembles.rows import Index, Rows, take
from imbtrain.samplers import EpochSampler

ROUND = 20  # steps in each of Lightning's epochs


@dataclass
class Feed:
    """One member's rows: its sampler's epochs laid end to end.

    Args:
        sampler: Draws from ``pool``, whose rows it numbers from 0.
        pool: The rows that this member may train on.
        emphasis: A weight for each row of the pool. It counts within the row's class only, so
            that the mix of the classes stays the sampler's.
    """

    sampler: EpochSampler
    pool: Index
    emphasis: Tensor

    def __post_init__(self) -> None:
        self._epoch, self._entries = -1, np.empty(0)

    def read(self, start: int, count: int) -> np.ndarray:
        """``count`` entries, from the one at ``start`` on."""
        first, skip = divmod(start, len(self.sampler))
        epochs = range(first, (start + count - 1) // len(self.sampler) + 1)
        parts = [self._draw(epoch) for epoch in epochs]
        parts[0] = parts[0][skip : skip + count]
        return np.concatenate(parts)[:count]

    def _draw(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self.sampler.seek(epoch)
            self._epoch, self._entries = epoch, self.sampler.next_entries()
        return self._entries


class Batches:
    """One round of ``(x, y, weights)`` batches, ``(M, B, ...)``, that depends on ``round`` alone.

    Attributes:
        log_mix: Each member's log class shares in its batches, ``(M, C)``.
    """

    def __init__(self, rows: Rows, feeds: Sequence[Feed], batch_size: int) -> None:
        self.rows, self.feeds, self.batch_size = rows, feeds, batch_size
        self.round = 0
        self._scales, drawn = [], torch.zeros(len(feeds), rows.num_classes)
        for feed, counts in zip(feeds, drawn, strict=True):
            totals = rows.y[feed.pool].bincount(feed.emphasis, rows.num_classes)
            self._scales.append((rows.counts(feed.pool) / totals).nan_to_num(0, 0))
            assert feed.sampler.class_counts is not None
            counts[: len(feed.sampler.class_counts)] = feed.sampler.class_counts
        self.log_mix = drawn.clamp_min(0.5).log().log_softmax(1)

    def __len__(self) -> int:
        return ROUND

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        count = ROUND * self.batch_size
        rows, weights = [], []
        for feed, scale in zip(self.feeds, self._scales, strict=True):
            drawn = feed.read(self.round * count, count)
            rows.append(feed.pool[drawn])
            weights.append(feed.emphasis[drawn] * scale[self.rows.y[rows[-1]]])
        shape = (len(self.feeds), ROUND, self.batch_size)
        index, weight = np.reshape(rows, shape), torch.stack(weights).float().view(shape)
        labels = self.rows.y[torch.from_numpy(index)]
        for step in range(ROUND):
            yield take(self.rows.x, index[:, step]), labels[:, step], weight[:, step]
