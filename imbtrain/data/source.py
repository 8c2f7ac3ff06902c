"""From a table in memory to training, validation and test rows."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imbtrain.data.classes import Classes, count_labels
from imbtrain.data.content.choice import NO_OPTIONS, EncoderOptions, chosen
from imbtrain.data.labelled import Labelled, group_hashes, time_values, unlabelled_note
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.reading.files import check_reading, read_table
from imbtrain.data.reading.folders import check_classes
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.schema import Schema
from imbtrain.data.screening import is_parsed_with, screen
from imbtrain.data.splits import Splits, Tables, spanning_note
from imbtrain.training.rows import Index
from imbtrain.training.splits import Split, folds, hold_out


class Source:
    """A labelled table in memory, screened for leaks and ready to be split."""

    def __init__(
        self,
        rows: Labelled,
        classes: Classes,
        options: DataOptions,
        costs: CostOptions,
        seed: int,
        encoders: EncoderOptions = NO_OPTIONS,
        unlabelled: int = 0,
    ) -> None:
        options.check()
        self.classes, self.options, self.costs, self.seed = classes, options, costs, seed
        if options.group is not None:
            rows.groups = group_hashes(rows.table, options.group, "data.group")
        if options.time is not None:
            rows.times = time_values(rows.table, options.time)
        self.found = screen(rows, classes, options, costs, encoders)
        is_skipped, notes = self.found.contents.skipped(rows.table)
        self.all = rows.without(is_skipped)
        self.found.notes[:0] = unlabelled_note(unlabelled) + notes

    @classmethod
    def read(
        cls,
        source: TableLike,
        options: DataOptions,
        costs: CostOptions,
        seed: int,
        encoders: EncoderOptions = NO_OPTIONS,
    ) -> "Source":
        """From a file or a DataFrame that holds the target."""
        check_reading(options, options.paths)
        table = read_table(source, options, [options.target], is_parsed_with(options))
        if table.is_folder:
            check_classes(table)
        classes = Classes.fit(count_labels(table, options), options, table.is_text)
        rows = Labelled.of(table, classes, options)
        return cls(rows, classes, options, costs, seed, encoders, len(table) - len(rows))

    def with_encoders(self, encoders: EncoderOptions) -> "Source":
        """The same rows and splits, embedded by other encoders."""
        other, kinds = copy(self), self.found.contents.kinds
        other.found = replace(self.found, contents=chosen(encoders, kinds, self.all.table, []))
        return other

    def splits(self, *, validate: bool = True) -> Splits:
        """The split that the options ask for. Without ``validate``, those rows train too."""
        train, test = self.test_split()
        splits = self.split(train, test, validate)
        if test is not None:
            splits.schema.notes += spanning_note(len(self.all) - len(train) - len(test))
        return splits

    def whole(self, *, validate: bool) -> Splits:
        """A split with no test rows."""
        return self.split(np.arange(len(self.all)), None, validate)

    def test_split(self) -> tuple[Index, Index | None]:
        """The rows to learn from, and the test rows unless there are none or a file has them."""
        everything = np.arange(len(self.all))
        if self.options.test_path is None and self.options.test_size:
            return self._hold_out(everything, self.options.test_size)
        return everything, None

    def folds(self, count: int) -> list[Split]:
        return folds(self.all.labels, count, seed=self.seed, **self._order(slice(None)))

    def split(self, train: Index, test: Index | None, validate: bool) -> Splits:
        """Encode the given rows."""
        rows, val = self.all, None
        if validate and self.options.val_path is None:
            train, val = self._hold_out(train, self.options.val_size)
        val_rows, test_rows = (None if part is None else rows.take(part) for part in (val, test))
        tables = Tables(rows.take(train), val_rows, test_rows, rows, self.found.has_copies)
        return Splits(self.schema(tables.train), tables)

    def schema(self, train: Labelled) -> Schema:
        return Schema.fit(train, self.classes, self.options, self.costs, self.found)

    def _order(self, rows: NDArray[np.intp] | slice) -> dict[str, Any]:
        order = {"groups": self.all.groups, "times": self.all.times}
        return {name: values[rows] for name, values in order.items() if values is not None}

    def _hold_out(self, rows: NDArray[np.intp], share: float) -> Split:
        kept, held = hold_out(self.all.labels[rows], share, seed=self.seed, **self._order(rows))
        return rows[kept], rows[held]
