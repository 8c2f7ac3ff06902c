"""Tell the row of totals that a spreadsheet ends in from a row of data."""

import re

import numpy as np
import pandas as pd

from imbtrain.data.options import FileOptions
from imbtrain.data.values import Column

_CAPTION = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt)\b.*")
_LEAST_ROWS = 5
_TOP_ROWS = 200


def ends_in_totals(grid: pd.DataFrame, options: FileOptions, *, is_whole: bool) -> bool:
    """Whether the last row shows two signs: a caption, a column's sum, a gap where none was.

    Sums can be checked only if the ``grid`` holds the whole file.
    """
    if len(grid) <= _LEAST_ROWS:
        return False
    signs, gaps = 0, 0
    for (_, cells), last in zip(grid.items(), grid.iloc[-1].fillna(""), strict=True):
        above = cells.iloc[:-1]
        if not last.strip():
            gaps += bool((above != "").all())
        elif _CAPTION.fullmatch(last.strip().lower()):
            signs += not above.str.lower().str.contains(last.strip().lower(), regex=False).any()
        elif is_whole and re.search(r"\d", last):
            signs += _ends_in_sum(cells, options)
    return signs + bool(gaps) >= 2


def _ends_in_sum(cells: pd.Series, options: FileOptions) -> bool:
    mark = "," if re.search(r",\d\d?\D*$", cells.iloc[-1]) else "."

    def numbers(part: pd.Series) -> np.ndarray:
        return np.nan_to_num(
            Column("", part, options).numbers(options.decimal or mark)[0], posinf=0, neginf=0
        )

    *top, last = numbers(pd.concat([cells.iloc[:-1].head(_TOP_ROWS), cells.tail(1)]))
    if abs(last) <= 2 * np.abs(top).max():  # which spares most columns a full pass
        return False
    above = numbers(cells.iloc[:-1])
    return bool(np.count_nonzero(above) >= _LEAST_ROWS and np.isclose(above.sum(), last, 1e-4))
