"""Split a Parquet file that is too large to load."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.batches import NamedBatch, named_batch
from imbtrain.data.classes import Classes, count_labels
from imbtrain.data.content.choice import NO_OPTIONS, EncoderOptions
from imbtrain.data.labelled import Labelled, joined, time_values, unlabelled_note
from imbtrain.data.leaks.copies import row_hashes
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.reading.files import check_reading, read_chunks, readable
from imbtrain.data.reading.parquet import count_cells, is_parquet, read_parquet
from imbtrain.data.schema import Schema
from imbtrain.data.screening import Screening, is_parsed_with, screen
from imbtrain.data.source import Source
from imbtrain.data.splits import Splits, Tables, spanning_note
from imbtrain.data.table import Table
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
        return bool(options.stream or count_cells(file) > LOADED_CELLS)


class StreamedSplits(Splits):
    """``train`` is only a sample, and ``stream`` has all the training rows."""

    def __init__(self, schema: Schema, tables: Tables, stream: "StreamSource") -> None:
        super().__init__(schema, tables)
        self.stream = stream


class StreamSource:
    """Deals each row to training, validation or test as it goes by, the same way on every pass.

    Memory holds a bounded sample of each class of each part, weighted to stand for the rest. A
    rare class fits whole.
    """

    def __init__(
        self,
        options: DataOptions,
        costs: CostOptions,
        seed: int,
        encoders: EncoderOptions = NO_OPTIONS,
    ) -> None:
        options.check()
        check_reading(options, options.paths)
        self.options, self.costs, self.seed, self.encoders = options, costs, seed, encoders
        self._found: Screening | None = None
        counts, times, rows = [], [], 0
        self._file, self._rng = Path(str(options.path)).expanduser(), np.random.default_rng(seed)
        for table in read_chunks(self._file, options, [options.target], is_parsed_with(options)):
            counts.append(count_labels(table, options))
            rows += len(table)
            if options.time is not None:
                times.append(time_values(table, options.time)[::100].copy())
        totals = reduce(lambda a, b: a.add(b, fill_value=0), counts)
        self.classes, self._notation = Classes.fit(totals, options, False), table.notation
        labels = self.classes.encode(Column("target", totals.index.to_series(), options))
        totals, labels = totals[labels >= 0], labels[labels >= 0]
        self._sizes = np.bincount(labels, totals["rows"], len(self.classes))
        self._mean_weights = np.bincount(labels, totals["weight"]) / self._sizes
        self._labelled = int(self._sizes.sum())
        self.notes = unlabelled_note(rows - self._labelled)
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
        whole, parts = self._sampled(chance)
        found = screen(whole, self.classes, self.options, self.costs, self.encoders)
        found.rates_ids = False
        if found.contents.kinds:
            raise ValueError(
                "Text and images are not streamed. Leave out the network to learn from a sample of "
                "the file, or load it with --data.stream false."
            )
        if len(found.ids) + (self.options.group is not None) > 1:
            raise ValueError(
                f"Rows with the same {found.ids[-1]!r} share their label too, and a stream can "
                "keep only one kind of group together. Leave out the network to use a sample, or "
                "list that column in data.keep."
            )
        if found.ids or found.has_copies:  # then those rows must be dealt together
            self._found, self._encoder = found, found.encoder(whole)[0]
            whole, parts = self._sampled(chance)
        spanning = self._spanning(whole, parts)
        train, val, test = (whole.take(np.flatnonzero((parts == i) & ~spanning)) for i in range(3))
        self.schema = schema = Schema.fit(train, self.classes, self.options, self.costs, found)
        schema.notes[:0] = [
            *self.notes,
            f"Streaming {self._labelled:,} rows. Held-out scores use a weighted sample of "
            f"about {self._sample_rows // len(self.classes):,} rows a class at most.",
            *spanning_note(int((spanning & (parts == 2)).sum())),
        ]
        tested = test if self._shares[2] else None
        splits = StreamedSplits(schema, Tables(train, val, tested, whole, found.has_copies), self)
        fits = chance[0] == 1
        self._held, self._chances = splits.train[np.flatnonzero(fits[train.labels])], 1.0 - fits
        return splits

    def sampled(self) -> Source:
        """Every rare row and a weighted sample of the common ones, as a table in memory."""
        chance = np.minimum(self._sample_rows / len(self.classes) / self._sizes, 1)
        rows = self._sampled(np.tile(chance, (3, 1)))[0]
        source = Source(rows, self.classes, self.options, self.costs, self.seed, self.encoders)
        note = f"Of {self._labelled:,} rows, a weighted sample of {len(rows):,} is used."
        source.found.notes[:0] = [*self.notes, note]
        return source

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

    def _sampled(self, chance: NDArray[np.float64]) -> tuple[Labelled, NDArray[np.intp]]:
        """Rows drawn with the ``chance`` of their part and class, and their parts."""
        samples, dealt = [], []
        for rows, parts in self._dealt():
            chances = chance[parts, rows.labels]
            rows.weights = (1 if rows.weights is None else rows.weights) / chances
            kept = np.flatnonzero(self._rng.random(len(parts)) < chances)
            samples.append(rows.take(kept))
            dealt.append(parts[kept])
        whole = joined(samples)
        whole.groups = self._groups(whole.table)
        if self.options.time is not None:
            whole.times = time_values(whole.table, self.options.time)
        return whole, np.concatenate(dealt)

    def _spanning(self, sample: Labelled, parts: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Which rows of the sample have a group that began in an earlier part."""
        spanning, groups = np.zeros(len(sample), bool), self._groups(sample.table)
        if sample.times is not None and groups is not None:
            distinct, place = np.unique(groups, return_inverse=True)
            first = np.full(len(distinct), 2)
            for rows, own in self._dealt():
                found = pd.Index(distinct).get_indexer(self._groups(rows.table))
                np.minimum.at(first, found[found >= 0], own[found >= 0])
            spanning = first[place] < parts
        return spanning

    def _groups(self, table: Table) -> NDArray[np.uint64] | None:
        """One kind of group can be dealt by: an id that was found, the user's, or the copies."""
        if self._found and self._found.ids:
            column = table.column(self._found.ids[0], "an id")
            return np.where(
                column.keys.isna(), table.frame.index.to_numpy(np.uint64), column.hashes
            )
        if self.options.group is not None:
            return table.column(self.options.group, "data.group").hashes
        return row_hashes(self._encoder, table) if self._found else None

    def _dealt(
        self, shuffle: np.random.Generator | None = None
    ) -> Iterator[tuple[Labelled, NDArray[np.intp]]]:
        """Each chunk, with each row's part: 0 to train, 1 to validate, 2 to test."""
        for table in read_parquet(self._file, self.options, shuffle):
            table.notation = self._notation
            rows = Labelled.of(table, self.classes, self.options)
            yield rows, np.searchsorted(self._cuts, self._positions(rows.table))

    def _positions(self, table: Table) -> NDArray[np.float64]:
        if self.options.time is not None:
            return time_values(table, self.options.time)
        groups = self._groups(table)
        units = table.frame.index.to_numpy(np.uint64) if groups is None else groups
        return pd.util.hash_array(units ^ np.uint64(derive_seed(self.seed))) / 2.0**64
