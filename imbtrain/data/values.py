"""Read a column's cells as categories, numbers or dates, however they are spelled."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api import types
from pandas.api.extensions import ExtensionArray
from pandas.tseries.api import guess_datetime_format

from imbtrain.data.keys import (
    BOOLEANS,
    INITIALS,
    MISSING,
    key_of,
    keys_of,
    missing_keys,
    tidy,
    values_of,
)
from imbtrain.data.options import FileOptions

FEW_VALUES = 20
# As categories these can mean something; among numbers or dates they cannot.
NO_VALUE = ("none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!", "#num!")
_DATE = (
    r"^\d{4}-\d\d|\d[/-]\d\d?[/-]\d\d|\d\d\.\d\d\.\d\d|\.\d{4}|\d.*[a-z]{3}.*\d\d|^[a-z]{3}.*\d{4}"
)
_ZONE = r"(\d:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)$"
_OFFSET = r"\d:\d\d.*[+-](?:[1-9]\d|0[1-9]|00:?[1-9]\d)(?::?\d\d)?$"
_WHOLE = re.compile(r"-?[0-9]{1,18}")
_NO_HASH = np.uint64(1)

Zone = Literal["none", "utc", "offset"]


class Coded(NamedTuple):
    """For each cell, the place of its key in ``names``, or -1 if it is missing."""

    codes: NDArray[np.int64]
    names: list[str]


def number_pattern(decimal: str) -> str:
    point = re.escape(decimal)
    group = "[ '\N{RIGHT SINGLE QUOTATION MARK}" + ",.".strip(decimal) + "]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
    return rf"[+-]?(?:(?:{whole}(?:{point}\d*)?|{point}\d+)(?:e[+-]?\d+)?|inf|infinity)"


@dataclass
class Column:
    """A column of a file. Its index holds the row numbers that errors quote."""

    name: str
    cells: pd.Series
    options: FileOptions

    @cached_property
    def holds_numbers(self) -> bool:
        return types.is_numeric_dtype(kind := self.cells.dtype) and not types.is_bool_dtype(kind)

    @cached_property
    def coded(self) -> Coded:
        """Each cell's :func:`key_of`."""
        return self.coded_by(key_of, missing_keys(self.options.missing))

    def coded_by(self, key: Callable[[object], str], absent: Collection[str]) -> Coded:
        codes, spellings = _factorized(self.cells.array)
        places: dict[str, int] = {}
        merged = [
            -1 if name in absent else places.setdefault(name, len(places))
            for name in keys_of(key, spellings)
        ]
        return Coded(np.array([*merged, -1])[codes], list(places))

    @cached_property
    def keys(self) -> pd.Series:
        """:attr:`coded` as a categorical in sorted order; missing cells are NaN."""
        codes, names = self.coded
        ranks, ordered = pd.factorize(pd.Index(names, dtype="string[pyarrow]"), sort=True)
        categories = pd.Categorical.from_codes(np.append(ranks, -1)[codes], ordered.astype(object))
        return pd.Series(categories, index=self.cells.index)

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        """A number for each cell's value, which is the same in every file."""
        if self.holds_numbers and not self.options.missing:
            codes, spellings = pd.factorize(self.cells.array)
            numbers = spellings.to_numpy()
            if (abs(numbers) < 10**18).all() and (numbers % 1 == 0).all():
                return np.append(pd.util.hash_array(numbers.astype(np.int64)), _NO_HASH)[codes]
        values = np.array(values_of(self.coded.names), object)
        is_whole = np.fromiter(map(_WHOLE.fullmatch, values), bool, len(values))
        hashes = pd.util.hash_array(values, categorize=False)
        hashes[is_whole] = pd.util.hash_array(values[is_whole].astype(np.int64))
        return np.append(hashes, _NO_HASH)[self.coded.codes]

    @property
    def seldom_repeats(self) -> bool:
        """Whether it has more than a few values, and under two cells for each."""
        codes, names = self.coded
        return len(names) > max(FEW_VALUES, int(np.count_nonzero(codes >= 0)) / 2)

    @property
    def is_missing(self) -> NDArray[np.bool_]:
        return self.hashes == _NO_HASH

    def places(self, levels: Sequence[str]) -> NDArray[np.int64]:
        """Each cell's place among the keys ``levels``, by spelling or else by value, or -1."""
        (codes, names), known = self.coded, {level: i for i, level in enumerate(levels)}
        found = [known.get(name, -1) for name in names]
        if -1 in found:
            known = {}
            for place, value in enumerate(values_of(levels)):
                known[value] = -1 if value in known else place
            found = [
                known.get(value, -1) if place < 0 else place
                for place, value in zip(found, values_of(names), strict=True)
            ]
        return np.array([*found, -1])[codes]

    def numbers(self, decimal: str | None) -> tuple[NDArray[np.float64], pd.Series]:
        """The values (NaN where missing), and the cells that are not numbers."""
        if decimal is None and self._has_grouped_commas():
            raise self.refuse(
                self.cells[self.figures.str.contains(",").fillna(False)],
                "a number with only one reading",
                "Pass --data.decimal , if that comma is a decimal mark, or else --data.decimal .",
            )
        decimal, unread = decimal or ".", self.cells.iloc[:0]
        if self.holds_numbers:
            values = self.cells.to_numpy(np.float64, na_value=np.nan)
        elif decimal == "." and self.plain_numbers is not None:
            values = self.plain_numbers
        else:
            valid = self.figures.str.fullmatch(number_pattern(decimal)).fillna(False)
            digits = self.figures.where(valid).str.replace(rf"[^\w+\-{decimal}]", "", regex=True)
            values = _to_floats(digits.str.replace(",", "."))
            values = np.where(self.text.str.endswith("%").fillna(False), values / 100, values)
            unread = self.cells[~valid & self.text.notna()]
        return without_missing_codes(values, self.options), unread

    def holds_words(self) -> bool:
        """Whether every cell starts with a letter. Yes and no do, although they read as numbers."""
        return not self.holds_numbers and bool(self.sample.text.str[0].str.isalpha().all())

    def looks_like_dates(self) -> bool:
        if types.is_datetime64_any_dtype(self.cells):
            return True
        if self.holds_numbers:
            return False
        first = self.sample.text.dropna().head(20)
        dated = first.str.contains(_DATE)
        if first.empty or not dated.all():
            return False
        return any(self._parse_dates(first, order).notna().all() for order in (False, True))

    @cached_property
    def zone(self) -> Zone:
        """Whether the times name no zone, UTC, or one that is offset from it."""
        if types.is_datetime64_dtype(self.cells.dtype):
            return "none"
        if types.is_datetime64_any_dtype(self.cells):
            cells = self.sample.cells
            return (
                "offset"
                if (cells.dt.tz_localize(None) != cells.dt.tz_convert(None)).any()
                else "utc"
            )
        text = self.sample.text.dropna()
        if text.str.contains(_OFFSET).any():
            return "offset"
        return "utc" if text.str.count(_ZONE).any() else "none"

    def days(self, day_first: bool | None, *, local: bool = False) -> NDArray[np.float64]:
        """Dates as days since 1970, in UTC or else by the ``local`` clock. NaN where missing."""
        if types.is_datetime64_dtype(self.cells.dtype) and not self.options.timezone:
            return _as_days(self.cells)
        is_typed = types.is_datetime64_any_dtype(self.cells)
        if not is_typed and (repeats := self.cells.duplicated()).any():  # parse each spelling once
            codes = pd.factorize(self.cells, use_na_sentinel=False)[0]
            distinct = Column(self.name, self.cells[~repeats], self.options)
            return distinct.days(day_first, local=local)[codes]
        home, is_zoned = self.options.timezone, self.zone != "none"
        as_written = local and not home
        if is_typed:
            stamps = self.cells.dt.tz_localize(None) if as_written else self.cells
            stamps = pd.to_datetime(stamps, utc=True)
        else:
            strips = as_written and is_zoned
            text = self.text.str.replace(_ZONE, r"\1", regex=True) if strips else self.text
            stamps = self._dates_from_text(text, day_first)
        if home and local and is_zoned:
            stamps = stamps.dt.tz_convert(home)
        stamps = stamps.dt.tz_localize(None)
        if home and not local and not is_zoned:
            winter = np.zeros(len(stamps), bool)  # for the hour that comes twice
            stamps = stamps.dt.tz_localize(home, winter, "shift_forward").dt.tz_convert(None)
        return _as_days(stamps)

    def refuse(self, cells: pd.Series, expected: str, remedy: str) -> ValueError:
        """The error for the first of ``cells``, which is not what was ``expected``."""
        value = cells.iloc[0]
        found = "is empty" if pd.isna(value) or value == "" else f"holds {str(value)[:60]!r}"
        more = f" ({len(cells)} such rows)" if len(cells) > 1 else ""
        return ValueError(
            f"Column {self.name!r} {found} in data row {cells.index[0]}, where {expected} "
            f"belongs{more}. {remedy}"
        )

    @cached_property
    def sample(self) -> "Column":
        filled = self.cells.dropna()
        return Column(self.name, filled.iloc[:: 1 + len(filled) // 2000], self.options)

    @cached_property
    def plain_numbers(self) -> NDArray[np.float64] | None:
        """The values, if every cell is empty or a number as programs write it."""
        try:
            text = self.cells.astype("string[pyarrow]")
            return _to_floats(text.mask(text == ""))
        except pa.ArrowInvalid:
            return None

    @cached_property
    def text(self) -> pd.Series:
        spaces = "[\\s\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}]+"
        text = self.cells.astype("string[pyarrow]").str.replace(spaces, " ", regex=True)
        text = text.str.strip(" '").str.lower()
        absent = [*MISSING, *NO_VALUE, *(tidy(code).lower() for code in self.options.missing)]
        return text.mask(text.isin(absent))

    @cached_property
    def figures(self) -> pd.Series:
        """The text without currency signs, and with an accountant's negatives as minus signs."""
        text = self.text.str.replace(" ?[$€£¥₹%] ?", "", regex=True)
        text = text.str.replace("\N{MINUS SIGN}", "-")
        text = text.str.replace(r"^\((.+)\)$", r"-\1", regex=True)
        text = text.str.replace(r"^(.+)-$", r"-\1", regex=True).replace(BOOLEANS)
        return text.replace(INITIALS) if text.dropna().isin(INITIALS).all() else text

    def _has_grouped_commas(self) -> bool:
        """Whether this column holds numbers such as 1,234, which either mark could explain."""
        if self.holds_numbers or self.plain_numbers is not None:
            return False
        return bool(self.figures.str.contains(",").any()) and self.numbers(",")[1].empty

    def _dates_from_text(self, text: pd.Series, day_first: bool | None) -> pd.Series:
        is_open = day_first is None and not self.sample.text.str.match(r"\d{4}-").all()
        orders = [False, True] if is_open else [bool(day_first)]
        readings = [self._parse_dates(text, order) for order in orders]
        whole = [dates for dates in readings if dates.count() == text.count()]
        if not whole:
            unread = max(readings, key=pd.Series.count).isna() & text.notna()
            raise self.refuse(self.cells[unread], "a date", "Write all its dates in one form.")
        if not whole[0].equals(whole[-1]):
            raise self.refuse(
                self.cells[(whole[0] != whole[-1]) & text.notna()],
                "a date with only one reading",
                "Pass --data.day_first true or false.",
            )
        return whole[0]

    @staticmethod
    def _parse_dates(text: pd.Series, day_first: bool) -> pd.Series:
        text = text.str.replace(r" ?(?:utc|gmt)([+-]\d+:?\d*)$", r"\1", regex=True)
        text = text.str.replace(r" ?(?:utc|gmt)$", "+00:00", regex=True)
        text = text.str.replace(r"(\.\d{6})\d+", r"\1", regex=True).str.upper()
        text = text.str.replace(r"([A-Z]{3})[A-Z]+", r"\1", regex=True)  # May fits either length
        first = next(iter(text.dropna()), "")
        form: Any = "ISO8601"
        if not re.match(r"\d{4}-", first):
            with warnings.catch_warnings():  # pandas warns when only the other order fits
                warnings.simplefilter("ignore")
                form = guess_datetime_format(first.title(), day_first and not first[:4].isdigit())
        if form is None:
            return pd.to_datetime(
                text, format="mixed", dayfirst=day_first, errors="coerce", utc=True
            )
        form = form.replace("%B", "%b").replace("%A", "%a")
        return pd.to_datetime(text, format=form, errors="coerce", utc=True)


def without_missing_codes(values: NDArray[np.float64], options: FileOptions) -> NDArray[np.float64]:
    """A copy of ``values`` with NaN for the numbers that the user says are no value."""
    codes = [code for code in options.missing if not isinstance(code, str)]
    return np.where(np.isin(values, codes), np.nan, values) if codes else values.copy("K")


def _factorized(cells: ExtensionArray) -> tuple[Any, Any]:
    """As ``pd.factorize``, whose fixed cost would be much of the time that one row takes."""
    return ([0], cells) if len(cells) == 1 and not cells.isna()[0] else pd.factorize(cells)


def _as_days(stamps: pd.Series) -> NDArray[np.float64]:
    # Nanoseconds would overflow beyond the year 2262.
    return (stamps.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _to_floats(text: pd.Series) -> NDArray[np.float64]:
    return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)
