"""Class names, and the index that each stands for."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imbtrain.data.keys import BOOLEANS, key_of, missing_keys, tidy, values_of
from imbtrain.data.options import DataOptions, FileOptions
from imbtrain.data.table import Table, suggest
from imbtrain.data.values import Column

MAX_CLASSES = 1_000
# Such a name is a second sign, beside its size, that a class is the common one.
_ORDINARY = re.compile(
    r"0|-1|[nf]|no[nt]?\W.*|none|ok|fine|good|honest|legit.*|genuine|normal|healthy|benign|negative"
)
_MIN_ROWS = 3  # one each to train, validate and test on


@dataclass
class Classes:
    """The classes in index order. Of two, the positive one is second.

    Attributes:
        merges_others: Whether class 0 stands for every label but the positive one.
        exact: Whether labels are compared as they are spelled.
    """

    names: list[str]
    merges_others: bool = False
    exact: bool = False

    @classmethod
    def fit(cls, counts: pd.DataFrame, options: DataOptions, is_text: bool) -> "Classes":
        """From :func:`count_labels`, of a table whose cells may all have been text."""
        target, positive, exact = str(options.target), options.positive, bool(options.exact_labels)
        key, absent = _keying(exact), _absent(options, exact)
        if options.exact_labels is None:
            _check_spellings(counts.index, options, is_text)
        counts = counts.loc[[name for name in counts.index if key(name) not in absent]]
        spellings = counts["rows"]
        if len(spellings) > 10 * MAX_CLASSES:
            raise _not_classes(target, len(spellings))
        ranked = spellings.sort_index().sort_values(ascending=False, kind="stable")
        totals = counts.groupby(key).sum()
        totals = totals.loc[sorted(totals.index, key=_natural_order)]
        sizes = totals["rows"]
        commonest = {key(name): tidy(name) for name in reversed(ranked.index)}
        names = [commonest[key] for key in sizes.index]
        if len(names) < 2:
            found = f"only the class {names[0]!r}" if names else "no labels"
            raise ValueError(
                f"The target {target!r} holds {found}. Training needs rows of at least two classes."
            )
        if positive is None and len(names) > 2:
            if len(names) > MAX_CLASSES or sizes.sum() < _MIN_ROWS * len(names):
                raise _not_classes(target, len(names))
            if (sizes >= _MIN_ROWS).sum() == 2:
                raise ValueError(
                    f"The target {target!r} has two classes and a stray label, "
                    f"{commonest[sizes.idxmin()]!r}. Correct it, or set data.positive."
                )
            return cls(names, exact=exact)
        if positive is None:
            chosen = cls(names, exact=exact).rarer(totals["weight"], options)
        else:
            chosen = cls(names, exact=exact).index(positive, "data.positive")
        fewest = min(sizes.iloc[chosen], sizes.sum() - sizes.iloc[chosen])
        if fewest < _MIN_ROWS:
            raise ValueError(
                f"The target {target!r} has a class of only {fewest} rows. Each of two classes "
                f"needs at least {_MIN_ROWS}, and many more for a useful model."
            )
        if len(names) > 2:
            return cls([f"not {names[chosen]}", names[chosen]], merges_others=True, exact=exact)
        return cls([names[1 - chosen], names[chosen]], exact=exact)

    def __len__(self) -> int:
        return len(self.names)

    def index(self, name: object, role: str) -> int:
        """The index of the class ``name``, which the setting ``role`` asked for."""
        return self.indices([name], role)[0]

    def indices(self, names: Iterable[object], role: str) -> list[int]:
        spellings = [(key, list(map(key, self.names))) for key in (tidy, key_of)]

        def find(name: object) -> int:
            for key, keys in spellings:
                if keys.count(own := key(name)) == 1:
                    return keys.index(own)
            raise ValueError(
                f"There is no class {str(name)!r} ({role}). {suggest(name, self.names)}"
            )

        return list(map(find, names))

    def encode(self, column: Column) -> NDArray[np.int64]:
        """Each row's class index, or -1 where it has no label."""
        key = _keying(self.exact)
        if self.exact:
            column = replace(column)
            column.coded = column.coded_by(key, _absent(column.options, True) - set(self.names))
        labelled, labels = column.coded.codes >= 0, column.places(list(map(key, self.names)))
        unknown = labelled & (labels < 0)
        if unknown.any() and not self.merges_others:
            raise column.refuse(
                column.cells[unknown],
                f"one of the classes {self.names[:30]}",
                "Correct or remove such rows.",
            )
        return np.where(unknown, 0, labels)

    def rarer(self, weights: pd.Series, options: DataOptions) -> int:
        """Which of two classes is the rarer in real life, from their total weights by key."""
        if isinstance(options.true_rate, dict) and options.true_rate:
            name, rate = next(iter(options.true_rate.items()))
            return self.index(name, "data.true_rate") ^ (rate > 0.5)
        keys, rarest = list(weights.index), int(weights.argmin())
        ordinary = [bool(_ORDINARY.fullmatch(key_of(name))) for name in self.names]
        ratio = weights.min() / weights.max()
        if not options.true_rate:
            if ratio < 0.9:
                return rarest
        elif not ordinary[rarest] and ratio < (0.5 if any(ordinary) else 0.1):
            return rarest  # a log that was downsampled further no longer shows which class is rare
        if "1" in keys and ratio >= 0.5:
            return keys.index("1")
        raise ValueError(
            f"The sizes of the classes {self.names} do not show which is rare in real life. "
            "Name it with data.positive."
        )


