"""A forest of extremely randomised trees, kept and run as tensors."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from imbtrain.devices import cpu_fallback
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.table.resizable import Resizable
from imbtrain.ensembles.table.trees import Tree, grove_size, grow_trees, importances
from imbtrain.ensembles.table.walk import Nodes, find_leaves
from imbtrain.training.rows import chunk_rows, dense

_embedding_bag = cpu_fallback()(torch.nn.functional.embedding_bag)


class Forest(Resizable):
    """A grove of trees for each fold, each of which holds out a few neighbouring folds.

    A fold's score comes from all the groves that held it out, which is steadier than one.
    Nodes are numbered over the whole forest, leaves first. A leaf is its own child.

    Reference:
        Geurts, Ernst and Wehenkel (2006), Extremely Randomized Trees.
    """

    roots: Tensor
    columns: Tensor
    thresholds: Tensor
    branches: Tensor
    shares: Tensor
    floor: Tensor

    def __init__(self, folds: int, num_classes: int) -> None:
        super().__init__()
        # Fold f is held out by groves[f]; equally, grove g holds out the folds that name it.
        self.groves = (np.arange(folds)[:, None] - np.arange(max(folds // 4, 1))) % folds
        self.register_buffer("roots", torch.zeros(folds, 0, dtype=torch.long))
        self.register_buffer("columns", torch.zeros(0, dtype=torch.long))
        self.register_buffer("thresholds", torch.zeros(0))
        self.register_buffer("branches", torch.zeros(0, 2, dtype=torch.long))
        self.register_buffer("shares", torch.zeros(0, num_classes))
        self.register_buffer("floor", torch.zeros(num_classes))

    def fit(self, fit: CrossFit) -> tuple[Tensor, Tensor]:
        """Grow the trees.

        Returns:
            The logits of ``fit.held_rows``, and how much each column matters to each fold,
            ``(F, D)``. Neither draws on the labels of the rows that the fold holds out.
        """
        rows, pools = fit.rows, []
        for grove in range(len(self.groves)):
            own = [fit.pools[fold] for fold in np.nonzero(self.groves == grove)[0]]
            pools.append(reduce(lambda a, b: a[np.isin(a, b, kind="table")], own))
        seeds = [fit.next_seed() for _ in pools]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            grown = list(
                threads.map(partial(grow_trees, rows, grove_size(rows, pools[0])), pools, seeds)
            )
        self._store([tree for grove in grown for tree in grove])
        gains = np.array([importances(grove, rows.x.shape[1]) for grove in grown])
        # Keeps the logarithm finite where no tree saw the class.
        self.floor.copy_((fit.log_prior / 2).softmax(0) / 100)
        size, scores = 4 * chunk_rows(rows.x), []
        for groves, held in zip(self.groves, fit.held, strict=True):
            for start in range(0, len(held), size):
                x = dense(rows.x[held[start : start + size]]).to(self.thresholds)
                scores.append(self._logits(self._shares(x, self.roots[groves]).mean(0)).cpu())
        return torch.cat(scores), torch.from_numpy(gains[self.groves].mean(1)).float()

    def forward(self, x: Tensor) -> Tensor:
        """Each fold's logits, ``(F, N, C)``."""
        return self._logits(
            self._shares(x.detach(), self.roots)[torch.from_numpy(self.groves)].mean(1)
        )

    def _logits(self, shares: Tensor) -> Tensor:
        return (shares + self.floor).log()

    def _shares(self, x: Tensor, roots: Tensor) -> Tensor:
        """The mean class shares of the leaves that rows reach in each grove, ``(G, N, C)``."""
        nodes = Nodes(self.columns, self.thresholds, self.branches.flatten(), len(self.shares))
        leaves = find_leaves(nodes, roots.flatten(), x)
        bags = leaves.view(*roots.shape, x.shape[0]).mT.flatten(0, 1)
        shares = _embedding_bag(bags, self.shares, mode="mean")
        return shares.unflatten(0, (len(roots), x.shape[0]))

    def _store(self, trees: list[Tree]) -> None:
        sizes = [len(tree.columns) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        columns, thresholds, branches, shares, _ = map(np.concatenate, zip(*trees, strict=True))
        is_leaf = branches[:, 0] < 0
        branches += np.repeat(roots, sizes)[:, None]
        branches[is_leaf] = np.flatnonzero(is_leaf)[:, None]
        order = np.argsort(~is_leaf, kind="stable")
        number = order.argsort()
        self.assign(
            roots=number[roots].reshape(len(self.roots), -1),
            columns=columns[order],
            thresholds=thresholds[order],
            branches=number[branches[order]],
            shares=shares,
        )
