"""The array work behind an epoch: choosing rows within groups, and ordering them.

A draw costs time in proportion to the rows drawn, not to the rows there are.
"""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

# Rows handled at a time, so that temporaries stay in the processor's cache.
BLOCK = 1 << 15
# Beyond this many groups a batch may not hold them all, so their order must keep changing.
_FEW_GROUPS = 16


def bounds(sizes: np.ndarray) -> np.ndarray:
    """Where consecutive runs of these sizes start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)])


class Groups:
    """Row numbers sorted by group, at four bytes a row.

    Args:
        group: The group of each row.
        count: How many groups there are.
        rows: The number of each row, if it is not its position in ``group``.
    """

    def __init__(self, group: np.ndarray, count: int, rows: np.ndarray | None = None) -> None:
        largest = len(group) if rows is None else rows.max(initial=0)
        self.rows: np.ndarray = np.empty(len(group), np.int32 if largest < 2**31 else np.int64)
        # A counting sort by blocks: one argsort of everything would need 16 bytes a row.
        step = max(8 * BLOCK, 256 * count)
        blocks = [group[start : start + step] for start in range(0, len(group), step)]
        tallies = [np.bincount(block, minlength=count) for block in blocks]
        self.sizes: np.ndarray = sum(tallies, np.zeros(count, np.int64))
        self.bounds = bounds(self.sizes)
        filled = self.bounds[:-1].copy()
        for number, (block, tally) in enumerate(zip(blocks, tallies, strict=True)):
            order = block.astype(np.min_scalar_type(count)).argsort(kind="stable") + number * step
            slots = np.repeat(filled - bounds(tally)[:-1], tally) + np.arange(len(block))
            self.rows[slots] = order if rows is None else rows[order]
            filled += tally

    def __getitem__(self, group: int | np.integer) -> np.ndarray:
        return self.rows[self.bounds[group] : self.bounds[group + 1]]

    def cycle(self, quotas: np.ndarray, epoch: int, seed: int, rng: Generator) -> np.ndarray:
        """``quotas[g]`` rows of each group in turn, using all of a group before repeating any.

        A group gives as many whole shuffled passes as its quota holds. The rest is a window
        that moves on each epoch round a ring of the group's rows, in an order fixed by ``seed``.
        """
        sizes = self.sizes.clip(min=1)
        passes, rest = np.divmod(quotas, sizes)
        first = epoch % sizes * rest % sizes
        windows = np.split(self._ring(first, rest, seed), bounds(rest)[1:-1])
        parts = [self.rows[:0]]
        for group in np.flatnonzero(quotas):
            if passes[group]:
                whole = np.tile(self[group], (passes[group], 1))
                parts.append(rng.permuted(whole, axis=1, out=whole).ravel())
            # Rows not yet seen in this lap of the ring come before those of the next lap.
            lap_end = sizes[group] - first[group]
            rng.shuffle(windows[group][:lap_end])
            rng.shuffle(windows[group][lap_end:])
            parts.append(windows[group])
        return np.concatenate(parts)

    def choose(self, quotas: np.ndarray, rng: Generator) -> np.ndarray:
        """``quotas[g]`` rows of each group in turn, each drawn independently."""
        return np.concatenate([rng.choice(self[g], quotas[g]) for g in np.flatnonzero(quotas)])

    def _ring(self, first: np.ndarray, lengths: np.ndarray, seed: int) -> np.ndarray:
        keys = np.random.default_rng(seed).integers(2**62, size=len(self.sizes))
        edges = bounds(lengths)
        groups = np.repeat(np.arange(len(lengths)), lengths)
        rows = np.empty(len(groups), self.rows.dtype)
        for start in range(0, len(rows), BLOCK):
            group = groups[start : start + BLOCK]
            size = self.sizes[group]
            place = (np.arange(start, start + len(group)) + (first - edges[:-1])[group]) % size
            rows[start : start + BLOCK] = self.rows[
                self.bounds[group] + permute(place, size, keys[group])
            ]
        return rows


def permute(place: np.ndarray, size: np.ndarray, key: np.ndarray) -> np.ndarray:
    """What stands at ``place`` in the shuffle of ``range(size)`` that ``key`` picks.

    The shuffle is never built. A Feistel network permutes the smallest square that holds
    ``size`` cells, and is applied again to any result that falls outside them.
    """
    side = np.ceil(np.sqrt(size)).astype(np.uint64)
    left, right = np.divmod(place.astype(np.uint64), side)
    salt = key.astype(np.uint64)
    for _ in range(4):
        salt *= np.uint64(0xD1342543DE82EF95)
        mixed = (right + salt) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xBF58476D1CE4E5B9)
        left += (mixed >> 32) * side >> 32
        left, right = right, np.minimum(left, left - side)  # modulo side, by unsigned wrap-around
    found = (left * side + right).astype(np.int64)
    if len(outside := np.flatnonzero(found >= size)):
        found[outside] = permute(found[outside], size[outside], key[outside])
    return found


def apportion(shares: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to ``shares`` that sum to ``total``; no share above 0 gets 0."""
    present = shares > 0
    if total < present.sum():
        raise ValueError(
            f"num_samples={total} cannot hold a row of each of {present.sum()} classes. "
            "Pass at least that many."
        )
    exact = shares * (total / shares.sum())
    if (short := present & (exact < 1 - 1e-9)).any():
        return short + apportion(np.where(short, 0, shares), total - short.sum())
    quotas = exact.astype(np.int64)
    quotas[(quotas - exact).argsort(kind="stable")[: total - quotas.sum()]] += 1
    return quotas


