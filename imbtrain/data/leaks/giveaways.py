"""Tell whether one column alone gives the label away."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_F1 = 0.95  # the best columns of ordinary tables stay under 0.9
_FLAG_F1 = 0.85  # for a column with no more values than there are classes
# In a table as small as iris, one honest measurement often separates the classes.
_LEAST_ROWS, _LEAST_ROWS_TO_SEPARATE = 100, 300
_LEAST_RARE_ROWS, _LEAST_FILLED_ROWS = 8, 20
_SAMPLE_ROWS = 4000
_LOWER, _UPPER = (0, 0.01, 0.05, 0.25, 0.5), (0.5, 0.75, 0.95, 0.99, 1)


def sample_of(labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """A few rows of each class. A column that gives the label away does so on these too."""
    order = np.random.default_rng(0).permutation(len(labels))
    rank = pd.Series(order).groupby(labels[order]).cumcount().to_numpy()
    sizes = np.bincount(labels)
    limits = np.full(len(sizes), max(_SAMPLE_ROWS // len(sizes), 20))
    limits[sizes.argmax()] *= len(sizes)  # so that it still outnumbers the others
    return np.sort(order[rank < limits[labels[order]]])


def gives_label_away(
    values: NDArray[Any], labels: NDArray[np.int64], weights: NDArray[Any] | None = None
) -> bool:
    """Whether it nearly decides the label, or is filled in for one rare class only.

    Args:
        values: Numbers with NaN for gaps, or integer codes of categories with -1 for gaps.
        labels: Class indices.
        weights: How many real-life rows each row stands for.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    sizes = np.bincount(labels)
    if len(labels) < _LEAST_ROWS or sizes.sum() - sizes.max() < _LEAST_RARE_ROWS:
        return False
    is_number = values.dtype.kind == "f"
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    is_rare = labels != sizes.argmax()
    is_filled = codes != np.bincount(codes[~is_rare]).argmax()
    if is_number:  # a column that is mostly 0 may have gaps too, and the reverse
        is_filled &= ~np.isnan(values)
    if _marks_a_rare_class(is_filled, labels):
        return True
    if (
        len(distinct) == 2 < len(sizes)
        and is_rare.mean() < 0.5
        and _marks_a_rare_class(is_filled, 1 * is_rare)
    ):
        return True
    if len(distinct) <= len(sizes):
        return _f1(codes, labels, None, needs_repeats=False) >= _FLAG_F1
    if not is_number:
        return _f1(codes, labels, None, needs_repeats=True) >= _F1
    if len(labels) < _LEAST_ROWS_TO_SEPARATE or sizes.sum() - sizes.max() < _LEAST_FILLED_ROWS:
        return False
    return _f1(_bins(values, labels), labels, weights, needs_repeats=False) >= _F1


def is_filled_afterwards(values: NDArray[np.float64], applies: NDArray[np.bool_]) -> bool:
    """Whether a cost has one value, such as 0, far more often where it does not apply."""
    own, others = (np.nan_to_num(values[side]) for side in (applies, ~applies))
    if not len(own) or not len(others):
        return False
    usual = np.median(others)
    filled, strays = np.mean(own != usual), np.mean(others != usual)
    if strays and filled * len(own) < _LEAST_RARE_ROWS:
        return False
    return bool(filled > 5 * strays or filled > strays + 0.5)


def _marks_a_rare_class(is_filled: NDArray[np.bool_], labels: NDArray[Any]) -> bool:
    sizes = np.bincount(labels)
    counts = np.bincount(labels[is_filled], minlength=len(sizes))
    own, strays = counts.argmax(), counts.sum() - counts.max()
    least = _LEAST_RARE_ROWS if counts[own] >= 0.9 * sizes[own] else _LEAST_FILLED_ROWS
    is_marked = own != sizes.argmax() and counts[own] >= max(sizes[own] / 2, least)
    return bool(is_marked and strays <= max(0.02 * counts[own], 2))


def _bins(values: NDArray[np.float64], labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """Ranges whose ends are each class's quantiles, and one for gaps."""
    by_class = pd.Series(values).clip(-1e300, 1e300).groupby(labels)
    lower = by_class.quantile(np.array(_LOWER), interpolation="lower")
    upper = np.nextafter(by_class.quantile(np.array(_UPPER), interpolation="higher"), np.inf)
    edges = np.unique(pd.concat([lower, upper]).dropna())
    return np.where(np.isnan(values), 0, 1 + np.searchsorted(edges, values, "right"))


def _f1(
    codes: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any] | None, needs_repeats: bool
) -> float:
    """Of guessing each code's commonest class: that of the rare class, or the mean over many."""
    count, weights = labels.max() + 1, np.ones(len(labels)) if weights is None else weights
    cells, place = np.unique(codes * count + labels, return_inverse=True)
    order = np.lexsort((np.bincount(place, weights), cells // count))
    best = np.zeros(codes.max() + 1, int)
    best[cells[order] // count] = cells[order] % count  # the heaviest is written last
    guesses, common = best[codes], np.bincount(labels).argmax()
    if needs_repeats:  # a value that occurs once or twice tells nothing of other rows
        guesses[np.bincount(codes)[codes] <= 2] = common
    right = np.bincount(labels, weights * (guesses == labels), count)
    scores = 2 * right / (np.bincount(labels, weights) + np.bincount(guesses, weights, count))
    return float(scores.min() if count == 2 else scores.mean())
