"""Find the table in a grid of text cells, as a CSV file or a spreadsheet holds them."""

import shutil
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa

from imbtrain.data.options import FileOptions
from imbtrain.data.table import CHUNK_CELLS, MAX_COLUMNS, Table, check_names, name_key, suggest
from imbtrain.data.values import tidy

_HEADER_SEARCH_ROWS = 50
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
        compression = fsspec.utils.infer_compression(file.name)
        local = fsspec.filesystem("file")
        with (
            fsspec.core.OpenFile(local, str(file), "rt", compression, options.encoding) as source,
            plain.open("w", encoding="utf-8", newline="\n") as copy,
        ):
            line = source.readline(100 * MAX_COLUMNS)
            check_names(file, list(map(str, range(max(map(line.count, ",;\t|")) + 1))))
            copy.write(line)
            shutil.copyfileobj(source, copy)
        read = partial(database.read_csv, str(plain), **_CSV_SETTINGS)
        cells = read(sep=options.separator)
        if options.separator is None and not _has_header(cells, expected):
            # Decimal commas in every column can pass for the separator.
            others = (read(sep=mark) for mark in ";\t" if mark in line)
            cells = next((other for other in others if _has_header(other, expected)), cells)
        for batch in cells.to_arrow_reader(CHUNK_CELLS // len(cells.columns)):
            yield batch.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)


def under_header(
    file: Path, options: FileOptions, grids: Iterator[pd.DataFrame], expected: Sequence[object]
) -> Iterator[Table]:
    """The rows below the header, less the empty ones."""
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
    for whole in chain([first if at is None else first[first.index > top.index[at]]], grids):
        grid = _without_empty_rows(whole)
        emptied = whole.drop(grid.index).iloc[:, needed - 1].dropna().index
        if len(grid) and (emptied < grid.index[-1]).any():
            warnings.warn(
                f"{file} has empty rows between its data, which are skipped.", stacklevel=1
            )
        _check_widths(file, grid, needed, len(names))
        frame = grid.iloc[:, : len(names)].set_axis(names, axis=1)
        yield Table(str(file), frame, options, positional=at is None)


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


def _check_widths(file: Path, grid: pd.DataFrame, least: int, most: int) -> None:
    """A row with a field too few or too many has its values under the wrong names."""
    overlong = _without_empty_rows(grid.iloc[:, most:]).index
    uneven = grid[grid.iloc[:, least - 1].isna() | grid.index.isin(overlong)]
    if len(uneven):
        row = uneven.iloc[0].dropna().tolist()
        raise ValueError(
            f"In {file}, the row that starts {row[:3]} has {len(row)} fields, and the table "
            f"{least}. Put quotes around any text that holds the separator, or remove the row."
        )