def shuffle_runs(entries: np.ndarray, sizes: np.ndarray, rng: Generator) -> np.ndarray:
    """``entries`` with each consecutive run shuffled within itself."""
    order = np.arange(len(entries))
    for run in np.split(order, bounds(sizes)[1:-1]):
        rng.shuffle(run)
    return entries[order]


def by_weight(cumulative: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """``count`` shuffled positions, in proportion to the weights whose running sum is given.

    One comes from each equal slice of the total weight. That is unbiased, less noisy than
    independent draws, and searches the sums in order.
    """
    points = (np.arange(count) + rng.random(count)) * (cumulative[-1] / max(count, 1))
    chosen = cumulative.searchsorted(points.clip(max=np.nextafter(cumulative[-1], 0)), "right")
    rng.shuffle(chosen)
    return chosen


def deal(
    entries: np.ndarray, sizes: np.ndarray, rank: int, replicas: int
) -> tuple[np.ndarray, np.ndarray]:
    """One rank's share of each run of ``entries``, and the sizes of those shares.

    A rank that falls one short repeats an entry, so that all ranks take as many steps.
    """
    if replicas == 1:
        return entries, sizes
    share = entries[rank::replicas]
    sizes = np.diff((bounds(sizes) - rank + replicas - 1) // replicas)
    if len(share) * replicas < len(entries):
        return np.append(share, entries[rank % len(entries)]), np.append(sizes, 1)
    return share, sizes


def spread(entries: np.ndarray, sizes: np.ndarray, rng: Generator) -> np.ndarray:
    """Interleave consecutive runs of ``entries``, so that any stretch holds its share of each."""
    sizes = sizes[sizes > 0]
    if len(sizes) < 2:
        return entries
    times = np.empty(len(entries))
    for start, stop in pairwise(bounds(sizes).tolist()):
        phase = rng.random(stop - start if len(sizes) > _FEW_GROUPS else 1)
        np.divide(np.arange(stop - start) + phase, stop - start, out=times[start:stop])
    # The stable sort merges a few sorted runs in linear time; the default is quicker on many.
    return entries[times.argsort(kind=None if len(sizes) > _FEW_GROUPS else "stable")]
