"""All that a run learnt about its table, so that later files are read the same way."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from imbtrain.data.classes import Classes
from imbtrain.data.cost_spec import CostSpec
from imbtrain.data.encoding import Encoder
from imbtrain.data.options import CostOptions, DataOptions, FileOptions
from imbtrain.data.reading.files import read_chunks, read_table
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.table import CHUNK_CELLS, Notation, Table, name_key, suggest
from imbtrain.training.rows import Rows


@dataclass
class Labelled:
    """The rows of a table that have a label, with their class indices and real-life weights."""

    table: Table
    labels: NDArray[np.int64]
    weights: NDArray[np.float64] | None
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None

    @classmethod
    def of(cls, table: Table, classes: Classes, options: DataOptions) -> "Labelled":
        labels = classes.encode(table.column(options.target, "data.target"))
        if (labels < 0).any():
            table, labels = table.take(np.flatnonzero(labels >= 0)), labels[labels >= 0]
        return cls(table, labels, row_weights(table, options))

    def take(self, rows: NDArray[np.intp]) -> "Labelled":
        parts = (self.weights, self.groups, self.times)
        others = (None if part is None else part[rows] for part in parts)
        return Labelled(self.table.take(rows), self.labels[rows], *others)

    def real_life_weights(self, classes: Classes, options: DataOptions) -> NDArray[Any] | None:
        """The weights, scaled so that the classes have the shares of ``data.true_rate``."""
        if options.true_rate is None:
            return self.weights
        seen = np.bincount(self.labels, self.weights, len(classes))
        scale = _true_shares(options, classes)[self.labels] * seen.sum() / seen[self.labels]
        return scale if self.weights is None else scale * self.weights


@dataclass
class Schema:
    """A table's classes, costs and features.

    Attributes:
        shares: Each class's real-life share.
        costs: What mistakes cost, as numbers and column names.
        columns: Every column of the training file, in order.
        plain_actions: The action that each class calls for when it is taken as certain.
        notes: What a user should know about how the table was read.
        notation: That of the training file, for a later file that shows none.
    """

    options: DataOptions
    classes: Classes
    shares: list[float]
    costs: CostSpec
    plain_actions: list[int]
    encoder: Encoder
    columns: list[str]
    notes: list[str]
    notation: Notation = field(default_factory=Notation)

    @classmethod
    def fit(
        cls, train: Labelled, classes: Classes, options: DataOptions, costs: CostOptions
    ) -> "Schema":
        """Learn from training rows alone."""
        table = train.table
        shares = np.bincount(train.labels, train.real_life_weights(classes, options), len(classes))
        spec = CostSpec.fit(costs, classes, shares)
        spec.learn_typical(table, train.labels)
        plain_actions = spec.plain_actions(classes, spec.matrix(table))
        keep, drop, categorical = (
            {table.find(name, f"data.{role}") for name in getattr(options, role)}
            for role in ("keep", "drop", "categorical")
        )
        roles = {role: getattr(options, role) for role in ("target", "weight", "group", "time")}
        used = {r: table.find(name, f"data.{r}") for r, name in roles.items() if name is not None}
        if used["target"] in keep:
            raise ValueError("data.keep lists the target, which would leak it. Take it out.")
        leaky = {table.find(name, "a cost") for name in spec.columns} - keep - drop
        unused = drop | leaky | (set(used.values()) - keep)
        names = [name for name in table.frame.columns if name not in unused]
        encoder, left_out = Encoder.fit(table, names, categorical, keep)
        left_out |= dict.fromkeys(sorted(leaky), "a cost, which could leak the label")
        notes = _left_out_notes(left_out)
        notes += [
            f"The cost {name!r} is filled in only once the outcome is known, so decisions take it "
            f"as its mean, {mean:.4g}. A column of what each row would cost decides better."
            for name, mean in spec.typical.items()
        ]
        if not encoder.width:
            raise ValueError(f"{table.source} has no column to learn from. {' '.join(notes)}")
        columns, rates = list(table.frame.columns), (shares / shares.sum()).tolist()
        return cls(
            options, classes, rates, spec, plain_actions, encoder, columns, notes, table.notation
        )

    def check_column(self, name: object, role: str) -> None:
        if name_key(name) not in map(name_key, self.columns):
            hint = suggest(name, self.columns)
            raise ValueError(f"The table has no column {str(name)!r} ({role}). {hint}")

    def state(self) -> dict[str, Any]:
        """Plain containers, for JSON."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Schema":
        parts: dict[str, Any] = {
            "options": DataOptions(**state["options"]),
            "classes": Classes(**state["classes"]),
            "costs": CostSpec(**state["costs"]),
            "notation": Notation(*state["notation"]),
            "encoder": Encoder.from_state(state["encoder"]),
        }
        return cls(**state | parts)

    def rows(self, labelled: Labelled) -> Rows:
        """Encode labelled rows."""
        table, weights = labelled.table, labelled.real_life_weights(self.classes, self.options)
        return Rows(
            self.encoder.encode(table),
            torch.from_numpy(labelled.labels),
            len(self.classes),
            None if weights is None else torch.from_numpy(weights),
            self.costs.matrix(table),
            labelled.groups,
            labelled.times,
        )

    def read(self, source: TableLike, options: FileOptions) -> Labelled:
        """The labelled rows of a further table."""
        return Labelled.of(self.read_table(source, options), self.classes, self.options)

    def read_table(self, source: TableLike, options: FileOptions) -> Table:
        """A further table, which needs no labels."""
        return self._aligned(read_table(source, self._reading(options), self._expected()))

    def read_chunks(self, source: TableLike, options: FileOptions) -> Iterator[Table]:
        """:meth:`read_table`, in parts that take bounded memory once they are encoded."""
        width = len(self.encoder.features) and self.encoder.width
        for table in read_chunks(source, self._reading(options), self._expected()):
            yield from self._aligned(table).chunks(4 * CHUNK_CELLS // max(width, 1))

    def _reading(self, options: FileOptions) -> FileOptions:
        """Each file is written its own way, but codes for missing values belong to the data."""
        own = FileOptions(**{f.name: getattr(options, f.name) for f in fields(FileOptions)})
        return replace(own, missing=[*self.options.missing, *own.missing])

    def _expected(self) -> Sequence[str]:
        return [feature.name for feature in self.encoder.features] or self.columns

    def _aligned(self, table: Table) -> Table:
        """Where columns are known by position only, one too many or few would shift them all."""
        table.usual = self.notation
        if not table.positional:
            return table
        found, known = list(table.frame.columns), self.columns
        if table.source.lower().endswith(".npz"):
            found, known = ([name for name in names if "[" in name] for names in (found, known))
        else:
            features = [name for name in known if name_key(name) != name_key(self.options.target)]
            if not set(features) <= {f"column{i + 1}" for i in range(len(known))}:
                raise ValueError(
                    f"{table.source} has no column names, and the model finds its columns by "
                    f"name. Give it the names {features[:30]}."
                )
            known = known if len(found) >= len(known) else features
            if len(found) == len(known):
                table.frame = table.frame.set_axis(known, axis=1)
        if len(found) != len(known):
            raise ValueError(
                f"{table.source} has {len(found)} unnamed columns, but the model was trained on "
                f"{len(known)}. Give it the same columns in the same order."
            )
        return table


def row_weights(table: Table, options: DataOptions) -> NDArray[np.float64] | None:
    if options.weight is None:
        return None
    if not table.has(options.weight):
        message = f"{table.source} has no weights in {options.weight!r}, so each row counts once."
        warnings.warn(message, stacklevel=1)
        return None
    weights = table.numbers(options.weight, "data.weight", complete=True)
    if (weights <= 0).any():
        column = table.column(options.weight, "data.weight")
        raise column.refuse(column.cells[weights <= 0], "a weight above 0", "Remove it.")
    return weights


def _true_shares(options: DataOptions, classes: Classes) -> NDArray[np.float64]:
    rate, shares = options.true_rate, np.zeros(len(classes))
    for name, share in (rate if isinstance(rate, dict) else {classes.names[-1]: rate}).items():
        shares[classes.index(name, "data.true_rate")] = share
    if np.count_nonzero(shares == 0) == 1:
        shares[shares == 0] = 1 - shares.sum()
    if (shares <= 0).any() or not np.isclose(shares.sum(), 1, atol=1e-3):
        raise ValueError(
            f"data.true_rate={rate} does not give the classes {classes.names[:30]} shares that "
            "sum to 1. Give a rate such as 0.001 for two classes, or each class's share by name."
        )
    return shares


def _left_out_notes(left_out: dict[str, str]) -> list[str]:
    notes = []
    for reason in dict.fromkeys(left_out.values()):
        names = [repr(name) for name, why in left_out.items() if why == reason]
        listed = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
        remedy = "" if reason == "constant" else " List a column in data.keep to use it."
        notes.append(f"Not used as features ({reason}): {listed}.{remedy}")
    return notes
