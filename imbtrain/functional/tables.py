"""Check, reshape and walk through the tables of rows that resamplers work on."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_finite

# Elements in a block of rows that stays in the cache from one operation to the next.
BLOCK = 2**18
# Elements in one matrix of distances, which should stay in the last-level cache.
TILE = 2**22
# Multiplications that take some seconds on a CPU.
_LONG_JOB = 10**12


def as_table(values: TensorLike, name: str, *, allow_sparse: bool = True) -> Tensor:
    """Finite rows, ``(N, ...)``. Sparse input of any format becomes a coalesced COO tensor."""
    if scipy.sparse.issparse(values):
        entries = scipy.sparse.coo_array(values)
        indices = torch.from_numpy(np.stack(entries.coords))
        table = sparse_table(indices, as_tensor(entries.data, name), entries.shape)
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
    bad = ~table.values().isfinite()
    if bad.any():
        marks = torch.zeros(len(table), device=table.device)
        check_finite(marks.index_fill_(0, table.indices()[0, bad], torch.nan), name)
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


def sparse_table(indices: Tensor, values: Tensor, shape: Iterable[int]) -> Tensor:
    """A coalesced COO tensor; entries at the same place add up."""
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=False).coalesce()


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
        return table.index_select(0, rows).coalesce()
    if table.requires_grad:
        return table.index_select(0, rows)
    return torch.index_select(table, 0, rows, out=allocate((len(rows), *table.shape[1:]), table))


def join(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Concatenate the first members of some pairs, and the second."""
    first, second = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (torch.cat(first), torch.cat(second))


def allocate(shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on the device of ``like``, by default of its type too."""
    dtype = dtype or like.dtype
    size = torch.Size(shape).numel() * dtype.itemsize
    if not like.is_cpu or size < 2**22:
        return like.new_empty(shape, dtype=dtype)
    # NumPy asks Linux for huge pages and torch does not, so this fills several times faster.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def blocks(rows: int, size: int, work: int = 0) -> Iterable[slice]:
    """Slices of ``size`` rows, with a progress bar if ``work`` multiplications will take long."""
    size = max(size, 1)
    slices = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    console = Console(stderr=True) if work >= _LONG_JOB else None
    if console and console.is_terminal:
        return track(slices, "Finding neighbours", console=console, transient=True)
    return slices
