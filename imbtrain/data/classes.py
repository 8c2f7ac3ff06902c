"""Class names, and the index that each stands for."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from imbtrain.data.options import DataOptions
from imbtrain.data.table import Table, suggest
from imbtrain.data.values import MISSING, Column, key_of, tidy

MAX_CLASSES = 1_000
_MIN_ROWS = 3  # one each to train, validate and test on


@dataclass
class Classes:
    """The classes in index order. Of two, the positive one is second.

    Attributes:
        merges_others: Whether class 0 stands for every label but the positive one.
    """

    names: list[str]
    merges_others: bool = False

    @classmethod
    def fit(cls, counts: pd.DataFrame, options: DataOptions) -> "Classes":
        """From :func:`count_labels`."""
        spellings, target, positive = counts["rows"], str(options.target), options.positive
        if len(spellings) > 10 * MAX_CLASSES:
            raise _not_classes(target, len(spellings))
        ranked = spellings.sort_index().sort_values(ascending=False, kind="stable")
        totals = counts.groupby(key_of).sum()
        totals = totals.loc[sorted(totals.index, key=_natural_order)]
        sizes = totals["rows"]
        commonest = {key_of(name): tidy(name) for name in reversed(ranked.index)}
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
            return cls(names)
        if positive is None:
            chosen = cls(names).rarer(totals["weight"], options)
        else:
            chosen = cls(names).index(positive, "data.positive")
        fewest = min(sizes.iloc[chosen], sizes.sum() - sizes.iloc[chosen])
        if fewest < _MIN_ROWS:
            raise ValueError(
                f"The target {target!r} has a class of only {fewest} rows. Each of two classes "
                f"needs at least {_MIN_ROWS}, and many more for a useful model."
            )
        if len(names) > 2:
            return cls([f"not {names[chosen]}", names[chosen]], merges_others=True)
        return cls([names[1 - chosen], names[chosen]])

    def __len__(self) -> int:
        return len(self.names)

    def index(self, name: object, role: str) -> int:
        """The index of the class ``name``, which the setting ``role`` asked for."""
        keys = list(map(key_of, self.names))
        if key_of(name) not in keys:
            raise ValueError(
                f"There is no class {str(name)!r} ({role}). {suggest(name, self.names)}"
            )
        return keys.index(key_of(name))

    def encode(self, column: Column) -> NDArray[np.int64]:
        """Each row's class index, or -1 where it has no label."""
        labelled = column.keys.notna().to_numpy()
        keys = column.keys.cat.set_categories(list(map(key_of, self.names)))
        labels = keys.cat.codes.to_numpy(np.int64)
        unknown = labelled & (labels < 0)
        if unknown.any() and not self.merges_others:
            raise column.refuse(
                column.cells[unknown],
                f"one of the classes {self.names[:30]}",
                "Correct or remove such rows.",
            )
        labels = np.where(unknown, 0, labels)
        for index, name in enumerate(self.names):
            if key_of(name) in MISSING:  # such as NA, which an estimator's labels may hold
                labels[(column.cells == name).to_numpy(bool, na_value=False)] = index
        return labels

    def rarer(self, weights: pd.Series, options: DataOptions) -> int:
        """Which of two classes is the rarer in real life, from their total weights by key."""
        if isinstance(options.true_rate, dict) and options.true_rate:
            name, rate = next(iter(options.true_rate.items()))
            return self.index(name, "data.true_rate") ^ (rate > 0.5)
        # A log that was downsampled to near balance no longer shows which class is rare.
        clear = 0.5 if options.true_rate else 0.9
        if weights.min() < clear * weights.max():
            return int(weights.argmin())
        if "1" in weights.index:
            return list(weights.index).index("1")
        raise ValueError(
            f"The classes {self.names} are too alike in size to tell which one to find. "
            "Name it with data.positive."
        )


def count_labels(table: Table, options: DataOptions) -> pd.DataFrame:
    """The ``rows`` and ``weight`` of each spelling of a label. Those of chunks can be added."""
    column = table.column(options.target, "data.target")
    weights = 1.0 if options.weight is None else table.numbers(options.weight, "data.weight")
    cells = pd.DataFrame({"label": column.cells, "rows": 1, "weight": weights})
    return cells[column.keys.notna()].groupby("label", observed=True).sum().rename(index=str)


def _natural_order(key: str) -> tuple[float, str]:
    return (int(key) if key.removeprefix("-").isdecimal() else np.inf, key)


def _not_classes(target: str, count: int) -> ValueError:
    return ValueError(
        f"The target {target!r} has {count:,} different values, which do not look like classes: "
        f"the limit is {MAX_CLASSES:,}, and most need {_MIN_ROWS} rows. Check data.target."
    )
