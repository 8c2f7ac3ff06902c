"""Turn a table's columns into a matrix that a network can learn from."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from imbtrain.data.table import Table, name_key
from imbtrain.data.values import Column
from imbtrain.functional.resampling.columns import two_valued_columns

MAX_LEVELS = 128
MAX_SPARSE_COLUMNS = 100_000
_FEW_VALUES = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$)|[a-z]I[dD]$|^index$")
_INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: \d+(\.\d+)?")
_DAYS_IN_CYCLES = (365.2425, 7.0, 1.0)


@dataclass
class Feature:
    """How one column is encoded.

    A number ``x`` becomes ``(asinh((x - centre) / scale) - shift) / spread``, which is linear
    near the middle and logarithmic in a heavy tail. A date is such a number of days, with its place
    in the year, week and day. A grade is a number with so few values that a new one, such as
    ``4+``, is no error. A category is one-hot over its commonest ``levels``.
    """

    name: str
    kind: Literal["number", "grade", "date", "category"]
    centre: float = 0.0
    scale: float = 1.0
    shift: float = 0.0
    spread: float = 1.0
    marks_missing: bool = False
    cycles: list[float] = field(default_factory=list)
    levels: list[str] = field(default_factory=list)

    @property
    def width(self) -> int:
        values = len(self.levels) if self.kind == "category" else 1 + 2 * len(self.cycles)
        return values + self.marks_missing

    def encode(self, table: Table, out: NDArray[np.float32]) -> None:
        """Fill ``out``, which is zero and ``(N, width)``. Missing and unseen values stay zero."""
        role = "a feature of the model"
        if self.kind == "category":
            keys = table.column(self.name, role).keys
            missing = keys.isna().to_numpy()
            codes = keys.cat.set_categories(self.levels).cat.codes.to_numpy()
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
        else:
            values = self._values(table, role)
            missing = np.isnan(values)
            parts = [(self._squashed(values) - self.shift) / self.spread]
            for days in self.cycles:
                parts += [wave(2 * np.pi * values / days) for wave in (np.sin, np.cos)]
            for index, part in enumerate(parts):
                out[:, index] = np.where(missing, 0, part)
        if self.marks_missing:
            out[:, -1] = missing

    def _values(self, table: Table, role: str) -> NDArray[np.float64]:
        if self.kind == "date":
            return table.column(self.name, role).days(table.notation.day_first)
        if self.kind == "number":
            return table.numbers(self.name, role)
        values, unread = table.column(self.name, role).numbers(table.notation.decimal)
        if len(unread):
            message = (
                f"Column {self.name!r} holds the new value {unread.iloc[0]!r}, read as missing."
            )
            warnings.warn(message, stacklevel=1)
        return values

    def _squashed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.arcsinh(np.clip((values - self.centre) / self.scale, -1e30, 1e30))

    @classmethod
    def for_values(
        cls, name: str, kind: Literal["number", "grade", "date"], values: NDArray[np.float64]
    ) -> "Feature":
        known = values[~np.isnan(values)]
        centre = float(np.median(known))
        offsets = np.abs(known - centre)
        # Leaving out the rows at the centre gives a mostly-zero column a usable scale.
        feature = cls(name, kind, centre, 2 * float(np.median(offsets[offsets > 0])))
        squashed = feature._squashed(known)
        feature.shift = float(squashed.mean())
        # The floor keeps a nearly constant column's few other values from becoming huge.
        feature.spread = max(float(squashed.std()), 0.1)
        feature.marks_missing = len(known) < len(values)
        if kind == "date":
            span = np.ptp(known)
            feature.cycles = [d for d in _DAYS_IN_CYCLES if span > d and np.ptp(known % d) > 0]
        return feature


@dataclass
class Encoder:
    """The features of a table, or the used columns of a sparse file with a scale for each."""

    features: list[Feature] = field(default_factory=list)
    sparse_columns: list[int] = field(default_factory=list)
    sparse_scales: list[float] = field(default_factory=list)

    @classmethod
    def fit(
        cls, table: Table, names: Sequence[str], categorical: Collection[str], keep: Collection[str]
    ) -> tuple["Encoder", dict[str, str]]:
        """Learn from training rows. Also returns why each unused column was left out."""
        if table.sparse is not None:
            return cls._fit_sparse(table.sparse), {}
        # Sorted, so that the order of a file's columns does not change the model.
        found = {
            name: _fit_column(table, name, name in categorical, name in keep)
            for name in sorted(names, key=name_key)
        }
        features = [feature for feature in found.values() if isinstance(feature, Feature)]
        return cls(features), {name: why for name, why in found.items() if isinstance(why, str)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Encoder":
        features = [Feature(**feature) for feature in state["features"]]
        return cls(features, state["sparse_columns"], state["sparse_scales"])

    @property
    def width(self) -> int:
        return len(self.sparse_columns) + sum(feature.width for feature in self.features)

    def discrete_columns(self, x: Tensor | csr_array) -> list[list[int]]:
        """What a blend of encoded rows ``x`` must keep whole: each category, and each flag."""
        if not isinstance(x, Tensor):
            return []
        groups, start, is_flag = [], 0, two_valued_columns(x).tolist()
        for feature in self.features:
            columns, start = list(range(start, start + feature.width)), start + feature.width
            flags = [[column] for column in columns if is_flag[column]]
            groups += [columns] if feature.kind == "category" else flags
        return groups

    def encode(self, table: Table) -> Tensor | csr_array:
        """The table's rows as float32, ``(N, width)``."""
        if self.sparse_columns:
            return self._encode_sparse(table)
        matrix = np.zeros((len(table), self.width), np.float32, order="F")  # filled by column
        start = 0
        for feature in self.features:
            feature.encode(table, matrix[:, start : start + feature.width])
            start += feature.width
        return torch.from_numpy(matrix).contiguous()

    @classmethod
    def _fit_sparse(cls, matrix: csr_array) -> "Encoder":
        sizes = np.abs(matrix.data.astype(np.float64))
        used = np.isfinite(sizes) & (sizes > 0)
        columns, place = np.unique(matrix.indices[used], return_inverse=True)
        if len(columns) > MAX_SPARSE_COLUMNS:
            raise ValueError(
                f"The data uses {len(columns):,} sparse columns, over the limit of "
                f"{MAX_SPARSE_COLUMNS:,}. Hash them into fewer, or drop the rarest."
            )
        scales = np.exp(np.bincount(place, np.log(sizes[used])) / np.bincount(place))
        return cls([], columns.tolist(), scales.tolist())

    def _encode_sparse(self, table: Table) -> csr_array:
        if table.sparse is None:
            raise ValueError(f"The model reads sparse rows, and {table.source} has none.")
        cells, columns = table.sparse.tocoo(), np.array(self.sparse_columns)
        place = np.searchsorted(columns, cells.col).clip(max=len(columns) - 1)
        known = (columns[place] == cells.col) & np.isfinite(cells.data)
        values = np.arcsinh(cells.data[known] / np.array(self.sparse_scales)[place[known]])
        where = (cells.row[known], place[known])
        return csr_array((values.astype(np.float32), where), shape=(len(table), len(columns)))


