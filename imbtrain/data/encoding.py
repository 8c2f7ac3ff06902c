"""Turn a table's columns into a matrix that a network can learn from."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from imbtrain.data.table import CHUNK_CELLS, Table, name_key, vector_of
from imbtrain.data.values import Column, Zone
from imbtrain.functional.resampling.columns import two_valued_columns

MAX_LEVELS = 128
MAX_SPARSE_COLUMNS = 100_000
SPLIT_TIME = "the time that rows are split by"
_FEW_VALUES = 20
_ROLE = "a feature of the model"
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$)|[a-z]I[dD]$|^index$")
_INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: \d+(\.\d+)?")
_DAYS_IN_CYCLES = (365.2425, 7.0, 1.0)


@dataclass
class Feature:
    """How one column is encoded.

    A number ``x`` becomes ``(asinh((x - centre) / scale) - shift) / spread``, which is linear
    near the middle and logarithmic in a heavy tail. A date is such a number of days, with its place
    in the year, week and day. A grade is a number with so few values that a new one, such as
    ``4+``, is no error. A category is one-hot over its commonest ``levels``.

    Attributes:
        reach: What minus and plus infinity become: a little beyond the training rows.
        zone: What the training rows' times named, if that is known.
        has_trend: False for the date that rows are split by, whose later values are all new.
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
    reach: list[float] = field(default_factory=lambda: [-20.0, 20.0])
    zone: Zone | None = None
    has_trend: bool = True

    @property
    def width(self) -> int:
        values = len(self.levels) if self.is_category else self.has_trend + 2 * len(self.cycles)
        return values + self.marks_missing

    @property
    def is_category(self) -> bool:
        return self.kind == "category"

    def column(self, table: Table) -> Column:
        return table.column(self.name, _ROLE)

    def encode(self, table: Table, out: NDArray[np.float32]) -> int:
        """Fill ``out``, which is zero and ``(N, width)``. Returns how many cells stay zero.

        Those are the missing and the unseen values.
        """
        if self.is_category:
            column = self.column(table)
            missing, codes = column.keys.isna().to_numpy(), column.places(self.levels)
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
            unknown = codes < 0
        else:
            values = self.values(table)
            missing, unknown = np.isnan(values), self.is_unknown(values)
            scaled = (self._squashed(values) - self.shift) / self.spread
            scaled[np.isneginf(values)], scaled[np.isposinf(values)] = self.reach
            parts = [scaled] * self.has_trend
            for days in self.cycles:
                parts += [wave(2 * np.pi * values / days) for wave in (np.sin, np.cos)]
            for index, part in enumerate(parts):
                out[:, index] = np.where(missing, 0, part)
        if self.marks_missing:
            out[:, -1] = missing
        return int(unknown.sum())

    def values(self, table: Table) -> NDArray[np.float64]:
        """The numbers or days of a column that is no category."""
        if self.kind == "date":
            column = self.column(table)
            self._check_zone(column)
            return column.days(table.notation.day_first, local=self.zone == "none")
        if self.kind == "number":
            return table.numbers(self.name, _ROLE)
        values, unread = self.column(table).numbers(table.notation.decimal)
        if len(unread):
            message = (
                f"Column {self.name!r} holds the new value {unread.iloc[0]!r}, read as missing."
            )
            warnings.warn(message, stacklevel=1)
        return values

    def is_unknown(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which values are missing or, where the hour matters, may have lost it."""
        return np.isnan(values) | (values % 1 == 0 if 1 in self.cycles else False)

    def _check_zone(self, column: Column) -> None:
        zones = self.zone, column.zone
        # Times that name no zone were most likely in UTC, but those that lost it may be local.
        is_lost = zones == ("utc", "none") and 1 in self.cycles
        if not (is_lost or set(zones) == {"none", "offset"}) or column.options.timezone:
            return
        if column.text.notna().any():
            here, there = ("no", "one") if column.zone == "none" else ("a", "none")
            raise ValueError(
                f"Column {self.name!r} names {here} time zone, and training rows named {there}. "
                "Say which zone the times without one are in, as in --data.timezone Europe/Berlin."
            )

    def _squashed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.arcsinh(np.clip((values - self.centre) / self.scale, -1e30, 1e30))

    @classmethod
    def for_values(
        cls, name: str, kind: Literal["number", "grade", "date"], values: NDArray[np.float64]
    ) -> "Feature":
        known = values[np.isfinite(values)]
        centre = float(np.median(known))
        offsets = np.abs(known - centre)
        # Leaving out the rows at the centre gives a mostly-zero column a usable scale.
        feature = cls(name, kind, centre, 2 * float(np.median(offsets[offsets > 0])))
        squashed = feature._squashed(known)
        feature.shift = float(squashed.mean())
        # The floor keeps a nearly constant column's few other values from becoming huge.
        feature.spread = max(float(squashed.std()), 0.1)
        low, high = (
            (end - feature.shift) / feature.spread for end in (squashed.min(), squashed.max())
        )
        feature.reach = [float(low) - 1, float(high) + 1]
        feature.marks_missing = bool(np.isnan(values).any())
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
        cls,
        table: Table,
        names: Collection[str],
        categorical: Collection[str],
        keep: Collection[str],
        time: str | None = None,
    ) -> tuple["Encoder", dict[str, str]]:
        """Learn from training rows. Also returns why each unused column was left out.

        Of ``time``, the column that rows are split by, only the place in each cycle is used.
        """
        if table.sparse is not None:
            return cls._fit_sparse(table.sparse), {}
        # Sorted, so that the order of a file's columns does not change the model.
        found = {
            name: _fit_time(table, name)
            if name == time
            else _fit_column(table, name, name in categorical, name in keep)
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

    def places(self) -> dict[str, list[int]]:
        """Where each of the user's columns lies in an encoded row. A vector is one column."""
        owners = [
            vector_of(feature.name) for feature in self.features for _ in range(feature.width)
        ]
        places: dict[str, list[int]] = {}
        for place, name in enumerate(owners):
            places.setdefault(name, []).append(place)
        return places

    def discrete_columns(self, x: Tensor | csr_array) -> list[list[int]]:
        """What a blend of encoded rows ``x`` must keep whole: each category, and each flag."""
        if not isinstance(x, Tensor):
            return []
        groups, start, is_flag = [], 0, two_valued_columns(x).tolist()
        for feature in self.features:
            columns, start = list(range(start, start + feature.width)), start + feature.width
            flags = [[column] for column in columns if is_flag[column]]
            groups += [columns] if feature.is_category else flags
        return groups

    def encode(self, table: Table, unknown: Counter[str] | None = None) -> Tensor | csr_array:
        """The table's rows as float32, ``(N, width)``.

        Each feature's missing and unseen values are counted into ``unknown``.
        """
        if self.sparse_columns:
            return self._encode_sparse(table)
        matrix = np.zeros((len(table), self.width), np.float32, order="F")  # filled by column
        start, unknown = 0, Counter() if unknown is None else unknown
        for feature in self.features:
            unknown[feature.name] += feature.encode(table, matrix[:, start : start + feature.width])
            start += feature.width
        return torch.from_numpy(matrix).contiguous()

    def parts(self, table: Table) -> Iterator[Table]:
        """``table`` in parts that take bounded memory once they are encoded."""
        return table.chunks(4 * CHUNK_CELLS // (self.width if self.features else 1))

    def with_numbers_read(self, table: Table) -> Table:
        """``table`` with its numbers no longer as text, so that they are parsed only once."""
        numeric = (f for f in self.features if f.kind in ("number", "grade"))
        read = {f.name: f.values(table) for f in numeric if not f.column(table).holds_numbers}
        return (
            replace(table, frame=pd.DataFrame(dict(table.frame.items()) | read)) if read else table
        )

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
    if categorical or (ID_NAME.search(name) and not keep):
        return _fit_category(column, keep or categorical)
    if column.looks_like_dates():
        return _fit_date(table, column) or _fit_category(column, keep)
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


def _fit_date(table: Table, column: Column) -> Feature | None:
    days = column.days(table.notation.day_first)
    if not _varies(days):
        return None
    zone = "offset" if column.options.timezone else column.zone
    return replace(Feature.for_values(column.name, "date", days), zone=zone)


def _fit_time(table: Table, name: str) -> Feature | str:
    column = table.column(name, "data.time")
    if column.looks_like_dates() and (feature := _fit_date(table, column)):
        # A cycle that was seen less than twice would only stand for the trend.
        span = np.ptp(feature.values(table))
        if cycles := [days for days in feature.cycles if span >= 2 * days]:
            return replace(feature, cycles=cycles, has_trend=False)
    return SPLIT_TIME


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
    known = values[np.isfinite(values)]
    return len(known) > 0 and bool(known.min() < known.max())


def _counts_rows(values: NDArray[np.float64]) -> bool:
    """Distinct whole numbers that run in order or fill their range, as row numbers do."""
    if len(values) <= _FEW_VALUES or not np.isfinite(values).all() or (values % 1).any():
        return False
    steps = np.diff(values)
    in_order = (steps > 0).all() or (steps < 0).all()
    return bool(in_order or (np.ptp(values) < 4 * len(values) == 4 * len(np.unique(values))))
