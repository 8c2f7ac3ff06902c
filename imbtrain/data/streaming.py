"""Split a Parquet file that is too large to load."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.batches import NamedBatch, named_batch
from imbtrain.data.classes import Classes, count_labels
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.reading.files import (
    check_reading,
    is_parquet,
    read_chunks,
    read_parquet,
    readable,
)
from imbtrain.data.schema import Labelled, Schema
from imbtrain.data.source import Splits, time_values, unlabelled_note
from imbtrain.data.table import Notation, Table
from imbtrain.data.values import Column
from imbtrain.quotas import undersampled_counts
from imbtrain.samplers import BalancedStream
from imbtrain.seeding import derive_seed

LOADED_CELLS = 2**27  # 1 GB as float64
_SAMPLE_CELLS = 2**22
# Reading costs more than training, so a stream keeps many more common rows than a sampler would.
_RATIO = 0.01


def should_stream(options: DataOptions) -> bool:
    """Whether the options, or else the file's size, call for streaming."""
    if options.stream is False or not is_parquet(str(options.path)):
        if options.stream:
            raise ValueError(f"data.stream needs a Parquet file, not {options.path}. Convert it.")
        return False
    with readable(str(options.path), options) as file:
        size = pq.read_metadata(file)
    return bool(options.stream or size.num_rows * size.num_columns > LOADED_CELLS)


@dataclass
class StreamedSplits(Splits):
    """``train`` is only a sample, and ``stream`` has all the training rows."""

    stream: "StreamSource"


