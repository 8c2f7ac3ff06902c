"""Grow extremely randomised trees with scikit-learn, and learn from them which columns matter."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from imbtrain.training.rows import Features, Index, Rows

# A grove has fewer trees the larger its sample, as each tree is steadier then.
_MOST_TREES, _LEAST_TREES, _ROWS_TIMES_TREES = 20, 6, 400_000
_CLASSES_TIMES_TREES = 2000  # each leaf holds a share for every class
_SMALL = 12_000  # rows
_MAX_LEAVES, MAX_DEPTH = 512, 64
# Each grove has its own sample of a large class, which bounds the time that growing takes.
# It must be ample: the few common rows that look rare decide precision.
_ROWS, _LEAST_ROWS = 120_000, 500
# The best of a few dozen splits of pure noise gains up to about this much.
_CHANCE_BITS = 8.0
# scikit-learn never splits values that lie within 1e-7 of each other.
_TINY = 1e-4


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


def grove_size(rows: Rows, pool: Index) -> int:
    """How many trees to grow on a pool such as this one."""
    sample = int(rows.counts(pool).clamp_max(_sample_limit(rows)).sum())
    count = min(max(_ROWS_TIMES_TREES // sample, _LEAST_TREES), _MOST_TREES)
    return min(count, max(_CLASSES_TIMES_TREES // rows.num_classes, 2))


def _sample_limit(rows: Rows) -> int:
    return max(_ROWS // rows.num_classes, _LEAST_ROWS)


def _tries(rows: int, width: int) -> int:
    """How many random cuts a split chooses from. More find sharp edges, and take longer."""
    wanted = 2 * width if rows <= _SMALL else max(min(width, 16), width // 2)
    return min(wanted, max(32, math.isqrt(width)))


def grow_trees(rows: Rows, count: int, pool: Index, seed: int) -> list[Tree]:
    """``count`` trees that learn from the rows of ``pool``."""
    from sklearn.ensemble import ExtraTreesClassifier  # predicting needs no scikit-learn

    kept = pool[rows.thinned(pool, _sample_limit(rows), seed)[0]]
    (x, zoom), width = _magnified(rows.x[kept]), rows.x.shape[1]
    tries = _tries(len(kept), width)
    if not isinstance(x, Tensor):  # scikit-learn's trees take only narrow indices
        x = csr_array((x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)), x.shape)
    elif tries > width:  # it cuts each column once
        x = x.repeat(1, 2)
    grown = ExtraTreesClassifier(
        count,
        criterion="entropy",
        max_features=min(tries, x.shape[1]),
        max_leaf_nodes=_MAX_LEAVES,
        max_depth=MAX_DEPTH,
        random_state=seed % 2**32,
    ).fit(x, rows.y[kept], rows.within_class(kept))
    trees = []
    for nodes in (estimator.tree_ for estimator in grown):
        branches = np.stack([nodes.children_left, nodes.children_right], 1)
        is_leaf, bits = branches[:, 0] < 0, nodes.impurity * nodes.weighted_n_node_samples
        gains = np.where(is_leaf, 0, bits - bits[branches].sum(1) - _CHANCE_BITS).clip(min=0)
        shares = np.zeros((is_leaf.sum(), rows.num_classes), np.float32)
        shares[:, grown.classes_] = nodes.value[is_leaf, 0]
        columns = nodes.feature.clip(min=0) % width
        trees.append(Tree(columns, nodes.threshold / zoom[columns], branches, shares, gains))
    return trees


def _magnified(x: Features) -> tuple[Features, NDArray]:
    """``x`` with each column of tiny values scaled up by a power of two, and all the factors."""
    if isinstance(x, Tensor):
        largest = x.amax(0).maximum(-x.amin(0)).numpy()
    else:
        largest = abs(x).max(0).toarray().ravel()
    zoom = np.where(largest < _TINY, 2.0 ** -np.frexp(largest)[1], 1)
    if (zoom == 1).all():
        return x, zoom
    if isinstance(x, Tensor):
        return (x * x.new_tensor(zoom, dtype=torch.float64)).float(), zoom
    return csr_array(x.multiply(zoom), dtype=np.float32), zoom


def importances(trees: list[Tree], width: int) -> NDArray:
    """What the splits of each column gain."""
    return np.sum([np.bincount(tree.columns, tree.gains, width) for tree in trees], 0)
