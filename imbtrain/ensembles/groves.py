"""Grow extremely randomised trees with scikit-learn, and learn from them which columns matter."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.ensemble import ExtraTreesClassifier
from torch import Tensor

from imbtrain.ensembles.rows import Features, Index, Rows

TREES = 20  # in a grove
_MAX_LEAVES, _MAX_DEPTH = 512, 64
# Each grove has its own sample of a large class, which bounds the time that growing takes.
_ROWS, _LEAST_ROWS = 20_000, 500
# The best of a few dozen splits of pure noise gains up to about this much.
_CHANCE_BITS = 8.0
_KEPT_GAIN, _LEAST_COLUMNS = 0.95, 8


class Tree(NamedTuple):
    """A tree's nodes, with the root first.

    Attributes:
        branches: The left and right child, ``(n, 2)``; -1 at a leaf.
        shares: Of each class at each leaf, ``(leaves, C)``.
        gains: The bits that a split gains, beyond what picking among chance splits would.
    """

    columns: NDArray
    thresholds: NDArray
    branches: NDArray
    shares: NDArray
    gains: NDArray


def grow_grove(rows: Rows, pool: Index, seed: int) -> list[Tree]:
    """Half of these trees may split any column, and the rest those that served the first well."""
    kept = pool[rows.thinned(pool, max(_ROWS // rows.num_classes, _LEAST_ROWS), seed)[0]]
    weights, width = rows.within_class(kept, rows.weights[kept]), rows.x.shape[1]
    grow = partial(_grow, rows.x[kept], rows.y[kept], weights, rows.num_classes)
    scouts = grow(np.arange(width), seed)
    gains = importances(scouts, width) + _CHANCE_BITS * TREES / width
    order = np.argsort(-gains, kind="stable")
    count = np.searchsorted(gains[order].cumsum(), _KEPT_GAIN * gains.sum()) + 1
    return scouts + grow(np.sort(order[: max(count, _LEAST_COLUMNS)]), seed + 1)


def importances(trees: list[Tree], width: int) -> NDArray:
    """What the splits of each column gain."""
    return np.sum([np.bincount(tree.columns, tree.gains, width) for tree in trees], 0)


def _grow(
    x: Features, y: Tensor, weights: Tensor, num_classes: int, columns: Index, seed: int
) -> list[Tree]:
    x = x[:, columns]
    if not isinstance(x, Tensor):  # scikit-learn's trees take only narrow indices
        x = csr_array((x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)), x.shape)
    grown = ExtraTreesClassifier(
        TREES // 2,
        criterion="entropy",
        max_features=min(math.ceil(len(columns) / 2), max(32, math.isqrt(len(columns)))),
        max_leaf_nodes=_MAX_LEAVES,
        max_depth=_MAX_DEPTH,
        random_state=seed % 2**32,
    ).fit(x, y, weights)
    trees = []
    for nodes in (estimator.tree_ for estimator in grown):
        branches = np.stack([nodes.children_left, nodes.children_right], 1)
        is_leaf, bits = branches[:, 0] < 0, nodes.impurity * nodes.weighted_n_node_samples
        gains = np.where(is_leaf, 0, bits - bits[branches].sum(1) - _CHANCE_BITS).clip(min=0)
        shares = np.zeros((is_leaf.sum(), num_classes), np.float32)
        shares[:, grown.classes_] = nodes.value[is_leaf, 0]
        split = columns[nodes.feature.clip(min=0)]
        trees.append(Tree(split, nodes.threshold, branches, shares, gains))
    return trees
