"""Find the table in a grid of text cells, as a CSV file or a spreadsheet holds them."""

import shutil
from collections.abc import Iterator, Sequence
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


def csv_cells(file: Path, options: FileOptions) -> Iterator[pd.DataFrame]:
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
        settings: dict[str, Any] = {"header": False, "all_varchar": True, "comment": ""}
        # No real cell holds the null marker, so that only padding is null.
        settings |= {"null_padding": True, "parallel": False, "na_values": "\x1e"}
        if options.separator is not None:
            settings["sep"] = options.separator
        cells = database.read_csv(str(plain), **settings)
        for batch in cells.to_arrow_reader(CHUNK_CELLS // len(cells.columns)):
            yield batch.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)


def under_header(
    file: Path, options: FileOptions, grids: Iterator[pd.DataFrame], expected: Sequence[object]
) -> Iterator[Table]:
    """The rows below the header, less the empty ones."""
    top = _without_empty_rows(next(grids, pd.DataFrame()))
    if top.empty:
        return
    rows = _top_rows(top)
    at = _header_row(rows, expected)
    header = [""] * int(top.notna().sum(axis=1).median()) if at is None else rows[at]
    names = [name or f"column{i + 1}" for i, name in enumerate(header)]
    if at is None and set(map(name_key, expected)).isdisjoint(names):
        raise ValueError(
            f"{file} has no column {str(expected[0])!r}. "
            f"{suggest(expected[0], max(rows, key=lambda row: sum(map(bool, row))))} If the file "
            f"has no header, its columns are named column1 to column{len(names)}."
        )
    check_names(file, names)
    # A separator at the end of the header need not be repeated in the rows.
    needed = max((i + 1 for i, name in enumerate(header) if name), default=len(names))
    for grid in chain([top if at is None else top.iloc[at + 1 :]], map(_without_empty_rows, grids)):
        _check_widths(file, grid, needed, len(names))
        frame = grid.iloc[:, : len(names)].set_axis(names, axis=1)
        yield Table(str(file), frame, options, positional=at is None)


def _top_rows(grid: pd.DataFrame) -> list[list[str]]:
    cells = grid.head(_HEADER_SEARCH_ROWS).to_numpy(object)
    return [[tidy(cell) for cell in row if isinstance(cell, str)] for row in cells]


def _header_row(rows: list[list[str]], expected: Sequence[object]) -> int | None:
    """A title can hold a column's name too, but fills fewer cells than the header does."""
    wanted = set(map(name_key, expected))
    filled = [sum(map(bool, row)) * bool(wanted & set(map(name_key, row))) for row in rows]
    return int(np.argmax(filled)) if any(filled) else None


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
