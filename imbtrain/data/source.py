"""From a table to training, validation and test rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imbtrain.data.classes import Classes, count_labels
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.reading.files import check_reading, read_table
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.schema import Labelled, Schema
from imbtrain.data.table import Table
from imbtrain.training.rows import Rows
from imbtrain.training.splits import Split, folds, hold_out


@dataclass
class Splits:
    """Encoded rows, and the schema that the training rows gave.

    Attributes:
        test_table: The test rows before they were encoded.
    """

    schema: Schema
    train: Rows
    val: Rows | None
    test: Rows | None
    test_table: Table | None

    @classmethod
    def of(
        cls, schema: Schema, train: Labelled, val: Labelled | None, test: Labelled | None
    ) -> "Splits":
        for part, rows in (("training", train), ("validation", val), ("test", test)):
            if rows is not None and len(np.unique(rows.labels)) < (1 if rows is test else 2):
                raise ValueError(
                    f"The {len(rows.labels)} {part} rows hold fewer than two classes. Add rows of "
                    "the rare class, or change data.test_size, val_size, group or time."
                )
        val_rows, test_rows = (None if rows is None else schema.rows(rows) for rows in (val, test))
        return cls(schema, schema.rows(train), val_rows, test_rows, test.table if test else None)


class Source:
    """A labelled table in memory, ready to be split."""

    def __init__(
        self,
        rows: Labelled,
        classes: Classes,
        options: DataOptions,
        costs: CostOptions,
        seed: int,
        unlabelled: int = 0,
    ) -> None:
        options.check()
        self.classes, self.options, self.costs, self.seed = classes, options, costs, seed
        self.all, self.notes = rows, unlabelled_note(unlabelled)
        if options.group is not None:
            rows.groups = group_codes(rows.table, options.group, "data.group")
        if options.time is not None:
            rows.times = time_values(rows.table, options.time)

    @classmethod
    def read(
        cls, source: TableLike, options: DataOptions, costs: CostOptions, seed: int
    ) -> "Source":
        """From a file or a DataFrame that holds the target."""
        check_reading(options, options.paths)
        table = read_table(source, options, [options.target])
        classes = Classes.fit(count_labels(table, options), options)
        rows = Labelled.of(table, classes, options)
        return cls(rows, classes, options, costs, seed, len(table) - len(rows.labels))

    def splits(self, *, validate: bool = True) -> Splits:
        """The split that the options ask for. Without ``validate``, those rows train too."""
        return self.split(*self.test_split(), validate)

    def test_split(self) -> tuple[NDArray[np.intp], NDArray[np.intp] | str | None]:
        """The rows to learn from, and the test rows or their file."""
        everything, path = np.arange(len(self.all.labels)), self.options.test_path
        if path is None and self.options.test_size:
            return self._hold_out(everything, self.options.test_size)
        return everything, path

    def folds(self, count: int) -> list[Split]:
        return folds(self.all.labels, count, seed=self.seed, **self._order(slice(None)))

    def split(
        self, train: NDArray[np.intp], test: NDArray[np.intp] | str | None, validate: bool
    ) -> Splits:
        """Encode the given rows, or for ``test`` the given file."""
        val: NDArray[np.intp] | str | None = self.options.val_path
        if validate and val is None:
            train, val = self._hold_out(train, self.options.val_size)
        labelled = self.all.take(train)
        schema = Schema.fit(labelled, self.classes, self.options, self.costs)
        schema.notes[:0] = self.notes

        def held(rows: NDArray[np.intp] | str | None) -> Labelled | None:
            if isinstance(rows, str):
                return schema.read(rows, self.options)
            return None if rows is None else self.all.take(rows)

        return Splits.of(schema, labelled, held(val), held(test))

    def _order(self, rows: NDArray[np.intp] | slice) -> dict[str, Any]:
        order = {"groups": self.all.groups, "times": self.all.times}
        return {name: values[rows] for name, values in order.items() if values is not None}

    def _hold_out(self, rows: NDArray[np.intp], share: float) -> Split:
        kept, held = hold_out(self.all.labels[rows], share, seed=self.seed, **self._order(rows))
        return rows[kept], rows[held]


def unlabelled_note(count: int) -> list[str]:
    return [f"Rows left out because they have no label: {count:,}."] * (count > 0)


def group_codes(table: Table, name: object, role: str) -> NDArray[np.int64]:
    column = table.column(name, role)
    if column.keys.isna().any():
        raise column.refuse(column.cells[column.keys.isna()], f"a group ({role})", "Fill it in.")
    return column.keys.cat.codes.to_numpy(np.int64)


def time_values(table: Table, name: object) -> NDArray[np.float64]:
    column = table.column(name, "data.time")
    if column.holds_numbers or not column.looks_like_dates():
        return table.numbers(name, "data.time", complete=True)
    days = column.days(table.notation.day_first)
    if np.isnan(days).any():
        raise column.refuse(column.cells[np.isnan(days)], "a date (data.time)", "Fill it in.")
    return days
