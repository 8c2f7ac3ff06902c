"""The path from rows to a run, as a scikit-learn estimator."""

import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from imbtrain.data.labelled import Labelled, row_weights
from imbtrain.data.leaks.copies import row_hashes
from imbtrain.data.options import CostOptions, DataOptions, FileOptions, changed
from imbtrain.data.reading.files import check_reading, read_table
from imbtrain.data.reading.frames import TableLike, is_frame
from imbtrain.data.screening import is_parsed_with
from imbtrain.data.source import Source
from imbtrain.docstrings import fill_args
from imbtrain.experiment.components import by_name
from imbtrain.experiment.evaluation.figures import decision_figures
from imbtrain.experiment.evaluation.testing import on_rows
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.labels import class_indices, read_labels
from imbtrain.experiment.method import Method
from imbtrain.experiment.resolve import encoder_options, resolved
from imbtrain.experiment.settings import as_dict, as_options
from imbtrain.experiment.yaml_text import dump_yaml
from imbtrain.functional.metrics import balanced_accuracy
from imbtrain.functional.tensors.weights import as_weights
from imbtrain.seeding import resolve_seed
from imbtrain.training.rows import as_column

_FOR_FILES = ("path", "test_path", "val_path", "test_size", "stream")
_UNSURPRISING = ("(constant)", "(a cost", "Such copies")


