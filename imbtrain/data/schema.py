"""All that a run learnt about its table, so that later files are read the same way."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imbtrain.data.classes import Classes
from imbtrain.data.cost_spec import CostSpec
from imbtrain.data.encoding import Encoder
from imbtrain.data.id_rates import Target
from imbtrain.data.kinds import CONTENTS
from imbtrain.data.labelled import Labelled, unlabelled_note
from imbtrain.data.leaks.copies import find_copies
from imbtrain.data.leaks.ids import linked
from imbtrain.data.options import CostOptions, DataOptions, FileOptions, Name
from imbtrain.data.reading.files import read_chunks, read_table
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.reading.notation import IsParsed
from imbtrain.data.screening import ASKED_FOR, Screening
from imbtrain.data.table import Notation, Table, name_key
from imbtrain.training.rows import Rows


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
        left_out: For each column that is no feature, the reason.
        counts: Each class's training rows.
        usual_gaps: For each feature, the share of held-out rows in which it was empty or unseen.
        ids: The columns, beside ``options.group``, whose rows were kept together.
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
    left_out: dict[str, str] = field(default_factory=dict)
    counts: list[int] = field(default_factory=list)
    usual_gaps: dict[str, float] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)

    @classmethod
    def fit(
        cls,
        train: Labelled,
        classes: Classes,
        options: DataOptions,
        costs: CostOptions,
        found: Screening,
    ) -> "Schema":
        """Learn from training rows alone."""
        table, weights = train.table, train.real_life_weights(classes, options)
        shares = np.bincount(train.labels, weights, len(classes))
        spec = CostSpec.fit(costs, classes, shares)
        spec.learn_typical(table, train.labels, weights, found.keep)
        plain_actions = spec.plain_actions(classes, spec.matrix(table))
        encoder, left_out = found.encoder(train)
        notes = found.notes + _left_out_notes(left_out)
        notes += [
            f"The cost {name!r} is filled in only once the outcome is known, so decisions take it "
            f"as its mean, {mean:.4g}. A column of what each row would cost decides better. If "
            "this is one, list it in data.keep."
            for name, mean in spec.typical.items()
        ]
        if not encoder.width:
            raise ValueError(f"{table.source} has no column to learn from. {' '.join(notes)}")
        columns, rates = list(table.frame.columns), (shares / shares.sum()).tolist()
        counts = np.bincount(train.labels, minlength=len(classes)).tolist()
        learnt = options, classes, rates, spec, plain_actions, encoder, columns, notes
        return cls(*learnt, table.notation, left_out, counts, ids=found.ids)

    @property
    def group_columns(self) -> list[Name]:
        """The user's column of groups, and the ids that were found."""
        return [name for name in (self.options.group, *self.ids) if name is not None]

    @property
    def common(self) -> int:
        """The class that a row is taken for when nothing is done."""
        return 0 if len(self.classes) == 2 else int(np.argmax(self.shares))

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Plain containers for JSON, and the encoder's tensors."""
        encoder, tensors = self.encoder.state()
        return asdict(replace(self, encoder=Encoder())) | {"encoder": encoder}, tensors

    @classmethod
    def from_state(cls, state: dict[str, Any], tensors: dict[str, Tensor]) -> "Schema":
        parts: dict[str, Any] = {
            "options": DataOptions(**state["options"]),
            "classes": Classes(**state["classes"]),
            "costs": CostSpec(**state["costs"]),
            "notation": Notation(*state["notation"]),
            "encoder": Encoder.from_state(state["encoder"], tensors),
        }
        return cls(**state | parts)

    def rows(self, labelled: Labelled, *, is_training: bool = False) -> Rows:
        """Encode labelled rows, which may be those that the schema was fitted on."""
        target = Target.of(labelled) if is_training and self.encoder.rates else None
        table, weights = labelled.table, labelled.real_life_weights(self.classes, self.options)
        return Rows(
            self.encoder.encode(table, target=target),
            torch.from_numpy(labelled.labels),
            len(self.classes),
            None if weights is None else torch.from_numpy(weights),
            self.costs.matrix(table),
            labelled.groups,
            labelled.times,
        )

    def labelled(self, table: Table) -> tuple[Labelled, list[str]]:
        """The rows of a further table that can be used, and notes on the others."""
        rows = Labelled.of(table, self.classes, self.options)
        is_skipped, notes = self.encoder.contents.skipped(rows.table)
        return rows.without(is_skipped), unlabelled_note(len(table) - len(rows)) + notes

    def with_groups(self, rows: Labelled) -> Labelled:
        """Further ``rows``, with the groups within which they are not independent."""
        searches = not self.options.independent
        groups = find_copies(self.encoder, rows.table, rows.labels) if searches else None
        for name in filter(rows.table.has, self.group_columns):
            codes = rows.table.column(name, "a group").keys.cat.codes.to_numpy(np.int64)
            groups = linked(np.arange(len(rows)) if groups is None else groups, codes)
        return replace(rows, groups=groups)

    def read_table(self, source: TableLike, options: FileOptions) -> Table:
        """A further table, which needs no labels."""
        return self._aligned(read_table(source, *self._reading(options)))

    def read_chunks(self, source: TableLike, options: FileOptions) -> Iterator[Table]:
        """:meth:`read_table`, in parts that take bounded memory once they are encoded."""
        for table in read_chunks(source, *self._reading(options)):
            yield from self.encoder.parts(self._aligned(table))

    def _reading(
        self, options: FileOptions
    ) -> tuple[FileOptions, Sequence[str], IsParsed, Notation]:
        """Each file is written its own way, but missing codes and the zone belong to the data."""
        own = FileOptions(**{f.name: getattr(options, f.name) for f in fields(FileOptions)})
        own.missing = [*self.options.missing, *own.missing]
        own.timezone = own.timezone or self.options.timezone
        features = self.encoder.features
        names = [f.name for f in features if not f.is_category] + self.costs.columns
        parsed = set(map(name_key, [*names, self.options.weight, self.options.time]))

        def is_parsed(name: str) -> bool:
            return name_key(name) in parsed or bool(re.fullmatch(r"column\d+", name))

        expected = [*(f.name for f in features), *self.encoder.contents.kinds]
        return own, expected or self.columns, is_parsed, self.notation

    def _aligned(self, table: Table) -> Table:
        """Where columns are known by position only, one too many or few would shift them all."""
        if table.is_folder:
            if len(images := self.encoder.contents.named("image")) != 1:
                raise ValueError(f"{table.source} is a folder of images. This run needs a table.")
            names = [images[0], str(self.options.target)]
            return replace(table, frame=table.frame.set_axis(names, axis=1))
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
                table = replace(table, frame=table.frame.set_axis(known, axis=1))
        if len(found) != len(known):
            raise ValueError(
                f"{table.source} has {len(found)} unnamed columns, but the model was trained on "
                f"{len(known)}. Give it the same columns in the same order."
            )
        return table


def _left_out_notes(left_out: dict[str, str]) -> list[str]:
    notes = []
    for reason in dict.fromkeys(why for why in left_out.values() if why not in ASKED_FOR):
        names = [repr(name) for name, why in left_out.items() if why == reason]
        listed = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
        key = next((kind for kind, words in CONTENTS.items() if words == reason), "keep")
        remedy = "" if reason == "constant" else f" List a column in data.{key} to use it."
        notes.append(f"Not used as features ({reason}): {listed}.{remedy}")
    return notes