def _fit_column(table: Table, name: str, categorical: bool, keep: bool) -> Feature | str:
    """A column's encoding, or the reason to leave it out."""
    column = table.column(name, "a feature")
    if keep and not categorical and _is_free_text(column):
        raise ValueError(
            f"data.keep lists {name!r}, which holds free text that no model here can read. Drop "
            "it, replace it by its embedding, or list it in data.categorical."
        )
    if _INDEX_NAME.fullmatch(name) and not keep:
        return "unnamed, such as a row index"
    if categorical or (_ID_NAME.search(name) and not keep):
        return _fit_category(column, keep or categorical)
    if not column.holds_numbers and column.looks_like_dates():
        days = column.days(table.notation.day_first)
        return (
            Feature.for_values(name, "date", days) if _varies(days) else _fit_category(column, keep)
        )
    if column.holds_words() or column.cells.dtype == "category":
        return _fit_category(column, keep)
    values, unread = column.numbers(table.notation.decimal)
    known = values[~np.isnan(values)]
    distinct = len(np.unique(known))
    # A few different words among many numbers are slips; many, as in ticket codes, are text.
    slips = unread.nunique() <= max(_FEW_VALUES, len(known) / 20) and len(unread) < len(known)
    if len(unread) and slips and distinct > _FEW_VALUES:
        raise column.refuse(
            unread,
            "a number",
            "Correct it, list it in data.missing if it means a missing value, or list the "
            "column in data.categorical or data.drop.",
        )
    if len(unread) or not _varies(values):
        return _fit_category(column, keep)
    if not keep and _counts_rows(values):
        return "an identifier"
    return Feature.for_values(name, "number" if distinct > _FEW_VALUES else "grade", values)


def _fit_category(column: Column, keep: bool) -> Feature | str:
    counts = column.keys.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    has_gaps = bool(column.keys.isna().any())
    if len(counts) + has_gaps < 2:
        return "constant"
    if not keep and len(counts) > max(_FEW_VALUES, counts.sum() / 2):
        return "an identifier or free text"
    levels = sorted(counts.index[:MAX_LEVELS])
    return Feature(column.name, "category", marks_missing=has_gaps, levels=levels)


def _is_free_text(column: Column) -> bool:
    if column.holds_numbers or column.looks_like_dates():
        return False
    texts = column.keys.cat.categories
    seldom_repeats = len(texts) > max(_FEW_VALUES, column.keys.count() / 2)
    return seldom_repeats and bool(np.median(texts.str.count(" ")) >= 2)


def _varies(values: NDArray[np.float64]) -> bool:
    known = values[~np.isnan(values)]
    return len(known) > 0 and bool(known.min() < known.max())


def _counts_rows(values: NDArray[np.float64]) -> bool:
    """Distinct whole numbers that run in order or fill their range, as row numbers do."""
    if len(values) <= _FEW_VALUES or (values % 1 != 0).any():
        return False
    steps = np.diff(values)
    in_order = (steps > 0).all() or (steps < 0).all()
    return bool(in_order or (np.ptp(values) < 4 * len(values) == 4 * len(np.unique(values))))
