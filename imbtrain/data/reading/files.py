"""Read CSV, TSV, Parquet, xlsx, npz and svmlight files as tables."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError
from scipy.sparse import csr_array

from imbtrain.data.options import FileOptions, changed
from imbtrain.data.reading.frames import TableLike, as_table, from_arrow, numbered
from imbtrain.data.reading.grids import csv_cells, sheet_cells, under_header
from imbtrain.data.table import CHUNK_CELLS, Table, check_names

_PARQUET = {".parquet", ".pq"}
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_SVMLIGHT = {".svm", ".svmlight", ".libsvm"}
_UNREADABLE = (
    duckdb.Error,
    pa.ArrowException,
    CalamineError,
    zipfile.BadZipFile,
    EOFError,
    OSError,
)


def is_parquet(path: str | Path) -> bool:
    return not _PARQUET.isdisjoint(map(str.lower, Path(path).suffixes))


def check_reading(options: FileOptions, paths: Sequence[str]) -> None:
    """Refuse a setting for a kind of file that none of ``paths`` is."""
    endings = [{ending.lower() for ending in Path(path).suffixes} for path in paths]
    has_text = any(own.isdisjoint({*_PARQUET, *_WORKBOOKS, *_SVMLIGHT, ".npz"}) for own in endings)
    has_workbook = any(own & _WORKBOOKS for own in endings)
    for name, kind, is_there in (
        ("encoding", "text file", has_text),
        ("separator", "text file", has_text),
        ("sheet", "workbook", has_workbook),
    ):
        if name in changed(options) and not is_there:
            raise ValueError(f"data.{name} is for a {kind}, and there is none. Leave it out.")


def read_table(source: TableLike, options: FileOptions, expected: Sequence[object]) -> Table:
    """A whole file, or rows that are in memory. See :func:`read_chunks`."""
    if not isinstance(source, str | PathLike):
        return as_table(source, options)
    first, *rest = _read_file(fspath(source), options, expected)
    if rest:
        first.frame = pd.concat([first.frame, *(chunk.frame for chunk in rest)])
    return first


def read_chunks(
    source: TableLike, options: FileOptions, expected: Sequence[object]
) -> Iterator[Table]:
    """The rows in order, as one or more tables.

    Args:
        source: A file, whose ending gives its format, or rows that are in memory.
        options: How it is written.
        expected: Names of columns, by which the header is told from a title above it. Where no
            row holds one, the columns are named ``column1``, ``column2`` and so on.
    """
    if isinstance(source, str | PathLike):
        return _read_file(fspath(source), options, expected)
    return iter([as_table(source, options)])


def _read_file(path: str, options: FileOptions, expected: Sequence[object]) -> Iterator[Table]:
    with readable(path, options) as file:
        endings = {ending.lower() for ending in file.suffixes}
        if is_parquet(file):
            tables = read_parquet(file, options)
        elif ".npz" in endings:
            tables = _read_arrays(file, options)
        elif endings & _SVMLIGHT:
            tables = _read_svmlight(file, options)
        elif endings & _WORKBOOKS:
            tables = under_header(file, options, sheet_cells(file, options, expected), expected)
        else:
            tables = under_header(file, options, csv_cells(file, options, expected), expected)
        rows = 0
        for table in tables:
            if len(table):
                table.frame.index = pd.RangeIndex(rows + 1, rows + 1 + len(table))
                rows += len(table)
                yield table
    if not rows:
        raise ValueError(f"{file} has no data rows. Check that it is the right file.")


@contextmanager
def readable(path: str | Path, options: FileOptions) -> Iterator[Path]:
    """The file at ``path``. A failure to read it becomes an error that names it."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(f"There is no file at {file}. Check the path.")
    try:
        yield file
    except UnicodeError as error:
        raise ValueError(
            f"{file} is not {options.encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
            "name its encoding, such as --data.encoding cp1252 or --data.encoding utf-16."
        ) from error
    except _UNREADABLE as error:
        cause = " ".join(str(error).split("Possible")[0].split())[:300]
        raise ValueError(f"{file} cannot be read: {cause}") from error


def read_parquet(
    file: Path, options: FileOptions, shuffle: np.random.Generator | None = None
) -> Iterator[Table]:
    """A Parquet file in chunks. With ``shuffle``, its row groups come in random order."""
    with pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as parquet:
        names = parquet.schema_arrow.names
        check_names(file, names)
        sizes = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
        firsts = np.cumsum([1, *sizes])
        for group in range(len(sizes)) if shuffle is None else shuffle.permutation(len(sizes)):
            row = firsts[group]
            for batch in parquet.iter_batches(CHUNK_CELLS // max(len(names), 1), [group]):
                frame = from_arrow(batch)
                frame.index = pd.RangeIndex(row, row := row + len(frame))
                yield Table(str(file), frame, options)


def _read_arrays(file: Path, options: FileOptions) -> Iterator[Table]:
    """Each one-dimensional array is a column, and so is each column of a wider one."""
    with zipfile.ZipFile(file), np.load(file, allow_pickle=False) as archive:
        arrays = {name: np.atleast_1d(archive[name]) for name in archive}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The arrays in {file} have lengths {lengths}. Give each one row a case.")
    frame = pd.concat([numbered(name, array) for name, array in arrays.items()], axis=1)
    check_names(file, frame.columns)
    yield Table(str(file), frame, options, positional=True)


def _read_svmlight(file: Path, options: FileOptions) -> Iterator[Table]:
    from sklearn.datasets import load_svmlight_file  # slow to import

    try:
        # Read as zero-based whatever it is, so that an index means the same in every file.
        features, labels = load_svmlight_file(str(file), dtype=np.float32, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{file} is not lines of 'label index:value ...': {error}") from error
    labels = labels.astype(int) if (labels % 1 == 0).all() else labels
    yield Table(str(file), pd.DataFrame({"target": labels}), options, csr_array(features))
