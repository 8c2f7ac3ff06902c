"""The resampling functions as a step of an imbalanced-learn pipeline."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.base import BaseEstimator, OneToOneFeatureMixin
from sklearn.utils import InputTags, Tags, TargetTags, _safe_indexing
from sklearn.utils.validation import validate_data
from torch import Tensor

from imbtrain import functional as fn
from imbtrain.checks import as_labels
from imbtrain.functional import Resampled
from imbtrain.functional.resampling.columns import Columns
from imbtrain.functional.tensors.tables import as_points
from imbtrain.integrations.tables import encode_labels, encode_rows
from imbtrain.seeding import forked_generators, resolve_seed, seed_generators

# The levels of a category that get a one-hot column each, so that memory is linear in the rows.
_LEVELS = 100


@dataclass
class _InputTags(InputTags):
    dataframe: bool = True


@dataclass
class _SamplerTags:
    sample_indices: bool = True


@dataclass
class _Tags(Tags):
    sampler_tags: _SamplerTags = field(default_factory=_SamplerTags)


class Resampler(OneToOneFeatureMixin, BaseEstimator):
    """A resampling function as an imbalanced-learn sampler that keeps frames, types and names.

    Text, category and boolean columns are categories, as are a frame's columns of 0 and 1. A
    missing category is a level of its own. ``random_undersample``, and ``random_oversample``
    without noise, take any column; the other methods refuse a gap in a number or a time.

    An argument left at None has the method's own default. One that the method does not take is
    refused, except for ``seed``, and for ``categorical`` if the method measures distances.

    Args:
        method: A resampler of :mod:`imbtrain.functional`, a ``functools.partial`` of one, or your
            own function from tensors ``(x, y)`` to a ``Resampled``.
        ratio: Rare rows over common rows after resampling, above 0 and at most 1.
        counts: Or the exact size of each class named, such as ``{"fraud": 500}``.
        percent: Or the percentage of its own size to add to each class but the largest.
        categorical: More columns to treat as categories, by name, position or mask. A list within
            the list names the one-hot columns of one category.
        count_columns: Columns that stay whole and non-negative, by name, position or mask.
        k: Neighbours to blend with, to vote or to measure to.
        m: Neighbours that find the border (``borderline_smote``) or make the shortlist
            (``near_miss``).
        guard: Keep rows that lie deep among other classes from being blended.
        gap: Draw one blending weight for each ``"row"``, or one for each ``"feature"``.
        noise: Standard deviations of noise on the copies of ``random_oversample``.
        kind: 2 lets ``borderline_smote`` blend towards the nearest row of another class.
        max_distance: The mean distance to other classes under which ``borderline_smote`` takes a
            row to be on the border.
        version: Which ``near_miss``: 1, 2 or 3.
        clusters: The number of k-means clusters to undersample by.
        keep: Whether ``distance_undersample`` keeps the ``"nearest"`` or ``"farthest"`` rows.
        by: Whether it ranks each ``"row"`` or each ``"cluster"``.
        to: Whether it measures to each rare ``"row"`` or each rare ``"cluster"``.
        rare_clusters: The number of those rare clusters.
        classes: The names of the classes to clean, or ``"all"``.
        vote: ENN removes a row if the ``"majority"`` of its neighbours are of another class, or
            unless ``"all"`` are of its own.
        max_removed: The largest share of a class that ENN removes.
        drop_neighbours: Whether ``enn`` also removes an outvoted row's neighbours.
        repeat: Whether ``enn`` votes again until nothing changes.
        enn_k: Neighbours that vote in ``smote_enn``.
        seed: Makes every call draw the same. With None, each draws afresh, and
            ``torch.manual_seed`` makes a script repeatable.

    Attributes:
        sample_indices_: The position of the input row that each output row came from, ``(M,)``.
        sampling_strategy_: The rows of each class after resampling, by name.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if they are strings.

    Example:
        >>> frame = pd.DataFrame({"amount": [5, 7, 6, 8, 90, 99], "shop": list("aabbcc")})
        >>> y = ["fine"] * 4 + ["fraud"] * 2
        >>> rows, labels = Resampler(fn.smote, k=1, seed=0).fit_resample(frame, y)
        >>> rows["shop"].tolist()[4:], rows["amount"].dtype, labels[4:]
        (['c', 'c', 'c', 'c'], dtype('int64'), ['fraud', 'fraud', 'fraud', 'fraud'])
        >>> Resampler(fn.random_undersample).fit(frame, y).sampling_strategy_
        {'fine': 2, 'fraud': 2}
    """

    def __init__(
        self,
        method: Callable[..., Resampled],
        *,
        ratio: float | None = None,
        counts: Mapping[Any, int] | None = None,
        percent: float | None = None,
        categorical: Iterable[Any] | None = None,
        count_columns: Iterable[Any] | None = None,
        k: int | None = None,
        m: int | None = None,
        guard: bool | None = None,
        gap: Literal["row", "feature"] | None = None,
        noise: float | None = None,
        kind: Literal[1, 2] | None = None,
        max_distance: float | None = None,
        version: Literal[1, 2, 3] | None = None,
        clusters: int | None = None,
        keep: Literal["nearest", "farthest"] | None = None,
        by: Literal["row", "cluster"] | None = None,
        to: Literal["row", "cluster"] | None = None,
        rare_clusters: int | None = None,
        classes: Iterable[Any] | Literal["all"] | None = None,
        vote: Literal["majority", "all"] | None = None,
        max_removed: float | None = None,
        drop_neighbours: bool | None = None,
        repeat: bool | None = None,
        enn_k: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.method = method
        self.ratio = ratio
        self.counts = counts
        self.percent = percent
        self.categorical = categorical
        self.count_columns = count_columns
        self.k = k
        self.m = m
        self.guard = guard
        self.gap = gap
        self.noise = noise
        self.kind = kind
        self.max_distance = max_distance
        self.version = version
        self.clusters = clusters
        self.keep = keep
        self.by = by
        self.to = to
        self.rare_clusters = rare_clusters
        self.classes = classes
        self.vote = vote
        self.max_removed = max_removed
        self.drop_neighbours = drop_neighbours
        self.repeat = repeat
        self.enn_k = enn_k
        self.seed = seed

    def fit(self, X: Any, y: Any) -> "Resampler":
        """Resample, and keep only the attributes.

        Args:
            X: The rows, ``(N, D)``.
            y: Their classes, ``(N,)``.
        """
        self.fit_resample(X, y)
        return self

    def fit_resample(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Resample the rows. Real rows come first, unchanged and in input order.

        Args:
            X: A pandas or Polars frame, an array, a list of rows or a SciPy sparse matrix,
                ``(N, D)``.
            y: Classes of any type, ``(N,)`` or ``(N, 1)``, or one-hot, ``(N, C)``.

        Returns:
            ``X``, ``(M, D)``, and ``y`` in the containers and types that they came in. A pandas
            index is kept if no rows are added, and counts from 0 otherwise.
        """
        method, options = self._bound()
        _check_options(method, options)
        X, names = _checked_rows(X)
        validate_data(self, X, skip_check_array=True)
        codes, classes = encode_labels(y)
        labels = as_labels(codes, "y", rows=len(X) if isinstance(X, Sequence) else X.shape[0])
        options = _by_position(options, names, classes)

        if _only_picks_rows(method, options):
            table, x = None, torch.zeros(len(labels), 1)
            options.update(categorical=None, count_columns=None)
        else:
            declared = _flattened(options.get("categorical", []))
            table = encode_rows(X, names, declared, _flattened(options.get("count_columns", [])))
            x, found = table.x, [place for place in table.categorical if place not in declared]
            options["categorical"] = [*options.get("categorical", []), *found] or None
        try:
            result = self._resample(method, x, labels, options)
        except ValueError as error:
            if "class" not in str(error) or classes == list(range(len(classes))):
                raise
            raise ValueError(f"{error} The classes are {dict(enumerate(classes))}.") from error

        self.sample_indices_ = source = result.source.numpy()
        sizes = result.y.bincount(minlength=len(classes)).tolist()
        self.sampling_strategy_ = dict(zip(classes, sizes, strict=True))
        has_new = bool((result.partner >= 0).any())
        rows = table.decode(result) if table and has_new else _take(X, source, has_new)
        return rows, _take(y, source, has_new)

    def __sklearn_tags__(self) -> Tags:
        method, options = self._bound()
        needs_dense = (
            method in (fn.near_miss, fn.distance_undersample)
            or bool(options.get("noise"))
            or options.get("gap") == "feature"
            or "categorical" in options
        )
        inputs = _InputTags(
            sparse=not needs_dense,
            categorical=True,
            string=True,
            allow_nan=_only_picks_rows(method, options),
        )
        return _Tags("sampler", TargetTags(required=True), input_tags=inputs)

    def _bound(self) -> tuple[Callable[..., Resampled], dict[str, Any]]:
        """The function, and the arguments that are set here or in a partial of it."""
        options = self.get_params(deep=False)
        method, _ = options.pop("method"), options.pop("seed")
        options = _without_none(options)
        if isinstance(method, partial) and not method.args:
            return method.func, _without_none(method.keywords) | options
        return method, options

    def _resample(
        self, method: Callable[..., Resampled], x: Tensor, y: Tensor, options: dict[str, Any]
    ) -> Resampled:
        """Call ``method`` with the seed, and with the categories in a form that it understands."""
        options = _without_none(options)
        if "categorical" in options and not _takes(method, "categorical"):
            columns = Columns(x, options.pop("categorical"), None)
            result = self._resample(method, _one_hot_points(x, y, columns), y, options)
            rows, is_number = x[result.source].to(result.x.dtype), ~columns.categorical
            rows[:, is_number] = result.x[:, : int(is_number.sum())]
            return result._replace(x=rows)

        if self.seed is None:
            result = method(x, y, **options)
        elif _takes(method, "generator"):
            options["generator"] = torch.Generator().manual_seed(resolve_seed(self.seed))
            result = method(x, y, **options)
        else:  # it may draw from the global generator
            with forked_generators(x.device):
                seed_generators(resolve_seed(self.seed), x.device)
                result = method(x, y, **options)
        if not isinstance(result, Resampled):
            raise TypeError(
                f"method returned a {type(result).__name__}. Return an "
                "imbtrain.functional.Resampled, which says where each row came from."
            )
        return result


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _takes(method: Callable[..., Resampled], name: str) -> bool:
    parameters = inspect.signature(method).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _only_picks_rows(method: Callable[..., Resampled], options: Mapping[str, Any]) -> bool:
    return method in (fn.random_undersample, fn.random_oversample) and not options.get("noise")


