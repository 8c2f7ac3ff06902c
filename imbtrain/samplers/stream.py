"""Undersample data that has no length, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from imbtrain.batches import LabelSource
from imbtrain.checks import check_count
from imbtrain.docstrings import fill_args
from imbtrain.launchers import outer_sharder
from imbtrain.quotas import checked_ratio, undersampled_counts
from imbtrain.samplers.by_class import UnderSampler
from imbtrain.samplers.draws import Groups, bounds, shuffle_runs, spread
from imbtrain.samplers.replicas import Replica, in_process_group
from imbtrain.samplers.stream_mix import MixCheck
from imbtrain.samplers.windows import Window, in_batches, windows_of_chunks, windows_of_rows
from imbtrain.seeding import derive_seed


@fill_args(UnderSampler)
class BalancedStream(Replica, IterableDataset[Any]):
    """Passes on a stream's rare rows, and as many random common rows as ``ratio`` allows.

    It counts the classes as it reads, and cuts each to the smallest so far divided by ``ratio``.
    It raises if the classes come in runs too long for its buffer to mix.

    Args:
        iterable: Gives items with a class index each, afresh for each epoch.
        ratio: Rare rows over common rows afterwards. The default is 1.
        labels: Where an item holds its label: a key, a position or a function.
        chunked: Whether each item is many rows: a tuple or dict of tensors or arrays.
        batch_size: Yield batches of this size; give the loader ``batch_size=None``.
        buffer_size: Rows read at a time, and also the most that wait for their turn.
        sharded: Whether ``iterable`` itself gives each worker and rank different rows. If not,
            each reads all of it, in the same order, and keeps its share of the result. This must
            be given for an ``IterableDataset`` that has several readers.
        num_samples: End an epoch after this many rows over all readers, reading ``iterable``
            again if it ends sooner. A sharded source under DDP needs it for equal lengths.

    Attributes:
        class_counts: Rows of each class that this process has passed on in its latest epoch.

    Example:
        >>> rows = [(number, number % 100 == 0) for number in range(10_000)]
        >>> stream = BalancedStream(rows, ratio=0.5)
        >>> len(list(stream)), stream.class_counts.tolist()
        (300, [200, 100])
    """

    rebalances = True

    def __init__(
        self,
        iterable: Iterable[Any],
        ratio: float | None = None,
        *,
        labels: LabelSource = None,
        chunked: bool = False,
        batch_size: int | None = None,
        buffer_size: int = 4096,
        sharded: bool | None = None,
        num_samples: int | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(seed, num_replicas, rank)
        checked_ratio(ratio)
        self.iterable, self.ratio, self.labels = iterable, ratio, labels
        self.chunked, self.sharded = chunked, sharded
        self.batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
        self.buffer_size = check_count(buffer_size, "buffer_size", 2)
        self.num_samples = None if num_samples is None else check_count(num_samples, "num_samples")
        self.class_counts: Tensor = torch.zeros(0, dtype=torch.int64)
        self._epoch_given = False

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass draw ``epoch``.

        Args:
            epoch: The number of the epoch, from 0.

        Example:
            >>> stream = BalancedStream([(number, number % 10 == 0) for number in range(100)])
            >>> first = list(stream)
            >>> stream.set_epoch(0)
            >>> list(stream) == first
            True
        """
        self.epoch, self._epoch_given = check_count(epoch, "epoch", 0), True
        if outer_sharder() and get_worker_info() is None:  # before it starts any workers
            self.join_ranks()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is outside the process group.
        found = (
            {"_num_replicas": self.num_replicas, "_rank": self.rank} if in_process_group() else {}
        )
        return vars(self) | found

    def __iter__(self) -> Iterator[Any]:
        windows = self._counted(self._epoch_windows())
        if self.batch_size:
            return in_batches(windows, self.batch_size)
        return chain.from_iterable(window.items() for window in windows)

    def _counted(self, windows: Iterable[Window]) -> Iterator[Window]:
        counts = np.zeros(0, np.int64)
        for window in windows:
            counts = _plus(counts, np.bincount(window.labels))
            self.class_counts = torch.from_numpy(counts)
            yield window

    def _epoch_windows(self) -> Iterator[Window]:
        worker = get_worker_info()
        if worker is None:
            self.join_ranks()
        elif not outer_sharder():
            self._is_unprepared = True
        workers, number = (worker.num_workers, worker.id) if worker else (1, 0)
        readers, reader = workers * self.num_replicas, number * self.num_replicas + self.rank
        self._check_sharding(readers)
        keys = [self.epoch, reader if self.sharded else 0]
        if worker and not self._epoch_given:
            # This copy's count of epochs dies with it, but the loader's seed is new each epoch.
            keys.append(worker.seed - worker.id)
        self.epoch += 1
        rng = np.random.default_rng(derive_seed(self.seed, *keys))
        if self.num_samples is None:
            yield from self._one_pass(reader, readers, rng)
            return
        left = len(range(number, -(-self.num_samples // self.num_replicas), workers))
        while left:
            for window in self._one_pass(reader, readers, rng):
                yield window[:left]
                if not (left := max(left - len(window), 0)):
                    return
            # A reader whose share of a tiny source is empty takes its turn in the next pass.
            reader = (reader + self.num_replicas) % readers

    def _check_sharding(self, readers: int) -> None:
        if self.sharded is None and readers > 1 and isinstance(self.iterable, IterableDataset):
            raise ValueError(
                f"{readers} workers or ranks read {type(self.iterable).__name__}, and a wrong "
                "guess would repeat or lose rows. Pass sharded=True if it gives each different "
                "rows, or sharded=False if it gives each all rows."
            )
        if self.sharded and self.num_replicas > 1 and self.num_samples is None:
            raise ValueError(
                "With sharded=True the ranks' epochs would differ in length, and DDP would hang. "
                "Pass num_samples."
            )

    def _one_pass(self, reader: int, readers: int, rng: Generator) -> Iterator[Window]:
        read = windows_of_chunks if self.chunked else windows_of_rows
        source = read(self.iterable, self.buffer_size, self.labels)
        # Two generators, so that the choice of rows stays in step between readers.
        choosing, ordering = rng.spawn(2)
        chosen = _undersampled(source, self.ratio, self.buffer_size, choosing)
        if not self.sharded and readers > 1:
            chosen = _dealt(chosen, reader, readers, self.num_replicas)
        for window in chosen:
            sizes = np.bincount(window.labels)
            order = shuffle_runs(window.labels.argsort(kind="stable"), sizes, ordering)
            yield window[spread(order, sizes, ordering)]


def _undersampled(
    windows: Iterable[Window], ratio: float | None, capacity: int, rng: Generator
) -> Iterator[Window]:
    """The rows that each window makes due, by class. How many depends on the labels alone.

    Each row gets a random ticket. A class's lowest tickets go out, and the next lowest wait.
    """
    seen = given = np.zeros(0, np.int64)
    waiting: list[Window] = []
    held_back: list[Window] = []
    tickets, mix = np.zeros(0), MixCheck(capacity)
    for window in windows:
        read = np.bincount(window.labels, minlength=len(seen))
        seen = _plus(seen, read)
        given, classes = _plus(given, np.zeros_like(seen)), np.count_nonzero(seen)
        due = np.zeros_like(seen)
        if classes > 1:
            due = (undersampled_counts(torch.from_numpy(seen), ratio).numpy() - given).clip(min=0)
        pool = Window.join([*waiting, window])
        tickets = np.concatenate([tickets, rng.random(len(window))])
        groups, room = Groups(pool.labels, len(seen)), max(capacity // classes, 1)
        going, staying = [], []
        for label in np.flatnonzero(groups.sizes):
            rows = groups[label]
            ends = [min(end, len(rows) - 1) for end in (due[label], due[label] + room)]
            rows = rows[tickets[rows].argpartition(ends)]
            going.append(np.sort(rows[: due[label]]))
            staying.append(rows[due[label] : due[label] + room])
        kept = np.sort(np.concatenate(staying))
        waiting, tickets = [pool[kept]], tickets[kept]
        sent = np.minimum(due, groups.sizes)
        given += sent
        mix.note(read, seen, sent, given, (due - sent).sum())
        yield from held_back
        out = np.concatenate(going)
        held_back = [pool[out]] if len(out) else []
        if not mix.is_unsettled:
            yield from held_back
            held_back = []
    if not seen.any():
        raise ValueError(
            "The stream gave no rows. A generator can be read only once: pass an object whose "
            "__iter__ starts again, and no more workers than a sharded source has parts."
        )
    undersampled_counts(torch.from_numpy(seen))  # refuses a single class
    mix.finish()
    yield from held_back


def _dealt(windows: Iterable[Window], reader: int, readers: int, ranks: int) -> Iterator[Window]:
    """One reader's share of each class, padded to the length that its peers on other ranks have."""
    dealt, totals = np.zeros(0, np.int64), np.zeros(readers, np.int64)
    for window in windows:
        sizes = np.bincount(window.labels, minlength=len(dealt))
        dealt = _plus(dealt, sizes)
        # Each class goes round the readers on its own, since the classes may take regular turns.
        first = np.arange(len(sizes)) + dealt - bounds(sizes)[1:]
        owner = (first[window.labels] + np.arange(len(window))) % readers
        totals += np.bincount(owner, minlength=readers)
        if len(own := np.flatnonzero(owner == reader)):
            yield window[own]
    peers = totals.reshape(-1, ranks)[reader // ranks]
    if short := peers.max() - totals[reader]:
        yield window[np.arange(short) % len(window)]


def _plus(counts: np.ndarray, more: np.ndarray) -> np.ndarray:
    total = np.zeros(max(len(counts), len(more)), np.int64)
    total[: len(counts)] = counts
    total[: len(more)] += more
    return total