@fill_args(Method)
class ImbalancedClassifier(ClassifierMixin, BaseEstimator):
    """Rebalances, calibrates and decides by cost, on a DataFrame with text, gaps and dates.

    It takes the keys of a config. With none, it trains the default model. Each
    part is a name, a class, or a dict with one of those under ``"use"`` beside its arguments. A
    search reaches into a dict as in ``sampler__ratio`` or ``costs__fn``.

    Args:
        data: The roles of columns and the other keys of ``DataOptions``, such as
            ``{"drop": ["id"], "time": "day"}``. No rows are set aside for a test.
        costs: What mistakes cost, such as ``{"fp": 10, "fn": "amount"}``, or ``{"actions": ...}``.
            By default the inverse of the actual class's share.
        seed: Fixes the splits, the starting weights and every draw.
        allow_drift: Predict although a feature has turned empty or unseen in many rows.

    Attributes:
        classes_: The labels, sorted, which is the order of :meth:`predict_proba`.
        run_: The trained ``Run``.
        notes_: Which columns were left out, and why.

    Example:
        >>> frame = pd.DataFrame({"shop": ["web", "fuel", "fuel", None] * 20})
        >>> model = ImbalancedClassifier(network="MLP", costs={"fp": 1, "fn": 20})
        >>> y = ["fraud", "ok", "ok", "ok"] * 20
        >>> model.fit(frame, y).predict(frame.head(2)).tolist()
        ['fraud', 'ok']
        >>> model.predict_proba(frame).shape, model.score(frame, y)
        ((80, 2), 1.0)
        >>> model.save("runs/a")  # doctest: +SKIP
    """

    def __init__(
        self,
        *,
        network: Any = None,
        loss: Any = None,
        sampler: Any = None,
        resampler: Any = None,
        callbacks: Any = None,
        ensemble: Any = None,
        optimizer: Any = None,
        module: Any = None,
        head: str | None = None,
        decision: Any = None,
        trainer: Mapping[str, Any] | None = None,
        patience: int | None = Method.patience,
        encoder: Any = None,
        finetune: bool = False,
        data: Mapping[str, Any] | DataOptions | None = None,
        costs: Mapping[str, Any] | CostOptions | None = None,
        seed: int | None = 0,
        allow_drift: bool = False,
    ) -> None:
        self.network, self.loss, self.sampler, self.resampler = network, loss, sampler, resampler
        self.callbacks, self.ensemble, self.optimizer = callbacks, ensemble, optimizer
        self.module, self.head, self.decision, self.trainer = module, head, decision, trainer
        self.patience, self.data, self.costs, self.seed = patience, data, costs, seed
        self.encoder, self.finetune, self.allow_drift = encoder, finetune, allow_drift

    def fit(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> "ImbalancedClassifier":
        """Train, calibrate on held-out rows, and return this estimator.

        Args:
            X: A pandas or Polars DataFrame, an array ``(N, columns)``, a sparse matrix, or a
                list of texts or of paths to images.
            y: Labels of any type, ``(N,)``. By default the column ``data["target"]``.
            sample_weight: How many real-life rows each row stands for, ``(N,)``.
            groups: Rows with the same value are held out together, ``(N,)``.
        """
        data, costs = (
            as_options(self.data, DataOptions, "data"),
            as_options(self.costs, CostOptions, "costs"),
        )
        for name in set(changed(data)).intersection(_FOR_FILES):
            if name != "test_size" or data.test_size:
                raise ValueError(f"data.{name} is for the command line. Leave it out.")
        check_reading(data, [])
        parts = {part.name: by_name(getattr(self, part.name), part.name) for part in fields(Method)}
        method, seed = resolved(Method(**parts), data), resolve_seed(self.seed)
        X = _checked(X)
        table = read_table(X, data, [], is_parsed_with(data))
        labels, target = read_labels(table, y, data.target)
        table = table.with_column(target, labels)
        options = replace(data, target=target, test_size=0)
        rows = Labelled(table, labels, row_weights(table, data))
        for role, given in (("weight", sample_weight), ("group", groups)):
            if given is not None and getattr(data, role) is not None:
                raise ValueError(f"data.{role} is set, and fit got its own. Keep one.")
        if groups is not None:
            rows.groups = pd.factorize(as_column(groups, "groups", len(table)), sort=True)[0]
        if sample_weight is not None:
            rows.weights = as_weights(sample_weight, torch.empty(len(table))).numpy()
            if not rows.weights.any():
                raise ValueError("sample_weight is zero for every row. Give some rows a weight.")
            rows = rows.take(np.flatnonzero(rows.weights))
        is_sided = bool(method.decision or data.true_rate or set(changed(costs)) - {"actions"})
        classes, rows.labels, known = class_indices(rows.labels, rows.weights, options, is_sided)
        source = Source(rows, classes, options, costs, seed, encoder_options(method))
        method = resolved(Method(**parts), data, embeds=bool(source.found.contents.kinds))
        splits = source.splits(validate=not method.ensemble)
        for note in splits.schema.notes:
            if not any(words in note for words in _UNSURPRISING):
                warnings.warn(note, stacklevel=2)
        self.run_ = Fit(method, seed).on(splits)
        self.run_.config = dump_yaml(method, options, costs, seed)
        self.classes_, self.notes_ = known, splits.schema.notes
        self._order = classes.indices(known.tolist(), "y")
        per = self.run_.budget_column
        is_daily = per is not None and table.column(per, "decision.per").looks_like_dates()
        self._days = replace(table, frame=table.frame[[table.find(per, "")]]) if is_daily else None
        self._remember_columns(X)
        return self

    def predict_proba(self, X: TableLike) -> NDArray[np.float32]:
        """Calibrated probabilities ``(N, C)``, in the order of ``classes_``.

        Args:
            X: Rows, ``(N, columns)``. A DataFrame's columns go by name, and others are ignored.
        """
        rows, run = self._aligned(X), self.run_
        if not run.spec.calibrated:
            raise ValueError(
                "The loss built the costs into the scores, so they are not probabilities. Call "
                "predict, or fit with another loss."
            )
        tables = run.schema.read_chunks(rows, self._reading)
        logits = torch.cat([part for _, part in run.checked_logits(tables, self.allow_drift)])
        return run.calibrator(logits).float().numpy()[:, self._order]

    def predict(self, X: TableLike) -> NDArray[Any]:
        """Each row's cheapest class or, with actions of your own, the action's name, ``(N,)``.

        Args:
            X: Rows, ``(N, columns)``, with any column that the costs or a budget name.
        """
        rows, run = self._aligned(X), self.run_
        parts = run.checked_logits(run.parts_of(rows, self._reading), self.allow_drift)
        actions = np.concatenate(
            [
                run.decide(logits, run.schema.costs.matrix(table, realised=False), table).actions
                for table, logits in parts
            ]
        )
        labels = dict(zip(map(str, self.classes_.tolist()), self.classes_.tolist(), strict=True))
        kind = self.classes_.dtype if set(self.run_.actions) <= set(labels) else object
        return np.array([labels.get(name, name) for name in self.run_.actions], kind)[actions]

    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The savings under the costs or, with no costs, the balanced accuracy.

        Plain accuracy would make a search prefer the model that flags least.

        Args:
            X: Rows, ``(N, columns)``.
            y: Their labels, ``(N,)``.
            sample_weight: How many real-life rows each row stands for, ``(N,)``.
        """
        rows, schema = self._aligned(X), self.run_.schema
        table = schema.read_table(rows, self._reading)
        table = table.with_column(str(schema.options.target), read_labels(table, y, None)[0])
        labelled = Labelled.of(table, schema.classes, schema.options)
        if sample_weight is not None:
            labelled.weights = as_weights(sample_weight, torch.empty(len(table))).numpy()
        # A fold of a cross-validation shares its days, and their budgets, with the training rows.
        if self._days and not self.run_.memory.seen.occur_in(row_hashes(schema.encoder, table)):
            labelled.left_out = (self._days,)
        result = on_rows(self.run_, labelled)
        if schema.costs.assumed:
            return float(balanced_accuracy(result.actions, result.labels, result.weights))
        return float(decision_figures(result, result.actions)["savings"])

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the folder that ``load_run`` and the commands read.

        Args:
            folder: It appears only once it is whole.
            overwrite: Replace a run that is there.
        """
        check_is_fitted(self)
        self.run_.save(folder, overwrite=overwrite)

    def set_params(self, **params: Any) -> "ImbalancedClassifier":
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        for key, value in params.items():
            name, *path = key.split("__")
            if path:
                super().set_params(**{name: _with(getattr(self, name, None), path, value)})
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.sparse = inputs.string = True
        return tags

    @property
    def _reading(self) -> FileOptions:
        """From ``data`` as it is now, so that an error's remedy needs no second fit."""
        options = as_options(self.data, DataOptions, "data")
        # An array of results has no place for a row that was skipped.
        return replace(options, skip_broken=False) if options.skip_broken else options

    def _remember_columns(self, X: Any) -> None:
        self.n_features_in_ = X.shape[1]
        self._columns = list(map(str, X.columns)) if is_frame(X) else None
        self.__dict__.pop("feature_names_in_", None)
        if self._columns and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.array(self._columns, object)

    def _aligned(self, X: TableLike) -> TableLike:
        """``X`` in the form of the training rows. Only where one has no names does order count."""
        check_is_fitted(self)
        X = _checked(X)
        if self._columns and is_frame(X):
            return X
        if X.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Pass the same columns in the same order."
            )
        if is_frame(X) or hasattr(self, "feature_names_in_"):
            message = "Only one of X and the training rows has column names, so order counts."
            warnings.warn(message, stacklevel=3)
        if self.run_.schema.encoder.sparse_columns:
            return csr_array(X if issparse(X) else np.asarray(X, float))
        array = X.toarray() if issparse(X) else np.asarray(X)
        return pd.DataFrame(array, columns=self._columns) if self._columns else array


def _checked(X: TableLike) -> TableLike:
    if is_frame(X):
        return X
    if isinstance(X, str | PathLike):
        raise TypeError(f"X is the path {X}. Read it into a DataFrame, or use imbtrain fit.")
    is_flat = isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 1
    if is_flat and isinstance(next(iter(pd.Series(X).dropna()), None), str | PathLike):
        return pd.DataFrame({"input": list(X)})
    kind = object if isinstance(X, list | tuple) else None  # or numbers beside text turn into text
    return check_array(X, accept_sparse="csr", dtype=kind, ensure_all_finite=False)


def _with(part: Any, path: list[str], value: Any) -> Any:
    """A copy of ``part`` that has ``value`` at the end of the keys in ``path``."""
    if not path:
        return value
    copy = as_dict(part)
    return copy | {path[0]: _with(copy.get(path[0]), path[1:], value)}
