"""How numbers are written, in the terminal and the report alike."""

import math
from collections.abc import Callable, Sequence

Format = Callable[[float | None], str]


def number(value: float | None) -> str:
    """To three digits, or whole if it is larger. Never with an exponent."""
    if value is None:
        return "-"
    if abs(value) < 1e-12:
        return "0"
    digits = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(digits, 0)}f}"


def count(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def percent(value: float | None) -> str:
    """With the digits that tell 0.01% from none, and 99.99% from all."""
    if value is None:
        return "-"
    if 0.999 < value < 1:
        return f"{value:.{min(math.ceil(-math.log10(1 - value)) - 2, 6)}%}"
    return number(100 * value) + "%"


def span(ends: Sequence[float] | None, form: Format) -> str:
    return "-" if ends is None else f"{form(ends[0])} to {form(ends[1])}"


def ranged(value: float | None, ends: Sequence[float] | None, form: Format) -> str:
    return form(value) if value is None or ends is None else f"{form(value)} ({span(ends, form)})"


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
