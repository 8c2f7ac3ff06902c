"""Split a Parquet file that is too large to load."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.data.classes import Classes, count_labels
from imbtrain.data.files import is_parquet, read_chunks, read_parquet, readable
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.schema import Labelled, Schema
from imbtrain.data.source import Splits, time_values, unlabelled_note
from imbtrain.data.table import Notation, Table
from imbtrain.data.values import Column
from imbtrain.seeding import derive_seed

LOADED_CELLS = 2**27  # 1 GB as float64
_SAMPLE_CELLS = 2**22


def should_stream(options: DataOptions) -> bool:
    """Whether the options, or else the file's size, call for streaming."""
    options.check()
    if options.stream is False or not is_parquet(str(options.path)):
        if options.stream:
            raise ValueError(f"data.stream needs a Parquet file, not {options.path}. Convert it.")
        return False
    with readable(str(options.path), options) as file:
        size = pq.read_metadata(file)
    return bool(options.stream or size.num_rows * size.num_columns > LOADED_CELLS)


class StreamSource:
    """Deals each row to training, validation or test as it goes by, the same way on every pass.

    Memory holds a bounded sample of each class of each part, weighted to stand for the rest. A
    rare class fits whole.
    """

    def __init__(self, options: DataOptions, costs: CostOptions, seed: int) -> None:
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
        self._sample_rows = _SAMPLE_CELLS // table.frame.shape[1]
        test = 0 if options.test_path else options.test_size
        val = 0 if options.val_path else options.val_size * (1 - test)
        self._shares = np.array([1 - val - test, val, test])
        cuts = self._shares.cumsum()[:2]
        self._cuts = np.quantile(np.concatenate(times), cuts.clip(max=1)) if times else cuts
        self._cuts[cuts >= 1] = np.inf

    def splits(self, *, validate: bool = True) -> Splits:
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
        return replace(splits, stream=self)

    def thin_to(self, counts: Tensor) -> None:
        """Skip at random, before encoding them, the rows beyond twice these ``counts``."""
        wanted = 2 * counts.numpy() / np.maximum(self._shares[0] * self._sizes, 1)
        self._chances = np.minimum(self._chances, wanted)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        """The training rows, in chunks of ``(x, y)``.

        Classes that fit in memory are spread over the chunks, so that a file sorted by class
        trains as well as a shuffled one.
        """
        held = self._held[self._rng.permutation(len(self._held))]
        seen = 0
        for rows, parts in self._dealt(self._rng):
            drawn = self._rng.random(len(parts)) < self._chances[rows.labels]
            train = rows.take(np.flatnonzero((parts == 0) & drawn))
            start, seen = seen, seen + len(parts)
            share = held[np.arange(*(len(held) * n // self._labelled for n in (start, seen)))]
            x, y = self.schema.encoder.encode(train.table), torch.from_numpy(train.labels)
            yield torch.cat([x, share.x]), torch.cat([y, share.y])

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