def _check_options(method: Callable[..., Resampled], options: Mapping[str, Any]) -> None:
    if not callable(method):
        raise TypeError(f"method={method!r} is not a function. Pass imbtrain.functional.smote.")
    for name, value in options.items():
        shapes_distances = name == "categorical" and not _only_picks_rows(method, options)
        if not (shapes_distances or _takes(method, name)):
            raise ValueError(
                f"{name}={value!r} is set, but {getattr(method, '__name__', method)} does not take "
                "it. Leave it at None, or choose a method that does."
            )


def _checked_rows(rows: Any) -> tuple[Any, list[Any]]:
    """``rows`` in a container that is known, and the names of its columns."""
    is_frame = isinstance(rows, pd.DataFrame) or hasattr(rows, "get_columns")
    if not (is_frame or isinstance(rows, list | tuple) or scipy.sparse.issparse(rows)):
        rows = np.asarray(rows)
    shape = np.array(rows, object).shape[:2] if isinstance(rows, Sequence) else rows.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"X has shape {shape}. Pass rows of equal length, (N, D); for one column, (N, 1)."
        )
    return rows, list(rows.columns if is_frame else range(shape[1]))


def _by_position(options: dict[str, Any], columns: list[Any], classes: list[Any]) -> dict[str, Any]:
    """``options`` with indices for the names of columns and classes."""

    def find(key: Any, known: list[Any], name: str) -> int:
        if key not in known:
            raise ValueError(f"{name} names {key!r}, which is not there. Choose from {known[:50]}.")
        return known.index(key)

    def places(keys: Any, name: str) -> list[Any]:
        if not np.iterable(keys) or isinstance(keys, str):
            raise TypeError(f"{name}={keys!r} is not a list. Pass [{keys!r}].")
        keys = list(keys)
        if keys and all(isinstance(key, bool | np.bool_) for key in keys):
            if len(keys) != len(columns):
                raise ValueError(f"{name} masks {len(keys)} columns. Mask all {len(columns)}.")
            return np.flatnonzero(keys).tolist()
        return [place(key, name) for key in keys]

    def place(key: Any, name: str) -> int | list[Any]:
        if isinstance(key, Integral) and -len(columns) <= int(key) < len(columns):
            return int(key) % len(columns)
        return places(key, name) if np.ndim(key) else find(key, columns, name)

    options, counts, cleaned = dict(options), options.get("counts"), options.get("classes")
    for name in options.keys() & {"categorical", "count_columns"}:
        options[name] = places(options[name], name)
    if isinstance(counts, Mapping):
        options["counts"] = {find(key, classes, "counts"): size for key, size in counts.items()}
    if isinstance(cleaned, Iterable) and not isinstance(cleaned, str):
        options["classes"] = [find(key, classes, "classes") for key in cleaned]
    return options


def _flattened(places: list[Any]) -> set[int]:
    return {int(place) for group in places for place in np.ravel(group)}


def _one_hot_points(x: Tensor, y: Tensor, columns: Columns) -> Tensor:
    """Dense rows in which all levels of a category are equally far apart; the numbers come first.

    Past ``_LEVELS``, the rarest levels count as one, so a column of ids has no effect.
    """
    x = as_points(x).clone()
    for column in (group[0] for group in columns.groups if len(group) == 1):
        _, codes, sizes = x[:, column].unique(return_inverse=True, return_counts=True)
        if len(sizes) > _LEVELS:
            common = sizes.argsort(descending=True, stable=True)[:_LEVELS]
            x[:, column] = codes.where(torch.isin(codes, common[sizes[common] > 1]), -1)
    return columns.points(x, y, y.unique().tolist()).to_dense()


def _take(values: Any, rows: np.ndarray, renumber: bool) -> Any:
    if scipy.sparse.issparse(values):
        return values.tocsr()[rows].asformat(values.format)
    taken = _safe_indexing(values, rows)
    is_indexed = isinstance(taken, pd.DataFrame | pd.Series)
    return taken.reset_index(drop=True) if renumber and is_indexed else taken
