"""Read a file, or rows that are in memory, as tables."""

import lzma
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError
from scipy.sparse import csr_array

from imbtrain.data.options import FileOptions, changed
from imbtrain.data.reading.arff import is_arff, read_arff
from imbtrain.data.reading.folders import read_folder
from imbtrain.data.reading.frames import TableLike, as_table, from_pandas, numbered
from imbtrain.data.reading.grids import csv_cells, opened, sheet_cells, under_header
from imbtrain.data.reading.notation import IsParsed, with_notation
from imbtrain.data.reading.parquet import is_parquet, read_parquet
from imbtrain.data.table import Notation, Table, check_names, vector_of

_UNKNOWN = Notation()
_NO_TABLE = re.compile(r"/$|(^|/)(\.|__MACOSX/|(readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_SVMLIGHT = {".svm", ".svmlight", ".libsvm"}
_UNREADABLE = (
    duckdb.Error,
    pa.ArrowException,
    CalamineError,
    zipfile.BadZipFile,
    pd.errors.ParserError,
    lzma.LZMAError,
    EOFError,
    OSError,
)


def check_reading(options: FileOptions, paths: Sequence[str]) -> None:
    """Refuse a setting for a kind of file that none of ``paths`` is."""
    files = (path for path in paths if not Path(path).expanduser().is_dir())
    endings = [_endings(file) for file in files if not is_parquet(file)]
    has_text = any(own.isdisjoint({*_WORKBOOKS, *_SVMLIGHT, ".npz"}) for own in endings)
    has_workbook = any(own & {*_WORKBOOKS, ".zip"} for own in endings)
    for name, kind, is_there in (
        ("encoding", "text file", has_text),
        ("separator", "text file", has_text),
        ("sheet", "workbook", has_workbook),
    ):
        if name in changed(options) and not is_there:
            raise ValueError(f"data.{name} is for a {kind}, and there is none. Leave it out.")


def read_table(
    source: TableLike,
    options: FileOptions,
    expected: Sequence[object],
    is_parsed: IsParsed = lambda name: True,
    usual: Notation = _UNKNOWN,
) -> Table:
    """A whole file, or rows that are in memory. See :func:`read_chunks`."""
    table, *rest = _chunks(source, options, expected)
    if rest:
        frame = pd.concat([table.frame, *(chunk.frame for chunk in rest)])
        for name in {vector_of(name) for name in frame if name.endswith("[0]")} & set(frame):
            replace(table, frame=frame[[name]]).column(f"{name}[0]", "a vector")  # may refuse
            del frame[name]
        table = replace(table, frame=frame)
    return next(with_notation(lambda: [table], is_parsed, usual))


def read_chunks(
    source: TableLike,
    options: FileOptions,
    expected: Sequence[object],
    is_parsed: IsParsed = lambda name: True,
    usual: Notation = _UNKNOWN,
) -> Iterator[Table]:
    """The rows in order, as one or more tables.

    Args:
        source: A file, whose ending gives its format, or rows that are in memory.
        options: How it is written.
        expected: Names of columns, by which the header is told from a title above it. Where no
            row holds one, the columns are named ``column1``, ``column2`` and so on.
        is_parsed: Whether a column may show how numbers and dates are written.
        usual: The notation to assume where none does.
    """
    return with_notation(lambda: _chunks(source, options, expected), is_parsed, usual)


def _chunks(source: TableLike, options: FileOptions, expected: Sequence[object]) -> Iterator[Table]:
    if not isinstance(source, str | PathLike):
        yield as_table(source, options)
        return
    has_rows = False
    with readable(fspath(source), options) as file, _unzipped(file) as inner:
        for table in filter(len, _read_file(inner, str(file), options, expected)):
            has_rows = True
            yield table
    if not has_rows:
        raise ValueError(f"{file} has no data rows. Check that it is the right file.")


def _read_file(
    file: Path, name: str, options: FileOptions, expected: Sequence[object]
) -> Iterator[Table]:
    endings = _endings(file)
    if is_parquet(file):
        return read_parquet(file, options)
    if file.is_dir():
        return iter([read_folder(file, options)])
    if ".npz" in endings:
        return _read_arrays(file, options)
    if endings & _SVMLIGHT:
        return _read_svmlight(file, options)
    if is_arff(file, options):
        return iter([read_arff(file, options)])
    cells = sheet_cells if endings & _WORKBOOKS else csv_cells
    return under_header(name, options, cells(file, options, expected), expected)


def _endings(path: str | Path) -> set[str]:
    return set(map(str.lower, Path(path).suffixes))


@contextmanager
def _unzipped(file: Path) -> Iterator[Path]:
    """The one table in a zip archive, or any other file itself."""
    if file.suffix.lower() != ".zip":
        yield file
        return
    with zipfile.ZipFile(file) as archive, TemporaryDirectory() as folder:
        names = [name for name in archive.namelist() if not _NO_TABLE.search(name)]
        if len(names) != 1:
            raise ValueError(f"{file} holds the files {names[:10]}. Unzip it, and name one table.")
        yield Path(archive.extract(names[0], folder))


@contextmanager
def readable(path: str | Path, options: FileOptions) -> Iterator[Path]:
    """The file at ``path``. A failure to read it becomes an error that names it."""
    file = Path(path).expanduser()
    if not file.exists():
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


def _read_arrays(file: Path, options: FileOptions) -> Iterator[Table]:
    """Each one-dimensional array is a column, and so is each column of a wider one."""
    with zipfile.ZipFile(file), np.load(file, allow_pickle=False) as archive:
        arrays = {name: np.atleast_1d(archive[name]) for name in archive}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The arrays in {file} have lengths {lengths}. Give each one row a case.")
    frame = pd.concat([numbered(name, array) for name, array in arrays.items()], axis=1)
    check_names(file, frame.columns)
    yield Table(str(file), from_pandas(frame), options, positional=True).numbered_from(1)


def _read_svmlight(file: Path, options: FileOptions) -> Iterator[Table]:
    from sklearn.datasets import load_svmlight_file  # slow to import

    try:
        # Read as zero-based whatever it is, so that an index means the same in every file.
        with opened(file, "rb") as lines:
            features, labels = load_svmlight_file(lines, dtype=np.float32, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{file} is not lines of 'label index:value ...': {error}") from error
    labels = labels.astype(int) if (labels % 1 == 0).all() else labels
    frame = pd.DataFrame({"target": labels})
    yield Table(str(file), frame, options, csr_array(features)).numbered_from(1)
