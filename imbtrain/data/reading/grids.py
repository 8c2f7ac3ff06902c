"""Find the table in a grid of text cells, as a CSV file or a spreadsheet holds them."""

import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa

from imbtrain.data.keys import tidy
from imbtrain.data.options import FileOptions
from imbtrain.data.reading.totals import ends_in_totals
from imbtrain.data.table import CHUNK_CELLS, MAX_COLUMNS, Table, check_names, name_key, suggest

_HEADER_SEARCH_ROWS = 50
_SEPARATORS = ",;\t|"
_SWALLOWED_FIELDS = 4  # with fewer, prose could have as many commas on each line by chance
_CSV_SETTINGS: dict[str, Any] = {
    "header": False,
    "all_varchar": True,
    "comment": "",
    "quotechar": '"',  # the first quote may come after the rows that DuckDB samples
    "escapechar": '"',
    "null_padding": True,
    "parallel": False,  # padding needs this where a cell holds a line break
    "na_values": "\x1e",  # no real cell holds it, so that only padding is null
}


def opened(file: Path, mode: str, encoding: str | None = None) -> Any:
    """``file`` for a ``with`` block, decompressed as its ending says."""
    compression = fsspec.utils.infer_compression(file.name)
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(file), mode, compression, encoding)


def sheet_cells(
    file: Path, options: FileOptions, expected: Sequence[object]
) -> Iterator[pd.DataFrame]:
    """The cells of the sheet that is named, or else of the one with the ``expected`` columns."""
    sheets = pd.read_excel(
        file, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine"
    )
    filled = [name for name, cells in sheets.items() if not cells.empty]
    if options.sheet is None:
        names = [n for n in filled if _header_row(_top_rows(sheets[n]), expected) is not None]
        names = names or filled
    else:
        names = [name for name in filled if name == str(options.sheet)]
    if len(names) != 1:
        raise ValueError(f"{file} has data in the sheets {filled}. Name one with --data.sheet.")
    yield sheets[names[0]]


def csv_cells(
    file: Path, options: FileOptions, expected: Sequence[object]
) -> Iterator[pd.DataFrame]:
    """A text file's cells in chunks. An empty cell is "", and one that a row lacks is null."""
    with TemporaryDirectory() as folder, duckdb.connect() as database:
        # DuckDB knows few encodings and compressions, and would take the path for a pattern.
        plain = Path(folder, "table.csv")
        with (
            opened(file, "rt", options.encoding) as source,
            plain.open("w", encoding="utf-8", newline="\n") as copy,
        ):
            line = source.readline(100 * MAX_COLUMNS)
            check_names(file, list(map(str, range(max(map(line.count, _SEPARATORS)) + 1))))
            copy.write(line)
            shutil.copyfileobj(source, copy)
        read: Any = partial(database.read_csv, **_CSV_SETTINGS)
        cells = read(str(plain), sep=options.separator)
        if options.separator is None and not _has_header(cells, expected):
            # Decimal commas in every column can pass for the separator.
            others = (read(str(plain), sep=mark) for mark in ";\t" if mark in line)
            cells = next((other for other in others if _has_header(other, expected)), cells)
        if len(cells.columns) == 1:  # then a blank line is an empty cell, which DuckDB would skip
            cells = read(_with_blanks_quoted(plain), sep=options.separator)
        for batch in cells.to_arrow_reader(CHUNK_CELLS // len(cells.columns)):
            yield batch.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)


