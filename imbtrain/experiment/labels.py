"""Labels as scikit-learn passes them, and the classes that they stand for."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from imbtrain.data.classes import MAX_CLASSES, Classes
from imbtrain.data.keys import MISSING, key_of, tidy
from imbtrain.data.options import DataOptions, Name
from imbtrain.data.table import Table


def read_labels(table: Table, y: Any, target: Name | None) -> tuple[NDArray[Any], str]:
    """The labels, and a name for their column. That is one of the table's if it holds them."""
    if y is None and target is None:
        raise ValueError(
            "fit requires y to be passed, but the target y is None. Pass the labels, or name "
            "their column in data.target."
        )
    if y is None:
        y = table.frame[table.find(target, "data.target")]
    own = getattr(y, "name", None) or next(iter(getattr(y, "columns", ())), None)
    labels = column_or_1d(np.asarray(y, object if isinstance(y, list) else None), warn=True)
    if len(labels) != len(table):
        raise ValueError(f"y has {len(labels)} labels for {len(table)} rows. Pass one a row.")
    if (missing := pd.isna(labels)).any():
        raise ValueError(f"y[{missing.argmax()}] is missing (NaN). Drop the rows with no label.")
    if labels.dtype == object:
        labels = pd.Series(labels).infer_objects().to_numpy()
    if labels.dtype.kind == "f":
        check_classification_targets(labels)
    name = str(target if target is not None else own if isinstance(own, str) else "target")
    if table.has(name):
        name = table.find(name, "data.target")
        if target is None and (table.frame[name].astype(str) != labels.astype(str)).any():
            return read_labels(table, pd.Series(labels, name=f"{name}_"), None)
    return labels, name


def class_indices(
    labels: NDArray[Any], weights: NDArray[Any] | None, options: DataOptions, is_sided: bool
) -> tuple[Classes, NDArray[np.int64], NDArray[Any]]:
    """The classes, each row's index among them, and the distinct labels in sorted order.

    ``is_sided`` says whether it matters which of two classes is the positive one.
    """
    indices, distinct = pd.factorize(labels, sort=True)
    names = [str(label) for label in distinct.tolist()]
    if not 2 <= len(names) <= MAX_CLASSES:
        raise ValueError(f"y holds {len(names)} class(es). Pass from 2 to {MAX_CLASSES:,}.")
    exact = bool(options.exact_labels) or any(key_of(name) in MISSING for name in names)
    classes = Classes(names, exact=exact)
    keys = pd.Index(map(tidy if options.exact_labels else key_of, names))
    if keys.has_duplicates:
        alike = distinct[keys == keys[keys.duplicated()][0]].tolist()
        raise ValueError(
            f"y holds {alike}, which look like one class. Spell them alike or, if they differ in "
            "more than spaces, set data.exact_labels to keep them apart."
        )
    positive = 1
    if options.positive is not None:
        if len(classes) > 2:
            raise ValueError(
                f"data.positive is for two classes. Pass y == {options.positive!r} as the labels."
            )
        positive = classes.index(options.positive, "data.positive")
    elif len(classes) == 2:
        totals = pd.Series(np.bincount(indices, weights), keys)
        if is_sided or totals.min() < totals.max() / 2:
            positive = classes.rarer(totals, options)
    if positive == 0:
        return replace(classes, names=classes.names[::-1]), 1 - indices, distinct
    return classes, indices, distinct
