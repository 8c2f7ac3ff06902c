"""Find an id, such as a patient's, whose rows share one label."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from imbtrain.data.kinds import ID_NAME
from imbtrain.data.table import Table

# Of the way from chance to full agreement. An id with honest signal, such as a merchant with ten
# times the usual rate, stays far below it.
_AGREEMENT = 0.75
# Fewer may be an honest category, so they count only if they are no feature and agree fully.
_MANY_IDS, _MANY_RARE_IDS, _FULL_AGREEMENT = 20, 5, 0.98
_LEAST_IDS, _LEAST_RARE_IDS = 10, 3
_OUTSIZED = 20  # times the usual rows of an id, as a placeholder such as "guest" has
_LARGEST_GROUP = 0.2  # of the rows


def mates(
    codes: NDArray[Any], labels: NDArray[np.int64], weights: NDArray[Any] | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each row, the weight of the other rows with its code that share its label, and not."""
    weights = np.ones(len(codes)) if weights is None else weights
    cells = pd.factorize(codes * (labels.max() + 1) + labels)[0]
    alike, every = (np.bincount(each, weights)[each] for each in (cells, codes))
    return alike - weights, every - alike


def linked(groups: NDArray[Any], codes: NDArray[Any]) -> NDArray[Any]:
    """``groups``, joined wherever their rows share a code of 0 or more."""
    size, has_code = groups.max() + 1, codes >= 0
    links = (np.ones(has_code.sum()), (groups[has_code], size + codes[has_code]))
    graph = coo_array(links, shape=(size + codes.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][groups].astype(np.intp)


def regrouped(
    table: Table,
    name: str,
    labels: NDArray[np.int64],
    weights: NDArray[Any] | None,
    groups: NDArray[Any],
    is_feature: bool,
) -> NDArray[Any] | None:
    """``groups`` joined by the column ``name``, if it is such an id and ties any together."""
    is_rare = labels != np.bincount(labels).argmax()
    rare_cells = table.frame[name][is_rare]
    if not _LEAST_RARE_IDS <= rare_cells.nunique() <= 0.75 * len(rare_cells):
        return None
    column = table.column(name, "an id")
    if column.holds_numbers:
        codes = pd.factorize(column.cells, sort=True)[0]
    else:
        codes = column.keys.cat.codes.to_numpy(np.int64)
    sizes = np.bincount(codes + 1)
    if len(sizes) <= _LEAST_IDS:
        return None
    is_outsized = sizes > _OUTSIZED * np.median(sizes[sizes > 1].tolist() or 1)
    is_mixed = np.bincount(codes + 1, is_rare) % np.maximum(sizes, 1) > 0
    is_placeholder = (is_outsized & is_mixed) | (sizes > _LARGEST_GROUP * len(codes))
    has_id = (codes >= 0) & ~is_placeholder[codes + 1]
    if min(has_id[is_rare].mean(), has_id[~is_rare].mean()) < 0.5:
        return None
    # Rows that are already kept together count once.
    repeats = pd.DataFrame({"group": groups, "id": codes, "label": labels}).duplicated().to_numpy()
    rows = np.flatnonzero(has_id & ~repeats)
    own_weights = np.ones(len(rows)) if weights is None else weights[rows]
    agreement, rare_ids = _agreement(codes[rows], labels[rows], own_weights, is_rare[rows])
    are_many = len(sizes) > _MANY_IDS and rare_ids >= _MANY_RARE_IDS
    if agreement < (_AGREEMENT if are_many else np.inf if is_feature else _FULL_AGREEMENT):
        return None
    # In a measurement, unlike an id, the next value has the same label too.
    is_ordered = column.holds_numbers and not ID_NAME.search(name)
    if is_ordered and _neighbours_agree(codes[rows], labels[rows], is_rare[rows]):
        return None
    joined = linked(groups, np.where(has_id, codes, -1))
    return joined if np.bincount(joined).max() <= _LARGEST_GROUP * len(joined) else None


def _agreement(
    codes: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], is_rare: NDArray[Any]
) -> tuple[float, int]:
    """How far beyond chance the rare rows' mates have their label, and among how many ids."""
    alike, unlike = (weight[is_rare] for weight in mates(codes, labels, weights))
    shared = len(np.unique(codes[is_rare][alike > 0]))
    if shared < _LEAST_RARE_IDS or (alike > 0).mean() < 0.5:
        return 0, shared
    chance = (np.bincount(labels, weights) / weights.sum())[labels[is_rare]].mean()
    excess = alike.sum() / (alike + unlike).sum() - chance
    noise = 4 * np.sqrt(chance * (1 - chance) / (np.count_nonzero(alike) - shared))
    return float(excess / (1 - chance)) if excess > noise else 0, shared


def _neighbours_agree(codes: NDArray[Any], labels: NDArray[Any], is_rare: NDArray[Any]) -> bool:
    firsts = np.unique(codes, return_index=True)[1]
    own, rare = labels[firsts], is_rare[firsts]
    if not rare[:-1].any():
        return True
    chance = (np.bincount(own) / len(own))[own[rare]].mean()
    return bool((own[1:] == own[:-1])[rare[:-1]].mean() - chance > 0.5 * (1 - chance))
