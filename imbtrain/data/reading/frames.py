"""Read DataFrames, Arrow tables, arrays and sparse matrices as tables."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.api import types
from scipy.sparse import csr_array, issparse

from imbtrain.data.options import FileOptions
from imbtrain.data.table import Table, check_names, is_plain

# A file's path, a pandas or Polars DataFrame, an Arrow table, an array or a sparse matrix.
TableLike: TypeAlias = Any

_SOURCE = "The table"
_READABLE = (pd.StringDtype, pd.CategoricalDtype, pd.DatetimeTZDtype)


def is_frame(rows: object) -> bool:
    return hasattr(rows, "columns")


def as_table(rows: TableLike, options: FileOptions) -> Table:
    """An array's columns are ``column1``, ``column2`` and so on, as in a file with no header."""
    sparse = None
    if issparse(rows):
        frame, sparse = pd.DataFrame(index=range(rows.shape[0])), csr_array(rows)
    elif isinstance(rows, pd.DataFrame):
        frame = from_pandas(rows)
    elif is_frame(rows):
        frame = from_arrow(pa.table(rows))
    else:
        array = np.asarray(rows)
        if array.ndim != 2:
            raise ValueError(
                f"The rows have shape {array.shape}. Pass a DataFrame, or an array (N, columns)."
            )
        names = [f"column{i + 1}" for i in range(array.shape[1])]
        frame = from_pandas(pd.DataFrame(array, columns=names))
    if not len(frame):
        raise ValueError(f"{_SOURCE} has no rows. Pass at least one.")
    positional = sparse is None and not is_frame(rows)
    return Table(_SOURCE, frame, options, sparse, positional).numbered_from(1)


def from_arrow(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """A list of numbers in each row, such as an embedding, gives a column for each place."""
    check_names(_SOURCE, table.schema.names)
    parts = []
    for name, cells in zip(table.schema.names, table.columns, strict=True):
        if (vectors := _vectors(cells)) is not None:
            parts.append(numbered(name, vectors))
        elif pa.types.is_integer(cells.type):
            # With gaps they would become floats, and long ids would lose their last digits.
            parts.append(pd.Series(pd.arrays.ArrowExtensionArray(cells), name=name))
        else:
            parts.append(_readable(cells.to_pandas(date_as_object=False).rename(name)))
    return pd.concat(parts, axis=1)


def numbered(name: str, array: NDArray[Any]) -> pd.DataFrame:
    flat = array.reshape(len(array), np.prod(array.shape[1:], dtype=int))
    names = [name] if flat.shape[1] == 1 else [f"{name}[{i}]" for i in range(flat.shape[1])]
    return pd.DataFrame(flat, columns=names)


def from_pandas(frame: pd.DataFrame) -> pd.DataFrame:
    given = frame.columns.tolist()
    check_names(_SOURCE, names := list(map(str, given)))
    if not all(type(name) is str for name in given):
        frame = frame.set_axis(names, axis=1)
    if all(
        is_plain(kind, "biufM") or isinstance(kind, _READABLE) for kind in frame.dtypes.tolist()
    ):
        return frame
    frame = frame.reset_index(drop=True)
    parts = []
    for name, cells in frame.items():
        first = next(iter(cells.dropna()), None) if cells.dtype == object else None
        is_arrow = isinstance(cells.dtype, pd.ArrowDtype) or isinstance(first, list | np.ndarray)
        parts.append(from_arrow(pa.table({name: cells})) if is_arrow else _readable(cells))
    return pd.concat(parts, axis=1)


def _readable(cells: pd.Series) -> pd.Series:
    """A column as numbers, flags, timestamps, categories or text."""
    if isinstance(cells.dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
    cells = cells.infer_objects()
    if types.is_complex_dtype(cells):
        raise ValueError(f"Column {cells.name!r} holds complex numbers. Split it into two.")
    if types.is_timedelta64_dtype(cells):
        return cells.dt.total_seconds()
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dt.to_timestamp()
    if cells.dtype != object and cells.dtype.kind != "S":
        return cells
    if types.infer_dtype(cells) in ("floating", "mixed-integer-float", "decimal"):
        return cells.astype("Float64")
    return cells.map(_as_text, "ignore")


def _as_text(cell: object) -> str:
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def _vectors(cells: pa.Array | pa.ChunkedArray) -> NDArray[Any] | None:
    """A column of lists of one length as a matrix, with NaN for a list that is absent or empty."""
    item = getattr(cells.type, "value_type", pa.null())
    if not (pa.types.is_nested(cells.type) and pa.types.is_floating(item)):
        return None
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy(zero_copy_only=False)
    widths = np.unique(lengths[lengths > 0])
    if len(widths) > 1:
        return None
    values = pc.list_flatten(cells).to_numpy(zero_copy_only=False)
    matrix = np.full((len(cells), widths.max(initial=1)), np.nan, values.dtype)
    matrix[lengths > 0] = values.reshape(-1, matrix.shape[1])
    return matrix
