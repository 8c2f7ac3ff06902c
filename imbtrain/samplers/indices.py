"""How a draw names its rows: as an array of entries, and as indices into a dataset.

An array of entries holds row numbers, or records with a ``source`` row and, where they apply, a
``partner`` and ``gap`` (a real row is its own partner, at gap 0) and a ``weight``. An index
carries all of that itself, because a worker's copy of the dataset never hears of a new draw.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

NEEDS_INTERPOLATED = (
    "The sampler names blends of two rows, which this dataset cannot make. "
    "Give the loader Interpolated(dataset)."
)


class WeightedRow(int):
    """A row number with an importance weight. Any dataset reads it as a plain number."""

    weight: float


@dataclass(slots=True, unsafe_hash=True)
class Blend:
    """The point ``gap`` of the way from row ``source`` to row ``partner``."""

    source: int
    partner: int
    gap: float

    @classmethod
    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(NEEDS_INTERPOLATED)

    # What a list, an array, a tensor and a ConcatDataset each try on an index.
    __index__ = __array__ = __torch_function__ = __lt__ = _refuse


def records(**fields: np.ndarray) -> np.ndarray:
    """Arrays of one length as an array of records."""
    entries = np.empty(len(fields["source"]), [(name, v.dtype) for name, v in fields.items()])
    for name, values in fields.items():
        entries[name] = values
    return entries


def has_field(entries: np.ndarray, name: str) -> bool:
    return name in (entries.dtype.names or ())


def source_rows(entries: np.ndarray) -> np.ndarray:
    return entries["source"].copy() if entries.dtype.names else entries


def row_weights(entries: np.ndarray) -> np.ndarray:
    if has_field(entries, "weight"):
        return entries["weight"].copy()
    return np.ones(len(entries), np.float32)


def as_indices(entries: np.ndarray) -> list[Any]:
    """Entries as the objects that index a dataset one row at a time."""
    indices: list[Any] = source_rows(entries).tolist()
    if has_field(entries, "weight"):
        places = np.flatnonzero(entries["weight"] != 1)
        for place, weight in zip(places.tolist(), entries["weight"][places].tolist(), strict=True):
            indices[place] = row = WeightedRow(indices[place])
            row.weight = weight
    if has_field(entries, "gap"):
        places = np.flatnonzero(entries["gap"])
        blends = map(Blend, *(entries[name][places].tolist() for name in Blend.__match_args__))
        for place, blend in zip(places.tolist(), blends, strict=True):
            indices[place] = blend
    return indices
