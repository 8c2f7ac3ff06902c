"""Split rows by class, by group or by time."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imbtrain.checks import check_count

Split = tuple[NDArray[np.intp], NDArray[np.intp]]


def hold_out(
    labels: ArrayLike,
    share: float,
    *,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    seed: int = 0,
) -> Split:
    """The sorted indices of the rows to train on, and of about ``share`` of each class.

    A group stays on one side. With ``times``, the latest rows are held out, whatever their class.
    With both, the later rows of a group that spans the cut-off are on neither side.

    Example:
        >>> hold_out([0, 1, 0, 1], 0.5, times=[4, 3, 2, 1])
        (array([2, 3]), array([0, 1]))
    """
    held = _positions(labels, groups, times, seed) > 1 - share
    return _split(~held, held, None if times is None else groups)


def folds(
    labels: ArrayLike,
    count: int,
    *,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    seed: int = 0,
) -> list[Split]:
    """``count`` pairs of training and held-out indices; no row is held out twice.

    With ``times``, each fold trains only on earlier rows, so the first rows are never held out.
    """
    check_count(count, "folds", 2)
    positions = _positions(labels, groups, times, seed)
    if times is None:
        part = (positions * count).astype(int)
        return [(np.flatnonzero(part != i), np.flatnonzero(part == i)) for i in range(count)]
    # The first half only trains, so that no fold learns from a sliver.
    part = np.floor((2 * positions - 1) * count)
    return [_split(part < i, part == i, groups) for i in range(count)]


def stretches(times: ArrayLike, count: int, groups: ArrayLike | None = None) -> NDArray[np.intp]:
    """Number the rows by ``count`` stretches of time of like size. A group goes by its last row."""
    places = (_positions(np.zeros(np.size(times)), None, times, 0) * count).astype(np.intp)
    if groups is None:
        return places
    member = np.unique(np.asarray(groups), return_inverse=True)[1]
    last = np.zeros(member.max() + 1, np.intp)
    np.maximum.at(last, member, places)
    return last[member]


def periods(times: ArrayLike, count: int, groups: ArrayLike | None) -> NDArray[np.intp] | None:
    """:func:`stretches`, unless a quarter of the rows fall in one, as with long-lived groups."""
    places = stretches(times, count, groups)
    return places if np.bincount(places).max() <= len(places) / 4 else None


def _split(kept: NDArray[np.bool_], held: NDArray[np.bool_], groups: ArrayLike | None) -> Split:
    if groups is not None:
        held = held & ~np.isin(groups, np.asarray(groups)[kept])
    return np.flatnonzero(kept), np.flatnonzero(held)


def _positions(
    labels: ArrayLike, groups: ArrayLike | None, times: ArrayLike | None, seed: int
) -> NDArray[np.float64]:
    """A place in (0, 1) for each row, such that cutting anywhere gives a valid split."""
    classes = np.asarray(labels).astype(np.intp)
    if times is not None:
        _, moment, ties = np.unique(np.asarray(times), return_inverse=True, return_counts=True)
        return (ties.cumsum() - ties / 2)[moment] / len(classes)
    if groups is None:
        return _spread(classes, np.ones(len(classes)), seed)
    member = np.unique(np.asarray(groups), return_inverse=True)[1]
    # A group counts towards the rarest class that it holds, by its rows of that class.
    rarity = np.bincount(classes).argsort(kind="stable").argsort()[classes]
    stratum = np.full(member.max() + 1, rarity.max())
    np.minimum.at(stratum, member, rarity)
    return _spread(stratum, np.bincount(member, rarity == stratum[member]), seed)[member]


def _spread(strata: NDArray[np.intp], sizes: NDArray[np.number], seed: int) -> NDArray[np.float64]:
    """Lay each stratum's units end to end over (0, 1) in random order; return their midpoints."""
    order = np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    totals = np.bincount(strata, sizes)
    starts = totals.cumsum() - totals
    midpoints = np.empty(len(strata))
    midpoints[order] = sizes[order].cumsum() - sizes[order] / 2
    return (midpoints - starts[strata]) / totals[strata]
