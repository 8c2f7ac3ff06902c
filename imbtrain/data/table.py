"""A file's rows in memory, with columns found by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from imbtrain.data.options import FileOptions
from imbtrain.data.values import Column, tidy

MAX_COLUMNS = 20_000
CHUNK_CELLS = 4_000_000


def name_key(name: object) -> str:
    """A column's name, whatever its letter case and stray spaces."""
    return tidy(name).casefold()


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: the nearest known one, or the first few."""
    names = list(known)
    close = get_close_matches(str(name), names, 1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(map(repr, names[:30]))}{' ...' * (len(names) > 30)}."


def check_names(file: Path, names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise ValueError(
            f"{file} has {len(names):,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Save wide, sparse data in svmlight format."
        )
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{file} has two columns named {repeated[0]!r}. Rename or remove one.")


@dataclass
class Table:
    """Named columns, indexed by data row from 1, and the unnamed features of a sparse file.

    Attributes:
        positional: Whether the file gave the columns no names, so that their order counts.
    """

    source: str
    frame: pd.DataFrame
    options: FileOptions
    sparse: csr_array | None = None
    positional: bool = False
    _decimal: str | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: NDArray[np.intp]) -> "Table":
        sparse = None if self.sparse is None else self.sparse[rows]
        frame = self.frame.iloc[rows]
        return Table(self.source, frame, self.options, sparse, self.positional, self.decimal)

    def find(self, name: object, role: str) -> str:
        """This file's spelling of the column ``name``, which the setting ``role`` asked for."""
        if str(name) in self.frame.columns:
            return str(name)
        if name_key(name) not in self._spellings:
            raise ValueError(
                f"{self.source} has no column {str(name)!r} ({role}). "
                + suggest(name, self.frame.columns)
            )
        return self._spellings[name_key(name)]

    def column(self, name: object, role: str) -> Column:
        found = self.find(name, role)
        return Column(found, self.frame[found], self.options)

    def numbers(self, name: object, role: str, *, complete: bool = False) -> NDArray[np.float64]:
        """A column that must hold numbers, and if ``complete`` no gaps."""
        column = self.column(name, role)
        values, unread = column.numbers("." if column.holds_numbers else self.decimal)
        if len(unread):
            raise column.refuse(
                unread,
                f"a number ({role})",
                "Correct it, or list it in data.missing if it means a missing value.",
            )
        if complete and np.isnan(values).any():
            raise column.refuse(column.cells[np.isnan(values)], f"a number ({role})", "Fill it in.")
        return values

    @property
    def decimal(self) -> str:
        """The decimal mark. One column that shows it settles it for the others."""
        if self._decimal is None:
            self._decimal = self.options.decimal or self._shown_decimal()
        return self._decimal

    def _shown_decimal(self) -> str:
        columns = [Column(name, cells, self.options) for name, cells in self.frame.items()]
        shown = [mark for c in columns if len(marks := c.decimal_marks()) == 1 for mark in marks]
        if shown:
            return max(".,", key=shown.count)
        for column in columns:
            if column.has_grouped_commas():
                raise column.refuse(
                    column.cells[column.cells.astype(str).str.contains(",")],
                    "a number with only one reading",
                    "Pass --data.decimal , if that comma is a decimal mark, or else "
                    "--data.decimal .",
                )
        return "."

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {name_key(name): name for name in self.frame.columns}
