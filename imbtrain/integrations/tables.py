"""Turn frames, arrays and labels into numbers, and resampled numbers back into what came in."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from imbtrain.functional import Resampled
from imbtrain.functional.tensors.sparse import to_scipy
from imbtrain.functional.tensors.tables import as_table


def encode_labels(y: Any) -> tuple[np.ndarray, list[Any]]:
    """Each row's class index, and the classes' names. Those of one-hot labels are the columns'."""
    if scipy.sparse.issparse(y):
        y = y.toarray()
    values = np.asarray(y, dtype=object if isinstance(y, Sequence) else None)
    if values.ndim == 2 and values.shape[1] > 1:
        is_set = values == 1
        if (is_set.sum(1) == 1).all() and (is_set | (values == 0)).all():
            return is_set.argmax(1), list(getattr(y, "columns", range(values.shape[1])))
    if not values.ndim or values.size != len(values):
        raise ValueError(
            f"y has shape {values.shape} and is not one-hot. Pass one class for each row."
        )
    codes, names = pd.factorize(pd.Series(values.ravel()), sort=True)
    if (codes < 0).any():
        raise ValueError(f"y has no class in row {codes.argmin()}. Drop the rows without one.")
    for name in names:
        if isinstance(name, float) and not name.is_integer():
            raise ValueError(f"y holds {name}, which is no class. Cut a measurement into classes.")
    return codes, names.tolist()


def encode_rows(
    rows: Any, names: list[Any], categorical: Collection[int], counts: Collection[int]
) -> "Matrix | Frame":
    """``rows`` as numbers, given the positions of the columns declared as categories or counts."""
    if scipy.sparse.issparse(rows):
        return Matrix(rows, names)
    is_numeric = isinstance(rows, np.ndarray) and rows.dtype.kind in "iuf"
    if is_numeric and np.isfinite(rows[:, list(categorical)]).all():
        return Matrix(rows, names)
    return Frame(rows, names, categorical, counts)


class Matrix:
    """A dense or sparse array of numbers, which a resampling function takes as it is."""

    def __init__(self, rows: Any, names: list[Any]) -> None:
        _refuse_gaps(rows, names)
        self.rows, self.x = rows, as_table(rows, "X")
        self.categorical: list[int] = []

    def decode(self, result: Resampled) -> Any:
        """The rows of ``result``, of the input's class and type."""
        if result.x.is_sparse:
            return type(self.rows)(to_scipy(result.x), dtype=self.rows.dtype)
        return result.x.numpy().astype(self.rows.dtype, copy=False)


class Frame:
    """Columns of any types, in a pandas or Polars frame, an array or a list of rows.

    Attributes:
        x: The columns as float64, ``(N, D)``, with codes for categories.
        categorical: The positions of the columns that hold codes.
    """

    def __init__(
        self, rows: Any, names: list[Any], categorical: Collection[int], counts: Collection[int]
    ) -> None:
        self.rows, self.frame = rows, _to_pandas(rows)
        self.columns: list[_Category | _Number] = []
        for place, (_, column) in enumerate(self.frame.items()):
            if isinstance(column.dtype, pd.SparseDtype):
                column = column.sparse.to_dense()
            number = _as_number(column)
            if place in counts and (number is None or number.is_time):
                raise ValueError(
                    f"count_columns names {names[place]!r}, of type {column.dtype}. "
                    "Name only columns of whole numbers from 0."
                )
            # pd.get_dummies may write a category as numbers.
            is_flag = hasattr(rows, "columns") and place not in counts and _is_flag(number)
            if number is None or is_flag or place in categorical:
                self.columns.append(_Category(column, names[place]))
            else:
                self.columns.append(number)
        self.categorical = [i for i, c in enumerate(self.columns) if isinstance(c, _Category)]

        x = np.column_stack([column.values for column in self.columns])
        _refuse_gaps(x, names)
        # A time has no natural unit, so it gets the weight of a typical column of numbers.
        numbers = {i: c for i, c in enumerate(self.columns) if isinstance(c, _Number)}
        spreads = x.std(0)
        typical = [spreads[i] for i, c in numbers.items() if spreads[i] and not c.is_time]
        self.scales = np.ones(len(names))
        for place, number in numbers.items():
            if number.is_time and spreads[place]:
                self.scales[place] = np.median(typical or 1.0) / spreads[place]
        self.x = as_table(x * self.scales, "X")

    def decode(self, result: Resampled) -> Any:
        """The rows of ``result``, in the input's container and types."""
        columns = [self._decode(place, result) for place in range(len(self.columns))]
        frame = pd.concat(columns, axis=1).set_axis(self.frame.columns, axis=1)
        if isinstance(self.rows, pd.DataFrame):
            return frame
        if isinstance(self.rows, np.ndarray):
            return frame.to_numpy(self.rows.dtype)
        if isinstance(self.rows, Sequence):
            return frame.to_numpy().tolist()
        return type(self.rows)(frame).cast(self.rows.schema)

    def _decode(self, place: int, result: Resampled) -> pd.Series:
        column, pool = self.columns[place], self.frame.iloc[:, place]
        values = result.x[:, place]
        # A value that was not changed is copied, since float64 may have rounded it.
        changed = ((values != self.x[result.source, place]) & (result.partner >= 0)).numpy()
        new, picks = values.numpy()[changed] / self.scales[place], result.source.numpy().copy()
        if isinstance(column, _Category):
            picks[changed] = column.rows_holding(new)
        elif len(new):
            picks[changed] = len(pool) + np.arange(len(new))
            pool = pd.concat([pool, column.decode(new).astype(pool.dtype)])
        return pool.take(picks).reset_index(drop=True)