def count_labels(table: Table, options: DataOptions) -> pd.DataFrame:
    """The ``rows`` and ``weight`` of each spelling of a label. Those of chunks can be added."""
    column = table.column(options.target, "data.target")
    weights = 1.0 if options.weight is None else table.numbers(options.weight, "data.weight")
    cells = pd.DataFrame({"label": column.cells, "rows": 1, "weight": weights})
    return cells.groupby("label", observed=True).sum().rename(index=str)


def _keying(exact: bool) -> Callable[[object], str]:
    return tidy if exact else key_of


def _absent(options: FileOptions, exact: bool) -> set[str]:
    """The keys that stand for no label."""
    return {"", *map(tidy, options.missing)} if exact else missing_keys(options.missing)


def _check_spellings(spellings: Iterable[str], options: DataOptions, is_text: bool) -> None:
    """Refuse labels that could be one class written in two ways, or two codes."""
    by_key: dict[str, set[str]] = {}
    for spelling in spellings:
        by_key.setdefault(key_of(spelling), set()).add(tidy(spelling))
    has_na = "NA" in by_key.get("na", ()) and "na" not in map(key_of, options.missing)
    absent = missing_keys(options.missing)
    by_key = {key: names for key, names in by_key.items() if key not in absent}
    if set(values_of(by_key)) <= {"0", "1", "-1"}:
        return
    target, names = str(options.target), set().union(*by_key.values())
    if has_na and (not is_text or all(re.fullmatch("[A-Z]{2,5}", name) for name in names)):
        raise ValueError(
            f"The target {target!r} holds 'NA'. Pass --data.exact_labels true if that is a class, "
            "or false if those rows have no label."
        )
    # Text files that were joined often write some whole numbers as 3 and others as 3.0.
    are_whole = is_text and all(re.fullmatch(r"-?(0|[1-9]\d*)([.,]0+)?", name) for name in names)
    for key, alike in by_key.items():
        is_short = len(key) <= (2 if is_text else 3) and key != "ok"
        is_code = is_short or bool(re.search(r"\d", key))
        is_word = all(name.casefold() in BOOLEANS for name in alike)
        if len(alike) > 1 and is_code and not (is_word or are_whole):
            raise ValueError(
                f"The target {target!r} holds {sorted(alike)}. Pass --data.exact_labels true if "
                "those are different classes, or false if they are one."
            )


def _natural_order(key: str) -> tuple[float, str]:
    return (int(key) if key.removeprefix("-").isdecimal() else np.inf, key)


def _not_classes(target: str, count: int) -> ValueError:
    return ValueError(
        f"The target {target!r} has {count:,} different values, which do not look like classes: "
        f"the limit is {MAX_CLASSES:,}, and most need {_MIN_ROWS} rows. Check data.target."
    )
