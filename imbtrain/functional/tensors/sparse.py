"""Sparse tables are coalesced COO tensors. These operations keep them so without sorting again."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from imbtrain.checks import as_tensor
from imbtrain.functional.rules import blend
from imbtrain.functional.tensors.memory import allocate


def build(indices: Tensor, values: Tensor, shape: Sequence[int], in_order: bool = False) -> Tensor:
    """A sparse table. Entries at one place add up, unless they are ``in_order`` and distinct."""
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), check_invariants=False, is_coalesced=in_order
    ).coalesce()


def from_scipy(matrix: scipy.sparse.sparray, name: str) -> Tensor:
    """A SciPy matrix of any format as a sparse table."""
    rows = scipy.sparse.csr_array(matrix, copy=True)
    rows.sum_duplicates()
    indices = torch.from_numpy(np.stack(rows.tocoo(copy=False).coords, dtype=np.int64))
    return build(indices, as_tensor(rows.data, name), rows.shape, in_order=True)


def to_scipy(table: Tensor) -> scipy.sparse.csr_matrix:
    """A sparse table on the CPU, where SciPy multiplies it several times faster than torch."""
    rows, columns = table.indices().cpu()
    starts = torch.searchsorted(rows, torch.arange(len(table) + 1))
    parts = table.values().cpu().numpy(), columns.numpy(), starts.numpy()
    # Unlike csr_array, this narrows the indices to the 32 bits that scikit-learn needs.
    return scipy.sparse.csr_matrix(parts, tuple(table.shape))


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """``table[rows]``, in time that grows with the result alone."""
    indices, entries = _locate(table, rows)
    values = table.values().index_select(0, entries)
    return build(indices, values, (len(rows), table.shape[1]), in_order=True)


def blend_rows(
    table: Tensor, source: Tensor, partner: Tensor, gap: Tensor
) -> tuple[Tensor, Tensor]:
    """The indices and values of rows ``gap`` of the way from ``source`` to ``partner``."""
    # Many new rows share their parents, so line up each pair's entries only once.
    pairs, pair_of = (source * len(table) + partner).unique(return_inverse=True)
    first, second = take_rows(table, pairs // len(table)), take_rows(table, pairs % len(table))
    both = torch.block_diag(first.values()[:, None], second.values()[:, None])
    ends = build(torch.cat([first.indices(), second.indices()], 1), both, (*first.shape, 2))
    indices, entries = _locate(ends, pair_of)
    start, end = (side.contiguous().index_select(0, entries) for side in ends.values().T)
    return indices, blend(start, end, gap.index_select(0, indices[0]))


def append_rows(table: Tensor, indices: Tensor, values: Tensor, rows: int) -> Tensor:
    """``table`` followed by ``rows`` more rows, whose entries are given in order."""
    old = len(table.values())
    both = torch.cat([table.indices(), indices], 1, out=allocate((2, old + len(values)), indices))
    both[0, old:] += len(table)
    shape = len(table) + rows, table.shape[1]
    return build(both, torch.cat([table.values(), values]), shape, in_order=True)


def squared_norms(table: Tensor) -> Tensor:
    """Each row's sum of squares."""
    values = table.values()
    return values.new_zeros(len(table)).index_add_(0, table.indices()[0], values.square())


def _locate(table: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of ``table[rows]``, and where its values stand among the table's."""
    owners, columns = table.indices()
    starts = torch.searchsorted(owners, rows)
    lengths = torch.searchsorted(owners, rows, right=True) - starts
    work = allocate((3, int(lengths.sum())), owners)
    new_owners, new_columns, entries = work
    new_owners.copy_(torch.repeat_interleave(lengths.int()))
    torch.index_select(starts + lengths - lengths.cumsum(0), 0, new_owners, out=entries)
    entries += torch.arange(len(entries), out=new_columns)
    torch.index_select(columns, 0, entries, out=new_columns)
    return work[:2], entries
