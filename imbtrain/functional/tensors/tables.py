"""Check, reshape and index the tables of rows that resamplers work on."""

import scipy.sparse
import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_finite
from imbtrain.functional.tensors import sparse
from imbtrain.functional.tensors.memory import allocate


def as_table(values: TensorLike, name: str, *, allow_sparse: bool = True) -> Tensor:
    """Finite rows, ``(N, ...)``. Sparse input of any format becomes a coalesced COO tensor."""
    if scipy.sparse.issparse(values):
        table = sparse.from_scipy(values, name)
    else:
        table = as_tensor(values, name)
    if table.ndim == 0 or 0 in table.shape[1:]:
        raise ValueError(f"{name} has shape {tuple(table.shape)}. Pass rows of features, (N, ...).")
    if table.is_complex():
        raise TypeError(f"{name} is {table.dtype}. Pass torch.view_as_real({name}).")
    if table.layout == torch.strided:
        check_finite(table, name)
        return table
    if not allow_sparse:
        raise TypeError(f"{name} is sparse, and this method needs dense rows. Make it dense first.")
    table = table.to_sparse_coo().coalesce()
    if table.ndim != 2 or table.dense_dim():
        raise ValueError(f"{name} is sparse, of shape {tuple(table.shape)}. Pass a sparse matrix.")
    if not table.values().detach().sum().isfinite():
        marks = torch.zeros(len(table), device=table.device)
        rows = table.indices()[0, ~table.values().isfinite()]
        check_finite(marks.index_fill_(0, rows, torch.nan), name)
    return table


def as_labelled(
    x: TensorLike, y: TensorLike, *, allow_sparse: bool = True
) -> tuple[Tensor, Tensor]:
    """A table, and its labels on the same device."""
    table = as_table(x, "x", allow_sparse=allow_sparse)
    return table, as_labels(y, "y", rows=len(table)).to(table.device)


def as_matrix(table: Tensor) -> Tensor:
    """A table with its trailing dimensions flattened, ``(N, D)``."""
    return table if table.is_sparse else table.unsqueeze(-1).flatten(1).contiguous()


def as_points(table: Tensor) -> Tensor:
    """A table as a detached matrix of floats, in which to measure distances."""
    return as_matrix(table.detach()).to(exact_float(table))


def exact_float(table: Tensor) -> torch.dtype:
    """Float32, or float64 where float32 would round the table's values."""
    wide = table.dtype in (torch.float64, torch.int32, torch.int64)
    return torch.float64 if wide else torch.float32


def rows_where(mask: Tensor) -> Tensor:
    """The indices at which a 1-D mask is true."""
    return mask.nonzero()[:, 0]


def rarest_class(y: Tensor) -> int:
    """The smallest class that has rows; of several, the lowest index."""
    sizes = y.bincount()
    return int(sizes.where(sizes > 0, len(y) + 1).argmin())


def take(table: Tensor, rows: Tensor) -> Tensor:
    """``table[rows]``, for dense and sparse tables alike."""
    if table.is_sparse:
        return sparse.take_rows(table, rows)
    if table.requires_grad:
        return table.index_select(0, rows)
    return torch.index_select(table, 0, rows, out=allocate((len(rows), *table.shape[1:]), table))