class _Category:
    """A column as codes. A missing value has one too, and flags keep their 0 and 1."""

    def __init__(self, column: pd.Series, name: Any) -> None:
        try:
            codes, levels = pd.factorize(column)
        except (TypeError, pa.ArrowException) as error:
            raise TypeError(
                f"Column {name!r} holds values that are neither numbers nor categories, such as "
                "lists. Drop or encode it, or use random_oversample or random_undersample."
            ) from error
        self.values = np.where(codes < 0, max(len(levels), 2), codes)
        if len(levels) and levels[0] == 1:  # codes go by first appearance
            self.values = np.where(self.values < 2, 1 - self.values, self.values)

    def rows_holding(self, codes: np.ndarray) -> np.ndarray:
        """An input row with each of ``codes``."""
        known, rows = np.unique(self.values, return_index=True)
        if not np.isin(codes, known).all():
            raise ValueError(
                "method blended category codes. Make it keep the columns that it is given as "
                "categorical, or take that argument away."
            )
        return rows[known.searchsorted(codes)]


class _Number:
    """A column of numbers or times as float64, with NaN for a gap."""

    def __init__(self, column: pa.Array) -> None:
        self.type, self.is_time = column.type, pa.types.is_temporal(column.type)
        self.origin, self.step = 0, 1
        self.stored = column.view(f"int{self.type.bit_width}") if self.is_time else column
        self.values = self.stored.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if self.is_time and not column.null_count:
            # Counting in the column's own step keeps whole days whole.
            ticks = self.stored.to_numpy()
            self.origin = int(ticks.min())
            ticks = (ticks - self.origin).astype(np.uint64)  # int64 spans 292 years of nanoseconds
            self.step = int(np.gcd.reduce(ticks)) or 1
            self.values = ticks / self.step

    def decode(self, values: np.ndarray) -> pd.Series:
        """``values`` in the column's type. All but floats stay within the column's range."""
        if pa.types.is_decimal(self.type):
            values = values.clip(self.values.min(), self.values.max())
        if not pa.types.is_integer(self.stored.type):
            return pa.array(values).cast(self.type, safe=False).to_pandas()
        # Python's integers cannot overflow where float64 has rounded past a type's end.
        known = self.stored.to_numpy()
        whole = np.frompyfunc(round, 1, 1)(values) * self.step + self.origin
        whole = whole.clip(int(known.min()), int(known.max())).astype(known.dtype)
        return pa.array(whole).view(self.type).to_pandas()


def _as_number(column: pd.Series) -> _Number | None:
    """``column`` as numbers, if that is what it holds. Arrow sees through every pandas type."""
    try:
        values = pa.array(column)
    except (pa.ArrowException, OverflowError, TypeError):  # objects of mixed types
        return None
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal
    return _Number(values) if any(is_kind(values.type) for is_kind in kinds) else None


def _is_flag(number: _Number | None) -> bool:
    return number is not None and not number.is_time and bool(np.isin(number.values, (0, 1)).all())


def _to_pandas(rows: Any) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows
    if hasattr(rows, "to_pandas"):
        return rows.to_pandas(use_pyarrow_extension_array=True)
    holds_objects = isinstance(rows, Sequence) or rows.dtype == object
    return pd.DataFrame(rows, dtype=object if holds_objects else None)


def _refuse_gaps(x: Any, names: list[Any]) -> None:
    if scipy.sparse.issparse(x):
        entries = x.tocoo()
        rows, columns = (axis[~np.isfinite(entries.data)] for axis in (entries.row, entries.col))
    else:
        rows, columns = np.nonzero(~np.isfinite(x))
    if len(rows):
        raise ValueError(
            f"Column {names[columns[0]]!r} is missing or infinite in row {rows[0]}, counting from "
            "0, and this method computes with the values. Fill in the gaps first, as with a "
            "SimpleImputer, or use random_undersample, or random_oversample without noise."
        )
