"""Tell, once for a whole table, how it writes numbers and dates."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from imbtrain.data.table import Notation, Table
from imbtrain.data.values import Column, number_pattern

IsParsed = Callable[[str], bool]


def with_notation(
    chunks: Callable[[], Iterable[Table]], is_parsed: IsParsed, usual: Notation
) -> Iterator[Table]:
    """Each chunk, with what the options say, else what the columns show, else what is ``usual``.

    Args:
        chunks: Reads the table from its start. It is called again to look ahead, if a chunk has
            cells that can be read in two ways.
        is_parsed: Whether a column may hold numbers or dates that are in use.
        usual: The training file's notation.
    """
    known: dict[str, Any] = {}
    has_looked_ahead = False
    for table in chunks():
        if not has_looked_ahead and (open_parts := _learn(known, table, is_parsed)):
            has_looked_ahead = True
            for other in chunks():
                _learn(known, other, is_parsed)
                if open_parts <= known.keys():
                    break
        table.notation = usual._replace(**known)
        yield table


def _learn(known: dict[str, Any], table: Table, is_parsed: IsParsed) -> set[str]:
    """Add to ``known`` what ``table`` shows. Returns the parts that it needs and leaves open."""
    texts = [
        table.column(name, "a column")
        for name, kind in table.kinds.items()
        if kind.kind in "OU" and is_parsed(name)
    ]
    open_parts = set()
    for part, clue, readings in (
        ("decimal", r"[.,]", _decimal_marks),
        ("day_first", r"^\D*\d\d?[-/.]\d\d?[-/.]", _day_orders),
    ):
        if (given := getattr(table.options, part)) is not None:
            known[part] = given
        if part in known:
            continue
        unread = (c for c in texts if part == "decimal" or c.plain_numbers is None)
        columns = [column for column in unread if _may_hold(column, clue)]
        fits = [readings(column.sample) for column in columns]
        if not any(len(fit) == 1 for fit in fits):  # then one cell outside the samples may tell
            fits = [readings(column) for column, fit in zip(columns, fits, strict=True) if fit]
        if votes := Counter(fit[0] for fit in fits if len(fit) == 1):
            known[part] = votes.most_common(1)[0][0]
        elif any(fits):
            open_parts.add(part)
    return open_parts


def _may_hold(column: Column, pattern: str) -> bool:
    return bool(column.cells.astype("string[pyarrow]").str.contains(pattern).any())


def _decimal_marks(column: Column) -> list[Any]:
    marked = column.figures[column.figures.str.contains("[.,]").fillna(False)]
    if marked.str.fullmatch(r"\d+(\.\d+){3}").all():  # none, or network addresses
        return []
    return [mark for mark in ".," if marked.str.fullmatch(number_pattern(mark)).all()]


def _day_orders(column: Column) -> list[Any]:
    pairs = column.text.drop_duplicates().str.extract(r"^(\d\d?)[-/.](\d\d?)[-/.]").dropna()
    if pairs.empty or not column.looks_like_dates():
        return []
    may_be_months = (pairs.astype(int) <= 12).all()
    return [day_first for day_first in (False, True) if may_be_months[int(day_first)]]
