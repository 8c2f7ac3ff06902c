"""Rows in memory, with columns found by name."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from imbtrain.data.keys import tidy
from imbtrain.data.options import FileOptions
from imbtrain.data.values import Column, without_missing_codes

MAX_COLUMNS = 20_000
CHUNK_CELLS = 4_000_000


def name_key(name: object) -> str:
    """A column's name, whatever its letter case and stray spaces."""
    return _folded(str(name))


@lru_cache(MAX_COLUMNS)
def _folded(name: str) -> str:
    return tidy(name).casefold()


def is_plain(kind: Any, letters: str) -> bool:
    """Whether a column's type is NumPy's own, and of one of the kinds ``letters``."""
    return isinstance(kind, np.dtype) and kind.kind in letters


def vector_of(name: str) -> str:
    """``x`` for the place ``x[3]`` of a vector. Any other name stays as it is."""
    return re.sub(r"\[\d+\]$", "", name)


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of an error about an unknown name: the nearest known one, or the first few."""
    names = list(known)
    close = get_close_matches(str(name), names, 1)
    if close:
        return f"Did you mean {close[0]!r}?"
    shown = ", ".join(repr(each[:60]) for each in names[:30])
    return f"Choose from {shown}{' ...' * (len(names) > 30)}."


def check_names(file: object, names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise ValueError(
            f"{file} has {len(names):,} columns, over the limit of {MAX_COLUMNS:,}. "
            "Save wide, sparse data in svmlight format."
        )
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{file} has two columns named {repeated[0]!r}. Rename or remove one.")


class Notation(NamedTuple):
    """How a file writes numbers and dates; None where nothing shows it."""

    decimal: str | None = None
    day_first: bool | None = None


@dataclass
class Table:
    """Named columns, indexed by data row from 1, and the unnamed features of a sparse file.

    Attributes:
        positional: Whether the file gave the columns no names, so that their order counts.
        is_text: Whether every cell was text, so that no type tells a number from a code.
        is_folder: Whether it lists a folder of images.
    """

    source: str
    frame: pd.DataFrame
    options: FileOptions
    sparse: csr_array | None = None
    positional: bool = False
    is_text: bool = False
    notation: Notation = field(default_factory=Notation)
    is_folder: bool = False

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def home(self) -> str:
        """The folder that paths in its cells start from."""
        source = Path(self.source)
        return str(source if self.is_folder else source.parent)

    @cached_property
    def kinds(self) -> dict[str, Any]:
        """Each column's type."""
        return dict(zip(self._places, self.frame.dtypes.tolist(), strict=True))

    def take(self, rows: NDArray[np.intp]) -> "Table":
        sparse = None if self.sparse is None else self.sparse[rows]
        return replace(self, frame=self.frame.iloc[rows], sparse=sparse)

    def numbered_from(self, first: int) -> "Table":
        return replace(self, frame=self.frame.set_axis(pd.RangeIndex(first, first + len(self))))

    def chunks(self, rows: int) -> Iterator["Table"]:
        if len(self) <= rows:
            return iter([self])
        return map(self.take, np.array_split(np.arange(len(self)), -(-len(self) // rows)))

    def has(self, name: object) -> bool:
        return name_key(name) in self._spellings

    def find(self, name: object, role: str) -> str:
        """This file's spelling of the column ``name``, which the setting ``role`` asked for."""
        if str(name) in self._places:
            return str(name)
        if not self.has(name):
            raise ValueError(
                f"{self.source} has no column {str(name)!r} ({role}). "
                + suggest(name, self.frame.columns)
            )
        return self._spellings[name_key(name)]

    def find_all(self, names: Iterable[object], role: str) -> set[str]:
        """:meth:`find` for each name. That of a vector stands for all its places."""
        found: set[str] = set()
        for name in names:
            places = {own for own in self.frame if name_key(vector_of(own)) == name_key(name)}
            found |= {self.find(name, role)} if self.has(name) or not places else places
        return found

    def column(self, name: object, role: str) -> Column:
        if not self.has(name) and self.has(vector := vector_of(str(name))):
            return self._without_vectors(self.column(vector, role))
        found = self.find(name, role)
        if found not in self._columns:  # each remembers what it has parsed
            self._columns[found] = Column(found, self.frame[found], self.options)
        return self._columns[found]

    def numbers(self, name: object, role: str, *, complete: bool = False) -> NDArray[np.float64]:
        """A column that must hold numbers, and if ``complete`` no gaps."""
        column = self.column(name, role)
        values, unread = column.numbers(self.notation.decimal)
        if len(unread):
            raise column.refuse(
                unread,
                f"a number ({role})",
                "Correct it, or list it in data.missing if it means a missing value.",
            )
        if complete and (gaps := ~np.isfinite(values)).any():
            raise column.refuse(column.cells[gaps], f"a number ({role})", "Fill it in.")
        return values

    def typed_numbers(self, names: Iterable[str]) -> dict[str, NDArray[np.float64]]:
        """:meth:`numbers` for those of ``names`` that need no parsing, fetched in one go."""
        places = {n: self._places[n] for n in names if is_plain(self.kinds.get(n), "iuf")}
        if len(places) < 2:
            return {}
        is_all = len(places) == len(self._places)
        places = self._places if is_all else places
        frame = self.frame if is_all else self.frame.take(list(places.values()), axis=1)
        values = frame.to_numpy(np.float64)
        return dict(zip(places, without_missing_codes(values, self.options).T, strict=True))

    def _without_vectors(self, column: Column) -> Column:
        """A column of vectors stays whole where none of these rows has one."""
        if column.keys.notna().any():
            filled = column.cells[column.keys.notna()]
            raise column.refuse(filled, "a vector of numbers", "Give all vectors one length.")
        return column

    def with_column(self, name: str, cells: Any) -> "Table":
        return replace(self, frame=self.frame.assign(**{name: cells}))

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return {}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {name_key(name): name for name in self._places}

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.frame.columns.tolist())}
