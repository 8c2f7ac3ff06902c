"""A table's training, validation and test rows, encoded."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from imbtrain.data.drift import held_out_gaps
from imbtrain.data.labelled import Labelled, joined
from imbtrain.data.leaks.copies import content_keys, row_hashes
from imbtrain.data.leaks.seen import SeenRows
from imbtrain.data.schema import Schema
from imbtrain.training.rows import Rows
from imbtrain.training.splits import hold_out

_JUDGED_ROWS = 50_000


@dataclass
class Tables:
    """The parts of a table before they are encoded.

    Attributes:
        whole: Every row of the table, those of no part included.
        has_copies: Whether some rows are copies of others.
    """

    train: Labelled
    val: Labelled | None
    test: Labelled | None
    whole: Labelled
    has_copies: bool


class Splits:
    """Encoded rows, and the schema that the training rows gave."""

    def __init__(self, schema: Schema, tables: Tables) -> None:
        self.schema, self.tables, options = schema, tables, schema.options
        if options.val_path:
            tables.val = self._unseen(options.val_path, "validation")
        if options.test_path and tables.test is None:
            tables.test = self._unseen(options.test_path, "test")
        parts = {"training": tables.train, "validation": tables.val, "test": tables.test}
        for part, rows in parts.items():
            if (
                rows is not None
                and not len(rows)
                and rows.times is not None
                and rows.groups is not None
            ):
                names = schema.group_columns
                raise ValueError(
                    f"No {part} rows are left, since every group of {names} began before the "
                    "cut-off. Split by data.time or data.group alone, and set data.independent if "
                    "new rows will come from the same groups."
                )
            if rows is not None and len(np.unique(rows.labels)) < (1 if part == "test" else 2):
                remedy = (
                    f" If new rows will share {schema.ids[0]!r} with these, list it in data.keep."
                    if schema.ids
                    else ""
                )
                raise ValueError(
                    f"The {len(rows)} {part} rows hold fewer than two classes. Add rows of "
                    f"the rare class, or change data.test_size, val_size, group or time.{remedy}"
                )
        self.train = schema.rows(tables.train, is_training=True)
        self.val: Rows | None = None if tables.val is None else schema.rows(tables.val)
        if schema.encoder.contents.named("image"):
            self.test  # noqa: B018 (a file that is cut short must stop the run before it trains)

    @cached_property
    def test(self) -> Rows | None:
        return None if self.tables.test is None else self.schema.rows(self.tables.test)

    @cached_property
    def seen(self) -> SeenRows:
        """Recognises the rows that shape the model."""
        hashes = row_hashes(self.schema.encoder, self._shaping.table)
        return SeenRows.of(hashes, self._shaping.labels, self.tables.has_copies)

    @property
    def _shaping(self) -> Labelled:
        train, val = self.tables.train, self.tables.val
        return train if val is None or self.schema.options.val_path else joined([train, val])

    def usual_gaps(self) -> dict[str, float]:
        """For each feature, how often it is empty or unseen among held-out rows."""
        rows, held = self.tables.train, self.tables.test or self.tables.val
        if held is None:
            parts = hold_out(rows.labels, 0.2, groups=rows.groups, times=rows.times)
            rows, held = map(rows.take, parts) if all(map(len, parts)) else (rows, rows)
        sample = np.arange(0, len(held), 1 + len(held) // _JUDGED_ROWS)
        return held_out_gaps(self.schema.encoder, rows.table, held.table.take(sample))

    def _unseen(self, path: str, part: str) -> Labelled:
        """A file's rows, less the copies of training rows and those of their groups."""
        schema, options = self.schema, self.schema.options
        # Against the whole table, all of which a refit trains on.
        train = self.tables.whole.table
        rows, notes = schema.labelled(schema.read_table(path, options))
        schema.notes += notes
        is_seen = np.zeros(len(rows), bool)
        if schema.encoder.contents.kinds and not options.independent:
            keys, known_keys = (
                content_keys(schema.encoder, own.table, own.labels)
                for own in (rows, self.tables.whole)
            )
            is_seen = np.isin(keys, known_keys) & (keys > 0)
        elif self.seen.occur_in(hashes := row_hashes(schema.encoder, rows.table)):
            is_seen = np.isin(hashes, row_hashes(schema.encoder, train))
        names = list(filter(rows.table.has, schema.group_columns))
        for name in names:
            own, known = (table.column(name, "a group") for table in (rows.table, train))
            is_seen |= np.isin(own.hashes, known.hashes) & own.keys.notna().to_numpy()
        if is_seen.mean() > 0.9:
            raise ValueError(
                f"{is_seen.sum():,} of the {len(rows):,} rows of {path} are copies of training "
                f"rows{f', or share {names} with them' if names else ''}. Pass other {part} rows."
            )
        if is_seen.any():
            schema.notes.append(
                f"{is_seen.sum():,} {part} rows are left out, as copies of training rows or part "
                "of their groups."
            )
        kept = schema.with_groups(rows.take(np.flatnonzero(~is_seen)))
        return replace(kept, left_out=(*rows.left_out, rows.table.take(np.flatnonzero(is_seen))))


def spanning_note(count: int) -> list[str]:
    note = f"{count:,} rows after the cut-off are no test rows, since their groups began before it."
    return [note] * (count > 0)
