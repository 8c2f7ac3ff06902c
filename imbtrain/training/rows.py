"""Encoded rows, dense or sparse, with all that belongs to each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, issparse
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_finite
from imbtrain.costs import CostMatrix
from imbtrain.functional.resampling.columns import two_valued_columns
from imbtrain.functional.tensors.sparse import to_scipy
from imbtrain.functional.tensors.tables import as_table
from imbtrain.functional.tensors.weights import as_weights

Features: TypeAlias = Tensor | csr_array
Index: TypeAlias = NDArray[np.intp]

SCORING_ROWS = 8192
_PROJECTED_WIDTH = 128
_CHUNK_CELLS = 2**21
_FEW_LOGITS = 2**22
_ALL = slice(None)


def as_features(x: TensorLike | csr_array) -> Features:
    """Finite float32 rows: a tensor ``(N, ...)``, or a sparse matrix if that is what ``x`` is."""
    if isinstance(x, Tensor) and x.layout != torch.strided:
        x = to_scipy(as_table(x, "x").detach().float())
    if issparse(x):
        matrix = csr_array(x, dtype=np.float32)
        check_finite(torch.from_numpy(matrix.sum(1)), "x")
        return matrix
    values = as_tensor(x, "x").float()
    if values.ndim < 2:
        raise ValueError(f"x has shape {tuple(values.shape)}. Pass one row an example, (N, ...).")
    check_finite(values, "x")
    return values


def as_column(values: ArrayLike | None, name: str, rows: int) -> NDArray[Any] | None:
    """``values`` as an array, if there is one for each row."""
    if values is None:
        return None
    column = np.asarray(values)
    if column.shape != (rows,):
        raise ValueError(f"{name} has shape {column.shape} for {rows} rows. Pass one a row.")
    missing = column != column  # NaN and NaT
    if column.dtype == object:
        missing |= np.array([value is None for value in column], bool)
    if missing.any():
        raise ValueError(f"{name}[{missing.argmax()}] is missing. Fill it in, or drop the row.")
    return column


def chunk_rows(x: Features, most: int = 512) -> int:
    """How many rows of ``x`` to score at once."""
    return min(max(_CHUNK_CELLS // math.prod(x.shape[1:]), 1), most)


def take(x: Features, rows: Index) -> Tensor:
    """The ``rows`` of ``x``, with the axes of ``rows`` first. Sparse rows stay sparse."""
    if isinstance(x, Tensor):
        index = torch.from_numpy(rows.flatten()).to(x.device)
        return x.index_select(0, index).unflatten(0, rows.shape)
    picked = x[rows.ravel()]
    picked.sum_duplicates()
    cells = picked.tocoo()
    where = torch.from_numpy(np.stack([*np.unravel_index(cells.row, rows.shape), cells.col]))
    shape = (*rows.shape, x.shape[1])
    return torch.sparse_coo_tensor(
        where, cells.data, shape, check_invariants=False, is_coalesced=True
    )


def dense(x: Features) -> Tensor:
    """A few rows as a dense tensor."""
    return x if isinstance(x, Tensor) else torch.from_numpy(x.toarray())


@dataclass
class Rows:
    """Features ``x`` and class indices ``y``, on the CPU.

    Attributes:
        weights: How many real-life rows each row stands for.
        costs: What mistakes cost, for all rows or for each.
        groups: Equal for rows that must stay on one side of a split.
        times: The rows' order in time.
    """

    x: Features
    y: Tensor
    num_classes: int
    weights: Tensor | None = None
    costs: CostMatrix | None = None
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None

    @classmethod
    def checked(
        cls,
        x: Any,
        y: TensorLike,
        num_classes: int,
        weights: TensorLike | None = None,
        groups: ArrayLike | None = None,
        times: ArrayLike | None = None,
    ) -> "Rows":
        features = as_features(x)
        if isinstance(features, Tensor):
            features = features.detach().cpu()
        labels = as_labels(y, "y", rows=features.shape[0], num_classes=num_classes).cpu()
        return cls(
            features,
            labels,
            num_classes,
            None if weights is None else as_weights(weights, labels),
            groups=as_column(groups, "groups", len(labels)),
            times=as_column(times, "times", len(labels)),
        )

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Index) -> "Rows":
        parts = {n: getattr(self, n) for n in ("x", "y", "weights", "costs", "groups", "times")}
        return replace(self, **{n: part[rows] for n, part in parts.items() if part is not None})

    @cached_property
    def masses(self) -> Tensor:
        """The weights, or 1 for each row if there are none."""
        return as_weights(self.weights, self.y)

    def counts(self, rows: Index | slice = _ALL) -> Tensor:
        """How many of ``rows`` each class has."""
        return self.y[rows].bincount(minlength=self.num_classes)

    def totals(self, rows: Index | slice = _ALL) -> Tensor:
        """How much of the weight of ``rows`` each class has."""
        return self.y[rows].bincount(self.masses[rows], self.num_classes)

    def class_limit(self, most: int) -> int:
        """``most`` rows of each class, or as many fewer as keeps their logits to a few million."""
        return min(most, max(_FEW_LOGITS // self.num_classes**2, 1))

    def thinned(self, rows: Index, limit: int, seed: int) -> tuple[Index, Tensor]:
        """Places in ``rows``, at most ``limit`` of each class, and weights to stand for all."""
        order = np.random.default_rng(seed).permutation(len(rows))
        labels = self.y.numpy()[rows[order]]
        by_class = order[labels.astype(np.min_scalar_type(self.num_classes)).argsort(kind="stable")]
        ends = np.bincount(labels).cumsum()
        places = np.concatenate([own[:limit] for own in np.split(by_class, ends[:-1])])
        kept = rows[places]
        return places, self.masses[kept] * (self.totals(rows) / self.totals(kept))[self.y[kept]]

    def within_class(self, rows: Index | slice = _ALL, weights: Tensor | None = None) -> Tensor:
        """The weights of ``rows``, scaled to average 1 in each class.

        They then correct the mix within a class, and leave the mix between classes to rebalancing
        and calibration.
        """
        weights = self.masses[rows] if weights is None else weights
        totals = self.y[rows].bincount(weights, self.num_classes)
        return (weights * (self.counts(rows) / totals)[self.y[rows]]).float()

    @cached_property
    def flags(self) -> list[int]:
        """The dense columns that hold two values, as one-hot columns do."""
        if not isinstance(self.x, Tensor):
            return []
        return two_valued_columns(self.x.flatten(1)).nonzero()[:, 0].tolist()

    @cached_property
    def points(self) -> Tensor:
        """Dense rows that lie about as far apart as those of ``x``, to find neighbours among."""
        if isinstance(self.x, Tensor):
            return self.x
        shape = (self.x.shape[1], _PROJECTED_WIDTH)
        return torch.from_numpy(
            self.x @ np.random.default_rng(0).standard_normal(shape, np.float32)
        )
