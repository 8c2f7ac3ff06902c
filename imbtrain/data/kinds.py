"""Tell what a column holds, and so how to encode it or why to leave it out."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imbtrain.data.content.items import Kind, kind_of
from imbtrain.data.feature import Feature
from imbtrain.data.id_rates import Target
from imbtrain.data.table import Table
from imbtrain.data.values import FEW_VALUES, Column

MAX_LEVELS = 64
CONTENTS: dict[Kind, str] = {"text": "free text", "image": "the paths of images"}
SPLIT_TIME = "the time that rows are split by"
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$)|[a-z]I[dD]$|^index$")
_INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: \d+(\.\d+)?")


def fit_column(
    table: Table, name: str, categorical: bool, keep: bool, target: Target | None
) -> Feature | str:
    """A column's encoding, or the reason to leave it out."""
    column = table.column(name, "a feature")
    found = _fit_values(table, column, categorical, keep, target)
    is_measure = isinstance(found, Feature) and not found.is_category
    if categorical or is_measure or not (kind := kind_of(column)):
        return found
    if keep:
        raise ValueError(
            f"data.keep lists {name!r}, which holds {CONTENTS[kind]}. List it in data.{kind} "
            "instead, or in data.categorical."
        )
    return CONTENTS[kind]


def _fit_values(
    table: Table, column: Column, categorical: bool, keep: bool, target: Target | None
) -> Feature | str:
    name = column.name
    if _INDEX_NAME.fullmatch(name) and not keep:
        return "unnamed, such as a row index"
    if categorical or (ID_NAME.search(name) and not keep):
        return _fit_category(column, keep or categorical, target)
    if column.looks_like_dates():
        return _fit_date(table, column) or _fit_category(column, keep, target)
    if column.holds_words() or column.cells.dtype == "category":
        return _fit_category(column, keep, target)
    values, unread = column.numbers(table.notation.decimal)
    known = values[~np.isnan(values)]
    distinct = len(np.unique(known))
    # A few different words among many numbers are slips; many, as in ticket codes, are text.
    slips = unread.nunique() <= max(FEW_VALUES, len(known) / 20) and len(unread) < len(known)
    if len(unread) and slips and distinct > FEW_VALUES:
        raise column.refuse(
            unread,
            "a number",
            "Correct it, list it in data.missing if it means a missing value, or list the "
            "column in data.categorical or data.drop.",
        )
    if len(unread) or not _varies(values):
        return _fit_category(column, keep, target)
    if not keep and _counts_rows(values):
        return "an identifier"
    return Feature.for_values(name, "number" if distinct > FEW_VALUES else "grade", values)


def _fit_date(table: Table, column: Column) -> Feature | None:
    days = column.days(table.notation.day_first)
    if not _varies(days):
        return None
    zone = "offset" if column.options.timezone else column.zone
    return replace(Feature.for_values(column.name, "date", days), zone=zone)


def fit_time(table: Table, name: str) -> Feature | str:
    column = table.column(name, "data.time")
    if column.looks_like_dates() and (feature := _fit_date(table, column)):
        # A cycle that was seen less than twice would only stand for the trend.
        span = np.ptp(feature.values(table))
        if cycles := [days for days in feature.cycles if span >= 2 * days]:
            return replace(feature, cycles=cycles, has_trend=False)
    return SPLIT_TIME


def _fit_category(column: Column, keep: bool, target: Target | None) -> Feature | str:
    counts = column.keys.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    has_gaps = bool(column.keys.isna().any())
    if len(counts) + has_gaps < 2:
        return "constant"
    if column.seldom_repeats and not keep and not (target and target.tells_of(column.hashes)):
        return "an identifier or free text"
    levels = counts.index[: MAX_LEVELS + 1].tolist()  # the commonest first, for the encoder to cut
    return Feature(column.name, "category", marks_missing=has_gaps, levels=levels)


def _varies(values: NDArray[np.float64]) -> bool:
    known = values[np.isfinite(values)]
    return len(known) > 0 and bool(known.min() < known.max())


def _counts_rows(values: NDArray[np.float64]) -> bool:
    """Distinct whole numbers that run in order or fill their range, as row numbers do."""
    if len(values) <= FEW_VALUES or not np.isfinite(values).all() or (values % 1).any():
        return False
    steps = np.diff(values)
    in_order = (steps > 0).all() or (steps < 0).all()
    return bool(in_order or (np.ptp(values) < 4 * len(values) == 4 * len(np.unique(values))))


def holds_codes(feature: Feature, table: Table, target: Target) -> bool:
    """Whether a column of whole numbers tells the label by its values, and not by their order."""
    if feature.kind != "number":
        return False
    values = feature.values(table)
    known = values[np.isfinite(values)]
    if (known[:1000] % 1).any() or (known % 1).any() or len(pd.unique(known)) <= MAX_LEVELS:
        return False
    return target.tells_of(feature.column(table).hashes, values)
