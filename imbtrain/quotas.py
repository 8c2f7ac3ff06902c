"""How many rows each class has after resampling, from ``ratio``, ``counts`` or ``percent``."""

import math
from collections.abc import Mapping
from fractions import Fraction

import torch
from torch import Tensor

from imbtrain.checks import check_count


def oversampled_counts(
    sizes: Tensor,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    percent: float | None = None,
) -> Tensor:
    """Class sizes after oversampling. A class with no rows stays empty.

    Args:
        sizes: Rows in each class now, ``(C,)``.
        ratio: Lift each class to at least this share of the largest. The default is 1.
        counts: The exact size of each class named; the others stay as they are.
        percent: Add this percentage of its own size to each class but the largest.

    Example:
        >>> oversampled_counts(torch.tensor([100, 7, 0, 40]), ratio=0.25).tolist()
        [100, 25, 0, 40]
    """
    now = _checked_sizes(sizes, ratio=ratio, counts=counts, percent=percent)
    largest = max(now)
    if counts is not None:
        after = _exact_counts(now, counts, grow=True)
    elif percent is not None:
        if not 0 <= percent < math.inf:
            raise ValueError(f"percent={percent!r} is out of range. Pass 0 or more.")
        share = _as_written(percent) / 100
        after = [size if size == largest else size + round(share * size) for size in now]
    else:
        floor = math.ceil(checked_ratio(ratio) * largest)
        after = [max(size, floor) if size else 0 for size in now]
    return torch.tensor(after, device=sizes.device)


def undersampled_counts(
    sizes: Tensor,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    percent: float | None = None,
) -> Tensor:
    """Class sizes after undersampling.

    Args:
        sizes: Rows in each class now, ``(C,)``.
        ratio: Cut each class to at most the smallest divided by this. The default is 1.
        counts: The exact size of each class named; the others stay as they are.
        percent: Refused, since it counts rows to add.

    Example:
        >>> undersampled_counts(torch.tensor([100, 7, 0, 40]), ratio=0.1).tolist()
        [70, 7, 0, 40]
    """
    now = _checked_sizes(sizes, ratio=ratio, counts=counts, percent=percent)
    if percent is not None:
        raise ValueError(
            f"percent={percent!r} counts rows to add, and undersampling adds none. "
            "Pass ratio or counts."
        )
    if counts is not None:
        after = _exact_counts(now, counts, grow=False)
    else:
        cap = math.floor(min(filter(None, now)) / checked_ratio(ratio))
        after = [min(size, cap) for size in now]
    return torch.tensor(after, device=sizes.device)


def checked_ratio(ratio: float | None) -> Fraction:
    """A rare-to-common ratio as an exact fraction; None means 1."""
    if ratio is None:
        return Fraction(1)
    if isinstance(ratio, str | Mapping) or not 0 < ratio <= 1:
        raise ValueError(
            f"ratio={ratio!r} is out of range. It is rare rows over common rows, above 0 and "
            "at most 1: pass 0.1 for one rare row to ten common ones, or counts= for exact sizes."
        )
    return _as_written(ratio)


def _as_written(number: float) -> Fraction:
    # In floats, 0.07 * 100 is over 7 and would round up to 8 rows.
    return Fraction(float(number)).limit_denominator(10**9) or Fraction(float(number))


def _checked_sizes(sizes: Tensor, **amounts: object) -> list[int]:
    given = [f"{name}={value!r}" for name, value in amounts.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each say how much to resample. Pass only one.")
    now: list[int] = sizes.tolist()
    present = [label for label, size in enumerate(now) if size]
    if len(present) < 2:
        found = f"only class {present[0]}" if present else "no rows"
        raise ValueError(f"The labels hold {found}. Resampling needs rows of at least two classes.")
    return now


def _exact_counts(now: list[int], counts: Mapping[int, int], *, grow: bool) -> list[int]:
    if not isinstance(counts, Mapping):
        raise TypeError(f"counts={counts!r} is not a mapping. Pass {{class index: rows}}.")
    after = list(now)
    for key, value in counts.items():
        label = check_count(key, "a class in counts", 0)
        wanted = check_count(value, f"counts[{label}]", 0)
        if label >= len(now) or not now[label]:
            raise ValueError(f"counts names class {label}, which has no rows. Leave it out.")
        if wanted != now[label] and (wanted > now[label]) != grow:
            verb, bound = ("adds", "least") if grow else ("removes", "most")
            raise ValueError(
                f"counts asks for {wanted} rows of class {label}, which has {now[label]}, but "
                f"this method only {verb} rows. Ask for at {bound} {now[label]}."
            )
        after[label] = wanted
    return after
