"""Encode a column of many values by how often each class came with each value."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import logit

from imbtrain.data.labelled import Labelled
from imbtrain.training.splits import folds, periods

Hashes = NDArray[np.uint64]

_FOLDS, _PERIODS = 10, 40
_HALF_LIFE = 4  # periods, for the recent rate
_MOST_CLASSES = 8
_TREND_BINS = 64
_SURE = 5.0  # standard errors


class Target(NamedTuple):
    """What is known of the training rows' labels.

    Attributes:
        tallies: Each row's weight, then that weight under each counted class, ``(N, 1 + K)``.
        parts: A row is encoded from the other parts or, if ``is_ordered``, from the earlier ones.
    """

    tallies: NDArray[np.float64]
    parts: NDArray[np.intp]
    is_ordered: bool

    @classmethod
    def of(cls, rows: Labelled) -> "Target":
        labels, sizes = rows.labels, np.bincount(rows.labels)
        weights = np.ones(len(rows))
        if rows.weights is not None:  # between classes they only shift all odds alike
            weights = rows.weights * sizes[labels] / np.bincount(labels, rows.weights)[labels]
        counted = np.argsort(-sizes, kind="stable")[1 : 1 + _MOST_CLASSES]
        tallies = weights[:, None] * np.c_[np.ones(len(rows)), labels[:, None] == counted]
        parts = None if rows.times is None else periods(rows.times, _PERIODS, rows.groups)
        if parts is not None:
            return cls(tallies, parts, True)
        parts = np.empty(len(rows), np.intp)
        for part, (_, held) in enumerate(folds(labels, _FOLDS, groups=rows.groups)):
            parts[held] = part
        return cls(tallies, parts, False)

    @property
    def shares(self) -> NDArray[np.float64]:
        totals = self.tallies.sum(0)
        return (totals[1:] / totals[0]).clip(1e-9, 1 - 1e-9)

    def tells_of(self, hashes: Hashes, order: NDArray[np.float64] | None = None) -> bool:
        """Whether rows of one value share labels beyond chance, and beyond a trend in ``order``."""
        codes = pd.factorize(hashes if order is None else order, order is not None, False)[0]
        weights = self.tallies[:, :1]
        expected = self.shares
        if order is not None:
            edges = np.nanquantile(order, np.linspace(0, 1, _TREND_BINS))
            sums = _sums(bins := np.searchsorted(edges, order), self.tallies)[bins]
            expected = sums[:, 1:] / sums[:, :1]
        errors = self.tallies[:, 1:] - weights * expected
        # Over the pairs of rows with one value, so that a large value does not drown the others.
        sizes, squares = np.bincount(codes)[:, None], _sums(codes, errors**2)
        totals = _sums(codes, errors)
        products = ((totals**2 - squares) / sizes).sum(0)
        variances = 2 * (squares**2 - _sums(codes, errors**4)) / sizes**2
        tells = products > _SURE * np.sqrt(variances.sum(0).clip(min=1e-300))
        if order is not None:  # in a measurement with a sharp rule, the next value is alike too
            means, pairs = totals / sizes, np.minimum(sizes[1:], sizes[:-1])
            neighbours = (pairs * means[1:] * means[:-1]).sum(0) / pairs.sum()
            tells &= neighbours < 0.25 * products / max((sizes - 1).sum(), 1)
            return bool(tells[0])
        return bool(tells.any())


@dataclass
class IdRates:
    """For each value: its rows' log odds against the usual ones, and how many rows it has.

    Odds from few rows are drawn towards the usual ones, as far as the spread between the values
    warrants. Where rows are split by time, the recent odds come too. An unseen value gets zeros.

    Attributes:
        hashes: Of the values, sorted.
        table: A row for each, ``(values, width)``.
    """

    hashes: Hashes
    table: NDArray[np.float32]

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @classmethod
    def fit(cls, hashes: Hashes, target: Target) -> "IdRates":
        distinct, codes = np.unique(hashes, return_inverse=True)
        sums = [_sums(codes, target.tallies)]
        strength = _prior_rows(sums[0], target.shares)
        if target.is_ordered:
            fading = 0.5 ** ((target.parts.max() - target.parts) / _HALF_LIFE)
            sums.append(_sums(codes, target.tallies * fading[:, None]))
        return cls(distinct, _encoded(sums, target.shares, strength))

    def encode(self, hashes: Hashes) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The rows' encodings, and whether each value is known."""
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        is_known = self.hashes[places] == hashes
        return self.table[places] * is_known[:, None], is_known

    def cross_fitted(self, hashes: Hashes, target: Target) -> NDArray[np.float32]:
        """The training rows' encodings, none of which draws on its own row's label or group."""
        codes, size = np.searchsorted(self.hashes, hashes), len(self.hashes)
        total = _sums(codes, target.tallies)
        shares, past = target.shares, [np.zeros_like(total), np.zeros_like(total)]
        strength, encoded = (
            _prior_rows(total, shares),
            np.empty((len(codes), self.width), np.float32),
        )
        for part in range(target.parts.max() + 1):
            rows = np.flatnonzero(target.parts == part)
            own = _sums(codes[rows], target.tallies[rows], size)
            known = [sums[codes[rows]] for sums in (past if target.is_ordered else [total - own])]
            encoded[rows] = _encoded(known, shares, strength)
            if target.is_ordered:
                past = [past[0] + own, past[1] * 0.5 ** (1 / _HALF_LIFE) + own]
        return encoded


def _sums(codes: NDArray[Any], values: NDArray[np.float64], size: int = 0) -> NDArray[np.float64]:
    return np.stack([np.bincount(codes, column, size) for column in values.T], 1)


def _prior_rows(sums: NDArray[np.float64], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each class, the strength of a beta prior with the values' spread, by moments."""
    rows, spread = sums[:, :1], shares * (1 - shares)
    damping = 1 / (1 + rows * shares) ** 2
    excess = (sums[:, 1:] - rows * shares) ** 2 - rows * spread
    pairs = (damping * rows * (rows - 1).clip(min=0)).sum(0).clip(min=1e-9)
    correlation = (damping * excess).sum(0) / pairs / spread
    return 1 / correlation.clip(shares / 100, 0.5) - 1


def _encoded(
    sums: list[NDArray[np.float64]], shares: NDArray[np.float64], strength: NDArray[np.float64]
) -> NDArray[np.float32]:
    sums = [each.clip(min=0) for each in sums]  # a difference of sums can round to below zero
    rates = [(each[:, 1:] + strength * shares) / (each[:, :1] + strength) for each in sums]
    odds = [logit(rate.clip(1e-12, 1 - 1e-12)) - logit(shares) for rate in rates]
    return np.concatenate([*odds, np.log1p(sums[0][:, :1]) / 4], 1, dtype=np.float32)
