"""The training rows of an ensemble, dense or sparse, and how its members read them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, issparse
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_finite
from imbtrain.functional.resampling.columns import two_valued_columns
from imbtrain.functional.tensors.sparse import to_scipy
from imbtrain.functional.tensors.tables import as_table
from imbtrain.functional.tensors.weights import as_weights

Features: TypeAlias = Tensor | csr_array
Index: TypeAlias = NDArray[np.intp]

_PROJECTED_WIDTH = 128
_CHUNK_ROWS, _CHUNK_CELLS = 512, 1 << 21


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


def check_column(values: ArrayLike | None, name: str, rows: int) -> None:
    """Refuse ``values`` unless they are absent, or one for each row."""
    if values is None:
        return
    column = np.asarray(values)
    if column.shape != (rows,):
        raise ValueError(f"{name} has shape {column.shape} for {rows} rows. Pass one a row.")
    missing = column != column  # NaN and NaT
    if column.dtype == object:
        missing |= np.array([value is None for value in column], bool)
    if missing.any():
        raise ValueError(f"{name}[{missing.argmax()}] is missing. Fill it in, or drop the row.")


def chunk_rows(x: Features) -> int:
    """How many rows of ``x`` to give all the members at once."""
    return min(max(_CHUNK_CELLS // math.prod(x.shape[1:]), 1), _CHUNK_ROWS)


def take(x: Features, rows: Index) -> Tensor:
    """Each member's ``rows``, ``(M, B)``, as ``(M, B, ...)``. Sparse rows stay sparse."""
    if isinstance(x, Tensor):
        index = torch.from_numpy(rows.flatten()).to(x.device)
        return x.index_select(0, index).unflatten(0, rows.shape)
    picked = x[rows.ravel()]
    picked.sum_duplicates()
    cells = picked.tocoo()
    where = torch.from_numpy(np.stack([*np.divmod(cells.row, rows.shape[1]), cells.col]))
    shape = (*rows.shape, x.shape[1])
    return torch.sparse_coo_tensor(
        where, cells.data, shape, check_invariants=False, is_coalesced=True
    )


def dense(x: Features) -> Tensor:
    """A few rows as a dense tensor."""
    return x if isinstance(x, Tensor) else torch.from_numpy(x.toarray())


@dataclass
class Rows:
    """Checked training data on the CPU. ``weights`` are the real-life rows that each stands for."""

    x: Features
    y: Tensor
    weights: Tensor
    num_classes: int

    @classmethod
    def checked(cls, x: Any, y: TensorLike, weights: TensorLike | None, num_classes: int) -> "Rows":
        features = as_features(x)
        if isinstance(features, Tensor):
            features = features.detach().cpu()
        labels = as_labels(y, "y", rows=features.shape[0], num_classes=num_classes).cpu()
        return cls(features, labels, as_weights(weights, labels), num_classes)

    def __len__(self) -> int:
        return len(self.y)

    def counts(self, rows: Index) -> Tensor:
        """How many of ``rows`` each class has."""
        return self.y[rows].bincount(minlength=self.num_classes)

    def totals(self, rows: Index) -> Tensor:
        """How much of the weight of ``rows`` each class has."""
        return self.y[rows].bincount(self.weights[rows], self.num_classes)

    def thinned(self, rows: Index, limit: int, seed: int) -> tuple[Index, Tensor]:
        """Places in ``rows``, at most ``limit`` of each class, and weights to stand for all."""
        order = np.random.default_rng(seed).permutation(len(rows))
        labels = self.y.numpy()[rows[order]]
        places = np.concatenate([order[labels == c][:limit] for c in range(self.num_classes)])
        kept = rows[places]
        return places, self.weights[kept] * (self.totals(rows) / self.totals(kept))[self.y[kept]]

    def within_class(self, rows: Index, weights: Tensor) -> Tensor:
        """``weights`` of ``rows``, scaled to average 1 in each class so as to keep the mix."""
        totals = self.y[rows].bincount(weights, self.num_classes)
        return (weights * (self.counts(rows) / totals)[self.y[rows]]).float()

    @cached_property
    def flags(self) -> Tensor | None:
        """A mask of the dense columns that hold two values, if there are any."""
        mask = two_valued_columns(self.x) if isinstance(self.x, Tensor) else None
        return mask if mask is not None and mask.any() else None

    @cached_property
    def points(self) -> Tensor:
        """Dense rows that lie about as far apart as those of ``x``, to find neighbours among."""
        if isinstance(self.x, Tensor):
            return self.x
        shape = (self.x.shape[1], _PROJECTED_WIDTH)
        return torch.from_numpy(
            self.x @ np.random.default_rng(0).standard_normal(shape, np.float32)
        )
