"""Settle, before any split, which columns are features and which rows belong together."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imbtrain.data.classes import Classes
from imbtrain.data.content.choice import EncoderOptions, chosen
from imbtrain.data.content.contents import Contents
from imbtrain.data.content.items import items_of
from imbtrain.data.cost_spec import CostSpec
from imbtrain.data.encoding import Encoder
from imbtrain.data.feature import Feature
from imbtrain.data.id_rates import Target
from imbtrain.data.kinds import CONTENTS, SPLIT_TIME
from imbtrain.data.labelled import Labelled
from imbtrain.data.leaks.copies import find_copies
from imbtrain.data.leaks.giveaways import gives_label_away, sample_of
from imbtrain.data.leaks.ids import linked, regrouped
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.reading.notation import IsParsed
from imbtrain.data.table import Table, name_key

_ROLES = {
    "weight": "the row weights",
    "group": "the groups that rows are split by",
    "drop": "listed in data.drop",
}
_SHARES_LABEL = "an id whose rows share a label"
# Reasons to leave a column out that need no note of their own.
ASKED_FOR = {*_ROLES.values(), SPLIT_TIME, _SHARES_LABEL}


@dataclass
class Screening:
    """What a look at all labelled rows found.

    Attributes:
        left_out: For each column that is no feature, the reason.
        ids: The columns whose rows share a label, and so must stay on one side of a split.
        has_copies: Whether some rows are copies of others.
        rates_ids: False for a stream, whose rows would meet their own labels in the ids' rates.
    """

    features: list[str]
    categorical: set[str]
    keep: set[str]
    time: str | None
    left_out: dict[str, str]
    ids: list[str] = field(default_factory=list)
    has_copies: bool = False
    rates_ids: bool = True
    contents: Contents = field(default_factory=Contents)
    notes: list[str] = field(default_factory=list)

    def encoder(self, rows: Labelled) -> tuple[Encoder, dict[str, str]]:
        """An encoder for these rows, and why each column is left out."""
        roles = self.features, self.categorical, self.keep, self.time
        encoder, unused = Encoder.fit(
            rows.table, *roles, Target.of(rows) if self.rates_ids else None
        )
        return replace(encoder, contents=self.contents), self.left_out | unused

    def narrow(self, rows: Labelled) -> Encoder:
        encoder, self.left_out = self.encoder(rows)
        self.features = [feature.name for feature in encoder.features]
        return encoder


def is_parsed_with(options: DataOptions) -> IsParsed:
    """Says of a column whether a fit may read it as numbers or dates."""
    names = [
        options.target,
        options.group,
        *options.drop,
        *options.categorical,
        *options.text,
        *options.image,
    ]
    unparsed = set(map(name_key, names))
    return lambda name: name_key(name) not in unparsed


def screen(
    rows: Labelled,
    classes: Classes,
    options: DataOptions,
    costs: CostOptions,
    encoders: EncoderOptions,
) -> Screening:
    """Stop at a feature that gives the label away. Copies and ids are added to ``rows.groups``."""
    found = _by_role(rows.table, options, CostSpec.fit(costs, classes, np.ones(len(classes))))
    encoder = found.narrow(rows)
    kinds = found.contents.kinds
    if not (kinds or encoder.sparse_columns or set(found.features) - {found.time}):
        by_reason = {words: kind for kind, words in CONTENTS.items()}
        kinds = {name: by_reason[why] for name, why in found.left_out.items() if why in by_reason}
        found.left_out = {name: why for name, why in found.left_out.items() if name not in kinds}
    for name, kind in kinds.items():  # a broken file stops the run before any download
        items_of(rows.table, name, kind)
    found.contents = encoder.contents = chosen(encoders, kinds, rows.table, found.notes)
    rows.table = table = encoder.with_numbers_read(rows.table)
    distinct = everything = np.arange(len(rows))
    groups = everything if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
    searches = encoder.width and not options.independent
    if searches and (copies := find_copies(encoder, table, rows.labels)) is not None:
        distinct, found.has_copies = np.unique(copies), True
        rows.groups = groups = linked(groups, copies)
        encoder = found.narrow(rows.take(distinct))  # an id that was copied looked like a category
        found.notes.append(
            f"{len(rows) - len(distinct):,} rows repeat another row's features. Such copies stay "
            "on one side of every split."
        )
    weights = rows.real_life_weights(classes, options)
    categories = {feature.name for feature in encoder.features if feature.is_category}
    roles = [options.target, options.weight, options.group, options.time]
    settled = found.keep | {table.find(name, "a role") for name in roles if name is not None}
    # Text comes first: an id explains the measurements that are constant within it.
    candidates = set(table.frame) - settled if searches else set()
    numbers = set(found.features) - categories
    for name in sorted(candidates, key=lambda name: (name in numbers, name)):
        if (
            joined := regrouped(table, name, rows.labels, weights, groups, name in found.features)
        ) is not None:
            rows.groups = groups = joined
            found.ids.append(name)
            found.notes.append(
                f"Rows with the same {name!r} nearly always share their label, so they stay on one "
                "side of every split. If new rows will have the same values, list it in data.keep."
            )
            if name in categories:
                found.features.remove(name)
                found.left_out[name] = _SHARES_LABEL
    suspects = (
        f for f in encoder.features if f.name not in found.left_out and f.name not in settled
    )
    own_weights = None if weights is None else weights[distinct]
    originals = table.take(distinct) if found.has_copies else table
    _check_features(list(suspects), originals, rows.labels[distinct], own_weights)
    return found


def _by_role(table: Table, options: DataOptions, costs: CostSpec) -> Screening:
    named = {}
    for role in ("target", "time", "keep", "categorical", "text", "image", *_ROLES):
        names = getattr(options, role)
        listed = names if isinstance(names, list) else [] if names is None else [names]
        named[role] = table.find_all(listed, f"data.{role}")
    keep = named["keep"]
    if named["target"] & keep:
        raise ValueError("data.keep lists the target, which would leak it. Take it out.")
    prices = sorted(table.find(name, "a cost") for name in costs.columns)
    left_out = dict.fromkeys(prices, "a cost, which could leak the label")
    left_out |= {name: why for role, why in _ROLES.items() for name in sorted(named[role])}
    left_out = {name: why for name, why in left_out.items() if name not in keep}
    kinds = {name: kind for kind in CONTENTS for name in sorted(named[kind], key=name_key)}
    for name, kind in kinds.items():
        for role in (r for r in named if r not in (kind, "group", "keep") and name in named[r]):
            raise ValueError(f"data.{kind} and data.{role} both name {name!r}. Keep one.")
        left_out.pop(name, None)
    unused = left_out.keys() | named["target"] | kinds.keys()
    features = [name for name in table.frame if name not in unused]
    time = next(iter(named["time"] - keep), None)
    return Screening(features, named["categorical"], keep, time, left_out, contents=Contents(kinds))


def _check_features(
    features: list[Feature], table: Table, labels: NDArray[np.int64], weights: NDArray[Any] | None
) -> None:
    def values(feature: Feature, rows: Table) -> NDArray[Any]:
        if feature.is_category:
            return feature.column(rows).keys.cat.codes.to_numpy(np.int64)
        return feature.values(rows)

    sample = sample_of(labels)
    few = table.take(sample)
    leaks = [
        feature.name
        for feature in features
        if gives_label_away(values(feature, few), labels[sample])
        and gives_label_away(values(feature, table), labels, weights)
    ]
    if leaks:
        which = f"Column {leaks[0]!r}" if len(leaks) == 1 else f"Each of the columns {leaks[:30]}"
        raise ValueError(
            f"{which} alone gives the label away. List it in data.drop if it is filled in only "
            "once the outcome is known, in data.group if it is an id, or in data.keep if new rows "
            "will have it beforehand."
        )