class StreamSource:
    """Deals each row to training, validation or test as it goes by, the same way on every pass.

    Memory holds a bounded sample of each class of each part, weighted to stand for the rest. A
    rare class fits whole.
    """

    def __init__(self, options: DataOptions, costs: CostOptions, seed: int) -> None:
        options.check()
        check_reading(options, options.paths)
        self.options, self.costs, self.seed = options, costs, seed
        self._notation: Notation | None = None
        counts, times, rows = [], [], 0
        self._file, self._rng = Path(str(options.path)).expanduser(), np.random.default_rng(seed)
        for table in read_chunks(self._file, options, [options.target]):
            table.settled = self._notation = self._notation or table.notation
            counts.append(count_labels(table, options))
            rows += len(table)
            if options.time is not None:
                times.append(time_values(table, options.time)[::100].copy())
        totals = reduce(lambda a, b: a.add(b, fill_value=0), counts)
        self.classes, spellings = Classes.fit(totals, options), totals["rows"]
        self._labelled = int(spellings.sum())
        self.notes = unlabelled_note(rows - self._labelled)
        labels = self.classes.encode(Column("target", spellings.index.to_series(), options))
        self._sizes = np.bincount(labels, spellings, len(self.classes))
        self._mean_weights = np.bincount(labels, totals["weight"]) / self._sizes
        self._sample_rows = _SAMPLE_CELLS // table.frame.shape[1]
        test = 0 if options.test_path else options.test_size
        val = 0 if options.val_path else options.val_size * (1 - test)
        self._shares = np.array([1 - val - test, val, test])
        cuts = self._shares.cumsum()[:2]
        self._cuts = np.quantile(np.concatenate(times), cuts.clip(max=1)) if times else cuts
        self._cuts[cuts >= 1] = np.inf

    def splits(self, *, validate: bool = True) -> StreamedSplits:
        """The samples, and a stream of all training rows. Validation rows are always held out."""
        expected = np.maximum(self._shares[:, None] * self._sizes, 1)
        chance = np.minimum(self._sample_rows / len(self.classes) / expected, 1)
        samples: list[list[Labelled]] = [[], [], []]
        for rows, parts in self._dealt():
            chances = chance[parts, rows.labels]
            rows.weights = (1 if rows.weights is None else rows.weights) / chances
            kept = self._rng.random(len(parts)) < chances
            for part, sample in enumerate(samples):
                sample.append(rows.take(np.flatnonzero(kept & (parts == part))))
        train, val, test = map(_joined, samples)
        self.schema = schema = Schema.fit(train, self.classes, self.options, self.costs)
        schema.notes[:0] = [
            *self.notes,
            f"Streaming {self._labelled:,} rows. Held-out scores use a weighted sample of "
            f"about {self._sample_rows // len(self.classes):,} rows a class at most.",
        ]
        val, test = (
            schema.read(path, self.options) if path else rows
            for path, rows in ((self.options.val_path, val), (self.options.test_path, test))
        )
        tested = self.options.test_path or self.options.test_size
        splits = Splits.of(schema, train, val, test if tested else None)
        fits = chance[0] == 1
        self._held, self._chances = splits.train[np.flatnonzero(fits[train.labels])], 1.0 - fits
        return StreamedSplits(**vars(splits), stream=self)

    def balanced(self, **settings: Any) -> tuple[BalancedStream, Tensor]:
        """A ``BalancedStream`` of batches, and how many rows of each class an epoch has."""
        usual = {"ratio": _RATIO, "batch_size": self.options.batch_size, "buffer_size": 2**16}
        settings = usual | {"seed": self.seed} | settings
        self._stream = stream = BalancedStream(self, **settings | {"chunked": True})
        sizes = self._shares[0] * self._sizes
        counts = undersampled_counts(torch.from_numpy(sizes).round().long(), stream.ratio)
        # Rows far beyond those counts are skipped before they are encoded.
        self._chances = np.minimum(self._chances, 2 * counts.numpy() / np.maximum(sizes, 1))
        return stream, counts

    def __iter__(self) -> Iterator[NamedBatch]:
        """The training rows, in chunks.

        Classes that fit in memory are spread over the chunks, so that a file sorted by class
        trains as well as a shuffled one.
        """
        # By the epoch, since a worker's copy of a generator would start each epoch alike.
        rng = np.random.default_rng(derive_seed(self.seed, self._stream.epoch))
        held, seen = self._held[rng.permutation(len(self._held))], 0
        for rows, parts in self._dealt(rng):
            drawn = rng.random(len(parts)) < self._chances[rows.labels]
            train = rows.take(np.flatnonzero((parts == 0) & drawn))
            start, seen = seen, seen + len(parts)
            share = held[np.arange(*(len(held) * n // self._labelled for n in (start, seen)))]
            y = torch.cat([torch.from_numpy(train.labels), share.y])
            fields = {"x": torch.cat([self.schema.encoder.encode(train.table), share.x]), "y": y}
            if train.weights is not None:
                weights = np.r_[train.weights, share.masses] / self._mean_weights[y.numpy()]
                fields["weights"] = torch.from_numpy(weights).float()
            yield named_batch(**fields)

    def _dealt(
        self, shuffle: np.random.Generator | None = None
    ) -> Iterator[tuple[Labelled, NDArray[np.intp]]]:
        """Each chunk, with each row's part: 0 to train, 1 to validate, 2 to test."""
        for table in read_parquet(self._file, self.options, shuffle):
            table.settled = self._notation
            rows = Labelled.of(table, self.classes, self.options)
            yield rows, np.searchsorted(self._cuts, self._positions(rows.table))

    def _positions(self, table: Table) -> NDArray[np.float64]:
        if self.options.time is not None:
            return time_values(table, self.options.time)
        if self.options.group is None:
            units = table.frame.index.to_numpy(np.uint64)
        else:
            keys = table.column(self.options.group, "data.group").keys
            units = pd.util.hash_pandas_object(keys, index=False).to_numpy()
        return pd.util.hash_array(units ^ np.uint64(derive_seed(self.seed))) / 2.0**64


def _joined(parts: list[Labelled]) -> Labelled:
    return Labelled(
        replace(parts[0].table, frame=pd.concat([part.table.frame for part in parts])),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([np.asarray(part.weights) for part in parts]),
    )
