"""How one column becomes numbers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from imbtrain.data.table import Table
from imbtrain.data.values import Column, Zone

_ROLE = "a feature of the model"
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

    def encode_category(self, table: Table, out: NDArray[np.float32]) -> int:
        """Fill ``out``, which is zero and ``(N, width)``. Returns the missing and unseen cells."""
        column = self.column(table)
        codes = column.places(self.levels)
        (rows,) = (codes >= 0).nonzero()
        out[rows, codes[rows]] = 1
        if self.marks_missing:
            out[:, -1] = column.coded.codes < 0
        return len(codes) - len(rows)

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

    @classmethod
    def for_values(
        cls, name: str, kind: Literal["number", "grade", "date"], values: NDArray[np.float64]
    ) -> "Feature":
        known = values[np.isfinite(values)]
        centre = float(np.median(known))
        offsets = np.abs(known - centre)
        # Leaving out the rows at the centre gives a mostly-zero column a usable scale.
        feature = cls(name, kind, centre, 2 * float(np.median(offsets[offsets > 0])))
        squashed = _squashed(known, feature.centre, feature.scale)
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


def encode_measures(
    features: Sequence[Feature], starts: Sequence[int], table: Table, out: NDArray[np.float32]
) -> list[int]:
    """Fill the columns of ``out`` from ``starts`` on, for features that are no categories.

    They go together, since for a few rows the time is in the calls. Returns their missing cells.
    """
    typed = table.typed_numbers(f.name for f in features if f.kind != "date")
    values = np.array([typed[f.name] if f.name in typed else f.values(table) for f in features])
    settings = np.array([[f.centre, f.scale, f.shift, f.spread, *f.reach] for f in features])
    centre, scale, shift, spread, lowest, highest = settings.T[..., None]
    scaled, missing = (_squashed(values, centre, scale) - shift) / spread, np.isnan(values)
    if not np.isfinite(values).all():
        scaled = np.select(
            [missing, values == -np.inf, values == np.inf], [0, lowest, highest], scaled
        )
    gaps = missing.sum(1).tolist()
    for index, (feature, place) in enumerate(zip(features, starts, strict=True)):
        if feature.has_trend:
            out[:, place] = scaled[index]
            place += 1
        for days, wave in product(feature.cycles, (np.sin, np.cos)):
            out[:, place] = np.where(missing[index], 0, wave(2 * np.pi * values[index] / days))
            place += 1
        if feature.marks_missing:
            out[:, place] = missing[index]
        if feature.cycles:
            gaps[index] = int(feature.is_unknown(values[index]).sum())
    return gaps


def _squashed(values: NDArray[np.float64], centre: Any, scale: Any) -> NDArray[np.float64]:
    return np.arcsinh(((values - centre) / scale).clip(-1e30, 1e30))