def under_header(
    file: str, options: FileOptions, grids: Iterator[pd.DataFrame], expected: Sequence[object]
) -> Iterator[Table]:
    """The rows below the header, less a row of totals.

    An empty row is left out, though it keeps its number, unless every column is ``expected``. With
    no id or label that a real row would have, it is a row whose values are all missing.
    """
    first = next(grids, pd.DataFrame())
    top = _without_empty_rows(first)
    if top.empty:
        return
    rows = _top_rows(top)
    at = _header_row(rows, expected)
    header = [""] * int(top.notna().sum(axis=1).median()) if at is None else rows[at]
    blank = "column{}" if at is None else "Unnamed: {}"
    names = [name or blank.format(i + 1) for i, name in enumerate(header)]
    if at is None and set(map(name_key, expected)).isdisjoint(names):
        raise ValueError(
            f"{file} has no column {str(expected[0])!r}. "
            f"{suggest(expected[0], max(rows, key=_filled))} If the file "
            f"has no header, its columns are named column1 to column{len(names)}."
        )
    check_names(file, names)
    # A separator at the end of the header need not be repeated in the rows.
    needed = max((i + 1 for i, name in enumerate(header) if name), default=len(names))
    keeps_empty = set(map(name_key, names)) <= set(map(name_key, expected))
    below = first if at is None else first[first.index > top.index[at]]
    row = 1
    for whole, following in pairwise(chain([below], grids, [None])):
        assert whole is not None
        grid = _without_empty_rows(whole)
        if following is None and ends_in_totals(grid, options, is_whole=whole is below):
            warnings.warn(f"{file} ends in a row of totals, which is left out.", stacklevel=1)
            grid, whole = grid.iloc[:-1], whole.loc[: grid.index[-2]]
        _check_widths(file, grid, needed, len(names))
        _check_quotes(file, grid, needed)
        emptied = whole.drop(grid.index).iloc[:, needed - 1].dropna().index
        records = whole.loc[grid.index.union(emptied)] if len(emptied) else grid
        frame = records.iloc[:, : len(names)].set_axis(names, axis=1)
        table = Table(file, frame, options, positional=at is None, is_text=True).numbered_from(row)
        row += len(table)
        if len(emptied) and not keeps_empty:
            table = table.take(np.flatnonzero(~records.index.isin(emptied)))
            if len(grid) and emptied[0] < grid.index[-1]:
                message = f"{file} has empty rows between its data, which are not used."
                warnings.warn(message, stacklevel=1)
        yield table


def _with_blanks_quoted(file: Path) -> str:
    text = file.read_text("utf-8").strip("\n")
    file.write_text(re.sub(r"(?m)^$", '""', text), "utf-8", newline="\n")
    return str(file)


def _has_header(cells: duckdb.DuckDBPyRelation, expected: Sequence[object]) -> bool:
    return _header_row(_top_rows(cells.limit(_HEADER_SEARCH_ROWS).df()), expected) is not None


def _top_rows(grid: pd.DataFrame) -> list[list[str]]:
    cells = grid.head(_HEADER_SEARCH_ROWS).to_numpy(object)
    return [[tidy(cell) for cell in row if isinstance(cell, str)] for row in cells]


def _header_row(rows: list[list[str]], expected: Sequence[object]) -> int | None:
    """The first row with the most ``expected`` names. A title can hold one, but fills few cells."""
    wanted, widest = set(map(name_key, expected)), max(map(_filled, rows), default=0)
    ranks = [(len(wanted & set(map(name_key, row))), 2 * _filled(row) > widest) for row in rows]
    return ranks.index(max(ranks)) if rows and max(ranks)[0] else None


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _without_empty_rows(grid: pd.DataFrame) -> pd.DataFrame:
    blank = np.arange(len(grid))
    for _, cells in grid.items():
        blank = blank[(cells.iloc[blank].fillna("").str.strip() == "").to_numpy(bool)]
        if not len(blank):
            return grid
    return grid.drop(grid.index[blank])


def _check_widths(file: str, grid: pd.DataFrame, least: int, most: int) -> None:
    """A row with a field too few or too many has its values under the wrong names."""
    overlong = _without_empty_rows(grid.iloc[:, most:]).index
    uneven = grid[grid.iloc[:, least - 1].isna() | grid.index.isin(overlong)]
    if len(uneven):
        row = uneven.iloc[0].dropna().tolist()
        raise ValueError(
            f"In {file}, the row that starts {row[:3]} has {len(row)} fields, and the table "
            f"{least}. Put quotes around any text that holds the separator, or remove the row."
        )


def _check_quotes(file: str, grid: pd.DataFrame, width: int) -> None:
    """Two stray quotes in one column make a single cell of all the rows between them."""
    for _, cells in grid.items():
        for cell in cells[cells.str.contains("\n", regex=False).fillna(False)]:
            head, *middle, tail = cell.split("\n")
            lines = [head + tail, *filter(None, middle)]
            if len(lines) * (width - 1) >= _SWALLOWED_FIELDS and any(
                all(line.count(mark) == width - 1 for line in lines) for mark in _SEPARATORS
            ):
                raise ValueError(
                    f"In {file}, a quote before {head[:40]!r} is closed only {len(lines)} rows "
                    'later, which joins those rows into one. Remove the quote, or write it as "" '
                    "inside a quoted cell."
                )
