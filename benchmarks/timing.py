"""Time rival calls side by side."""

import itertools
import time


def fastest_times(calls, budget=1.0, rounds=20, burst=1):
    """The best time in seconds of each of ``calls``, a mapping from names to functions.

    The calls take turns, so that a busy spell hits them alike. Each has up to ``rounds`` turns,
    and stops early once it has used ``budget`` seconds. A turn is ``burst`` calls in a row: a
    library's idle threads spin for a moment, which slows the first call of a rival.
    """
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for (name, call), _ in itertools.product(calls.items(), range(burst)):
            if sum(times[name]) < budget:
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: min(taken) for name, taken in times.items()}


def print_row(*cells):
    """Print one line of a Markdown table, with floats to three significant digits."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*titles):
    """Print the head of a Markdown table."""
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
