"""Columns that cannot simply be blended: categories and counts."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from imbtrain.functional.tensors import sparse
from imbtrain.functional.tensors.tables import as_points, rows_where

ColumnList: TypeAlias = Sequence[int | Sequence[int]] | Sequence[bool] | None

# One-hot columns past which the encoded table is kept sparse.
_DENSE_CATEGORIES = 256


class Columns:
    """The categorical and count columns of a matrix, each given as indices or as a mask.

    Attributes:
        groups: The columns of each categorical feature: one of codes, or several that are one-hot.
    """

    def __init__(self, x: Tensor, categorical: ColumnList, count_columns: ColumnList) -> None:
        categorical, given = _unnested(categorical)
        self.categorical = _as_mask(categorical, "categorical", x)
        self.counts = _as_mask(count_columns, "count_columns", x)
        self.has_categories = bool(self.categorical.any())
        self.has_counts = bool(self.counts.any())
        if self.has_categories and x.is_sparse:
            raise TypeError("categorical needs dense rows, but x is sparse. Make it dense first.")
        if self.has_counts:
            self._check_counts(x)
        self.groups = _one_hot_groups(x.detach(), rows_where(self.categorical).tolist(), given)

    def points(self, x: Tensor, y: Tensor, classes: list[int], of: Tensor | None = None) -> Tensor:
        """The space in which to find neighbours for the rows of ``classes``.

        As in SMOTE-NC, categories that differ add the square of the median standard deviation of
        those classes' other columns to a squared distance. Given ``of``, the result is for those
        rows instead of ``x``, and a search may start from any of them.
        """
        points = as_points(x)
        if not (self.has_categories and classes):
            return points
        numbers = points[:, ~self.categorical]
        spread = 0.0
        if numbers.shape[1]:
            spreads = [numbers[y == label].std(0, correction=0) for label in classes]
            spread = float(torch.cat(spreads).quantile(0.5))
        queries: Tensor | slice = torch.isin(y, y.new_tensor(classes))
        if of is not None:
            x, numbers, queries = of, as_points(of)[:, ~self.categorical], slice(None)
        codes, width = [], 0
        for group in self.groups:
            column = _codes(x, group).to(points.dtype)
            # Categories that no search starts from can share a code.
            known = column[queries].unique()
            code = torch.searchsorted(known, column)
            codes.append(code.where(torch.isin(column, known), len(known)) + width)
            width += len(known) + 1
        hot, value = torch.stack(codes, 1), (spread or 1.0) / 2**0.5
        if width <= _DENSE_CATEGORIES:
            return torch.cat([numbers, numbers.new_zeros(len(x), width).scatter_(1, hot, value)], 1)
        rows = torch.arange(len(x), device=x.device).repeat_interleave(hot.shape[1])
        values = numbers.new_full((len(rows),), value)
        one_hot = sparse.build(torch.stack([rows, hot.flatten()]), values, (len(x), width))
        return torch.cat([numbers.to_sparse(), one_hot], 1).coalesce()

    def vote(self, x: Tensor, neighbours: Tensor) -> Tensor:
        """The most frequent categories in each list of ``neighbours``; ties go to the nearest."""
        winners = x.new_empty(len(neighbours), x.shape[1])
        for group in self.groups:
            ballots = _codes(x, group)[neighbours]
            votes = (ballots[:, :, None] == ballots[:, None]).sum(2)
            chosen = neighbours.gather(1, votes.argmax(1, keepdim=True))
            winners[:, group] = x[chosen, group]
        return winners[:, self.categorical]

    def settle(self, values: Tensor, dtype: torch.dtype, columns: Tensor | None = None) -> Tensor:
        """New rows, or their entries in ``columns``, as valid values of ``dtype``."""
        if self.has_counts:
            is_count = self.counts if columns is None else self.counts[columns]
            values = values.round().clamp(min=0).where(is_count, values)
        if not dtype.is_floating_point:
            info = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
            values = values.round().clamp(float(info.min), float(info.max))
        return values.to(dtype)

    def _check_counts(self, x: Tensor) -> None:
        both = rows_where(self.counts & self.categorical).tolist()
        if both:
            raise ValueError(f"Columns {both} are in categorical and count_columns. Choose one.")
        values = x.values()[self.counts[x.indices()[1]]] if x.is_sparse else x[:, self.counts]
        wrong = values[(values < 0) | (values.double().frac() != 0)]
        if len(wrong):
            raise ValueError(
                f"count_columns names a column that holds {wrong[0].item()}. "
                "Name only columns of whole numbers from 0."
            )


def _unnested(columns: Any) -> tuple[ColumnList, list[list[int]]]:
    """All the columns in one list, and the lists that stood within it."""
    nested = [list(c) for c in columns if np.ndim(c)] if isinstance(columns, Sequence) else []
    return (np.hstack(columns).tolist() if nested else columns), nested


def _one_hot_groups(x: Tensor, columns: list[int], given: list[list[int]]) -> list[list[int]]:
    """The ``given`` groups, then the other ``columns``, with each one-hot run as one group.

    Such a run has neighbouring 0/1 columns, of which at most one is set in nearly every row.
    """
    given = [[int(column) % x.shape[1] for column in group] for group in given]
    grouped, runs = set(chain.from_iterable(given)), []
    left = [column for column in columns if column not in grouped]
    while left:
        length, is_complete = _exclusive_run(x, left)
        if not is_complete:  # a flag may happen to exclude the first level of the next category
            starts = (i for i in range(1, min(length, 4)) if _exclusive_run(x, left[i:])[1])
            length = next(starts, length)
        runs.append(left[:length])
        left = left[length:]
    return given + runs


def _exclusive_run(x: Tensor, columns: list[int]) -> tuple[int, bool]:
    """How many of the first ``columns`` are one-hot together, and whether they cover all rows."""
    taken, length = torch.zeros_like(x[:, 0], dtype=torch.bool), 0
    for column in columns:
        is_set = x[:, column] != 0
        if (x[:, column] != is_set).any() or 100 * (taken & is_set).sum() > is_set.sum():
            break
        taken, length = taken | is_set, length + 1
    return max(length, 1), bool(100 * taken.sum() >= 99 * len(taken))


def _codes(x: Tensor, group: list[int]) -> Tensor:
    """A number for each row's category."""
    values = x.detach()[:, group]
    if len(group) == 1:
        return values[:, 0].contiguous()
    highest, level = values.float().max(1)
    return level.where(highest > values.float().amin(1), -1)


def _as_mask(columns: ColumnList, name: str, x: Tensor) -> Tensor:
    mask = np.zeros(x.shape[1], bool)
    try:
        if columns is not None and len(columns):
            mask[np.asarray(columns)] = True
    except (IndexError, TypeError) as error:
        raise ValueError(
            f"{name}={columns!r} does not pick from the {len(mask)} columns of x. "
            "Pass a list of column indices, or a mask."
        ) from error
    return torch.from_numpy(mask).to(x.device)


def two_valued_columns(x: Tensor) -> Tensor:
    """A mask of the columns that hold at most two values, as flags and one-hot columns do."""
    return ((x == x.amin(0)) | (x == x.amax(0))).all(0)
