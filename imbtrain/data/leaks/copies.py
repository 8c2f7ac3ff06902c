"""Tell copies of a row from rows that are alike by chance."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import pdtrc

from imbtrain.data.encoding import Encoder
from imbtrain.data.leaks.ids import mates
from imbtrain.data.table import Table

_CHANCE = 0.05
_LEAST_DISTINCT = 10  # rows of the rare classes; fewer are a table's categories
_LEAST_SHARE = 0.02  # of the rare rows, or of the common ones, for copies to move a figure
_MANY_REPEATS = 3
_LONG_TEXT = 60  # letters
_OUTSIZED = 20  # times the usual count, as a row of defaults has


def row_hashes(encoder: Encoder, table: Table) -> NDArray[np.uint64]:
    """A number for each row's features, which is the same however a file writes them."""
    if encoder.sparse_columns:
        x: Any = encoder.encode(table)
        x.eliminate_zeros()
        cells = pd.util.hash_array(
            x.indices.astype(np.uint64) << np.uint64(32) | x.data.view(np.uint32)
        )
        return csr_array((cells, x.indices, x.indptr), x.shape) @ np.ones(x.shape[1], np.uint64)
    hashes = encoder.contents.hashes(table, list(encoder.contents.kinds))
    for cells in _cell_bits(encoder, table):
        hashes = pd.util.hash_array(hashes ^ cells)
    return hashes


def find_copies(
    encoder: Encoder, table: Table, labels: NDArray[np.int64]
) -> NDArray[np.intp] | None:
    """A group for each row, shared with its copies, if the table has copies.

    Rows are copies if they repeat far more often than their values would meet by chance, and if
    such repeats tend to share their label.
    """
    if encoder.contents.kinds:
        return _groups_of(content_keys(encoder, table, labels))
    _, firsts, pattern, counts = np.unique(row_hashes(encoder, table), True, True, True)
    if len(counts) == len(labels):
        return None
    is_rare = labels != np.bincount(labels[firsts]).argmax()
    if len(np.unique(pattern[is_rare])) < _LEAST_DISTINCT:
        return None
    # Where one column follows from another, as a price from a product, independence says too
    # little. Such rows repeat many times and unevenly, and copies are few or all alike in number.
    common = counts[~is_rare[firsts]]
    if np.median(common) >= _MANY_REPEATS and np.bincount(common).max() < len(common) / 2:
        return None
    expected = len(labels) * np.exp(_log_chances(encoder, table)[firsts])
    usual = pd.Series(counts).groupby(labels[firsts]).transform("median").to_numpy()
    is_copied = (counts > 1) & (counts <= _OUTSIZED * usual)
    is_copied[is_copied] = pdtrc(counts[is_copied] - 2, expected[is_copied]) < _CHANCE
    copies = is_copied[pattern]
    # Among many rows that can repeat, some do so more often than expected.
    flukes = np.minimum(-np.expm1(-expected), _CHANCE)
    if not any(
        copies[side].mean() >= _LEAST_SHARE
        and is_copied[side[firsts]].sum() >= 3 + 2 * flukes[side[firsts]].sum()
        for side in (is_rare, ~is_rare)
    ):
        return None
    unlike = mates(pattern, labels)[1][copies & is_rare]
    if len(unlike) and (unlike > 0).mean() > 0.5:
        return None
    return np.where(copies, firsts[pattern], np.arange(len(labels)))


def content_keys(encoder: Encoder, table: Table, labels: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Equal for rows with the same images, the same long text, or the same text and features.

    Those do not meet by chance. It is 0 for empty content, and for a placeholder: what many rows
    have, unless nearly all of them are rare.
    """
    contents = encoder.contents
    images = contents.named("image")
    keys = contents.hashes(table, images or list(contents.kinds))
    if not images and encoder.features:
        letters = np.sum(
            [list(map(len, contents.items(table, name).values)) for name in contents.kinds], 0
        )
        keys = np.where((letters > 0) & (letters < _LONG_TEXT), row_hashes(encoder, table), keys)
    _, pattern, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rare = np.bincount(pattern, labels != np.bincount(labels).argmax())
    is_placeholder = (counts > max(_OUTSIZED, _LEAST_SHARE * len(keys))) & (rare < 0.9 * counts)
    return keys * ~is_placeholder[pattern]


def _groups_of(keys: NDArray[np.uint64]) -> NDArray[np.intp] | None:
    _, firsts, pattern = np.unique(keys, return_index=True, return_inverse=True)
    groups = np.where(keys > 0, firsts[pattern], own := np.arange(len(keys)))
    return groups if (groups != own).any() else None


def _cell_bits(encoder: Encoder, table: Table) -> Iterator[NDArray[np.uint64]]:
    for feature in encoder.features:
        if feature.is_category:
            yield feature.column(table).hashes
            continue
        values = feature.values(table)
        with np.errstate(over="ignore"):
            rounded = (values * 86_400).round() if feature.kind == "date" else values.astype("f4")
        yield np.where(np.isnan(values), np.nan, rounded + 0.0).astype("f8").view(np.uint64)


def _log_chances(encoder: Encoder, table: Table) -> NDArray[np.float64]:
    """Of each row, if its columns were independent."""
    if encoder.sparse_columns:
        filled: Any = encoder.encode(table) != 0
        shares = (filled.sum(0) + 0.5) / (len(table) + 1)
        return filled @ np.log(shares / (1 - shares)) + np.log1p(-shares).sum()
    codes = (pd.factorize(cells)[0] for cells in _cell_bits(encoder, table))
    return sum(
        (np.log(np.bincount(each) / len(each))[each] for each in codes), np.zeros(len(table))
    )
