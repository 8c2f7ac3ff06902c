"""The labelled rows of a table, with their weights, groups and times."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import vstack

from imbtrain.data.classes import Classes
from imbtrain.data.options import DataOptions, TrueRate
from imbtrain.data.table import Table

_PER_ROW = ("labels", "weights", "groups", "times")


@dataclass
class Labelled:
    """The rows of a table that have a label, with their class indices and real-life weights.

    Attributes:
        left_out: Other rows of the same table. They would compete with these for a budget.
    """

    table: Table
    labels: NDArray[np.int64]
    weights: NDArray[np.float64] | None = None
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None
    left_out: tuple[Table, ...] = ()

    @classmethod
    def of(cls, table: Table, classes: Classes, options: DataOptions) -> "Labelled":
        labels = classes.encode(table.column(options.target, "data.target"))
        left_out = (table.take(np.flatnonzero(labels < 0)),) if (labels < 0).any() else ()
        if left_out:
            table, labels = table.take(np.flatnonzero(labels >= 0)), labels[labels >= 0]
        return cls(table, labels, row_weights(table, options), left_out=left_out)

    def __len__(self) -> int:
        return len(self.labels)

    def without(self, is_dropped: NDArray[np.bool_]) -> "Labelled":
        return (
            replace(self.take(np.flatnonzero(~is_dropped)), left_out=self.left_out)
            if is_dropped.any()
            else self
        )

    def take(self, rows: NDArray[np.intp]) -> "Labelled":
        parts = {n: part[rows] for n in _PER_ROW if (part := getattr(self, n)) is not None}
        return Labelled(self.table.take(rows), **parts)

    def real_life_weights(self, classes: Classes, options: DataOptions) -> NDArray[Any] | None:
        """The weights, scaled so that the classes have the shares of ``data.true_rate``."""
        if options.true_rate is None:
            return self.weights
        seen = np.bincount(self.labels, self.weights, len(classes))
        scale = (
            true_shares(options.true_rate, classes)[self.labels] * seen.sum() / seen[self.labels]
        )
        return scale if self.weights is None else scale * self.weights


def joined(parts: list[Labelled]) -> Labelled:
    """Parts of one table, end to end."""
    table = replace(parts[0].table, frame=pd.concat([part.table.frame for part in parts]))
    if table.sparse is not None:
        table.sparse = vstack([part.table.sparse for part in parts], "csr")
    names = (name for name in _PER_ROW if getattr(parts[0], name) is not None)
    columns: Any = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return Labelled(table, **columns)


def row_weights(table: Table, options: DataOptions) -> NDArray[np.float64] | None:
    if options.weight is None:
        return None
    if not table.has(options.weight):
        message = f"{table.source} has no weights in {options.weight!r}, so each row counts once."
        warnings.warn(message, stacklevel=1)
        return None
    weights = table.numbers(options.weight, "data.weight", complete=True)
    if (weights <= 0).any():
        column = table.column(options.weight, "data.weight")
        raise column.refuse(column.cells[weights <= 0], "a weight above 0", "Remove it.")
    return weights


def true_shares(rate: TrueRate, classes: Classes) -> NDArray[np.float64]:
    shares = np.zeros(len(classes))
    for name, share in (rate if isinstance(rate, dict) else {classes.names[-1]: rate}).items():
        shares[classes.index(name, "data.true_rate")] = share
    if np.count_nonzero(shares == 0) == 1:
        shares[shares == 0] = 1 - shares.sum()
    if (shares <= 0).any() or not np.isclose(shares.sum(), 1, atol=1e-3):
        raise ValueError(
            f"data.true_rate={rate} does not give the classes {classes.names[:30]} shares that "
            "sum to 1. Give a rate such as 0.001 for two classes, or each class's share by name."
        )
    return shares


def group_hashes(table: Table, name: object, role: str) -> NDArray[np.uint64]:
    """A number for each row's value, which is the same in every table."""
    column = table.column(name, role)
    if column.keys.isna().any():
        raise column.refuse(column.cells[column.keys.isna()], f"a group ({role})", "Fill it in.")
    return column.hashes


def time_values(
    table: Table, name: object, role: str = "data.time", *, local: bool = False
) -> NDArray[np.float64]:
    """Numbers, or dates as days."""
    column = table.column(name, role)
    if not column.looks_like_dates():
        return table.numbers(name, role, complete=True)
    days = column.days(table.notation.day_first, local=local)
    if np.isnan(days).any():
        raise column.refuse(column.cells[np.isnan(days)], f"a date ({role})", "Fill it in.")
    return days


def unlabelled_note(count: int) -> list[str]:
    return [f"Rows left out because they have no label: {count:,}."] * (count > 0)
