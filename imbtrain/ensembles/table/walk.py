"""Take rows down many trees at once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from imbtrain.ensembles.table.trees import MAX_DEPTH
from imbtrain.functional.tensors.weights import widened

_LEVELS_AT_ONCE = 4  # between checks for walkers that have reached a leaf


class Nodes(NamedTuple):
    """All the trees' nodes as tensors or as arrays, with the ``leaves`` first.

    Attributes:
        branches: Each node's left child and then its right one. A leaf is its own child.
    """

    columns: Any
    thresholds: Any
    branches: Any
    leaves: int

    def below(self, nodes: Any, cells: Any, starts: Any, levels: int) -> Any:
        """The walkers, ``levels`` steps on. Their rows lie in ``cells`` from ``starts``."""
        for _ in range(levels):
            is_right = cells[self.columns[nodes] + starts] > self.thresholds[nodes]
            nodes = self.branches[nodes + nodes + is_right]
        return nodes


def find_leaves(nodes: Nodes, roots: Tensor, x: Tensor) -> Tensor:
    """The leaf that each row reaches from each root, ``(T, N)``."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        # A graph cannot stop when the last row is at a leaf, and a GPU would wait to find out.
        starts = torch.arange(x.shape[0], device=x.device) * x.shape[1]
        return nodes.below(roots[:, None].expand(-1, x.shape[0]), x.flatten(), starts, MAX_DEPTH)
    # NumPy looks up values faster than torch does, and its calls cost a fifth.
    thresholds, cells = widened(nodes.thresholds).numpy(), widened(x).numpy()
    arrays = Nodes(nodes.columns.numpy(), thresholds, nodes.branches.numpy(), nodes.leaves)
    return torch.from_numpy(_walk(arrays, cells, roots.numpy()))


def _walk(nodes: Nodes, x: Any, roots: Any) -> Any:
    cells, places = x.ravel(), roots.repeat(len(x))
    starts = np.tile(np.arange(len(x)) * x.shape[1], len(roots))
    leaves, walkers, levels = places.copy(), np.arange(len(places)), 2 * _LEVELS_AT_ONCE
    while len(walkers):
        leaves[walkers] = places = nodes.below(places, cells, starts, levels)
        (going,) = (places >= nodes.leaves).nonzero()
        places, starts, walkers = places[going], starts[going], walkers[going]
        levels = _LEVELS_AT_ONCE
    return leaves.reshape(len(roots), len(x))
