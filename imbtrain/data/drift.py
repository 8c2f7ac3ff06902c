"""Notice a feature that has turned empty, or into values that the model has never seen."""

from collections import Counter

import numpy as np

from imbtrain.data.encoding import Encoder
from imbtrain.data.table import Table

_LEAST_ROWS = 50  # that have turned so
_RISE = 0.3  # of all rows
_REMAINING = 0.1  # of the values that a mostly empty feature usually has


def held_out_gaps(encoder: Encoder, train: Table, held: Table) -> dict[str, float]:
    """For each feature, the share of ``held`` rows in which it is empty or new to ``train``."""
    gaps = {}
    for feature in encoder.features:
        if feature.is_category and feature.name in encoder.rates:
            column = feature.column(held)
            unknown = column.is_missing | ~np.isin(column.hashes, feature.column(train).hashes)
        elif feature.is_category:
            seen = feature.column(train).places(feature.levels)
            levels = [feature.levels[place] for place in np.unique(seen[seen >= 0])]
            unknown = feature.column(held).places(levels) < 0
        else:
            unknown = feature.is_unknown(feature.values(held))
        gaps[feature.name] = float(unknown.mean())
    contents = encoder.contents
    return gaps | {name: contents.items(held, name).gaps / len(held) for name in contents.kinds}


def drifted(usual: dict[str, float], unknown: Counter[str], rows: int) -> list[str]:
    """A sentence for each feature that is ``unknown`` in far more of ``rows`` than is ``usual``."""
    return [
        f"Column {name!r} is empty or holds unseen values in {unknown[name] / rows:.0%} of "
        f"{rows:,} rows, against {share:.0%} of the held-out rows."
        for name, share in usual.items()
        if (excess := unknown[name] - share * rows) >= _LEAST_ROWS
        and (excess >= _RISE * rows or rows - unknown[name] <= _REMAINING * (1 - share) * rows)
    ]
