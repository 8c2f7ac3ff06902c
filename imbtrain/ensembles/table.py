"""The default model for tables."""

import numpy as np
import torch
from torch import Tensor

from imbtrain.ensembles.base import Committee, Ensemble
from imbtrain.ensembles.batches import Feed
from imbtrain.ensembles.fitting import Fitting
from imbtrain.ensembles.table_network import TableNetworks
from imbtrain.ensembles.training import Recipe
from imbtrain.samplers import OverSampler
from imbtrain.seeding import derive_seed

K = dict(lr=0.04, wd=0.02, batch=128, power=0.5)


def BalancedSampler(y, power, _, **options):
    sizes = y.bincount().tolist()
    counts = {c: max(n, round(n * (max(sizes) / n) ** power)) for c, n in enumerate(sizes) if n}
    return OverSampler(y, counts=counts, **options)


class TableModel(Ensemble):
    """The default model for tables."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        folds: int = 8,
        steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, folds, seed)
        self.recipe = Recipe(steps, K["batch"], K["lr"], K["wd"])
        self.networks = Committee(
            TableNetworks(folds, in_features, num_classes), folds, num_classes
        )
        self.eval()

    def _fit(self, fitting: Fitting) -> Tensor:
        rows = fitting.rows
        generator = torch.Generator().manual_seed(self.seed)
        if isinstance(rows.x, Tensor):
            sampler = BalancedSampler(rows.y, K["power"], 4096, seed=self.seed, num_replicas=1)
            self.networks.pack.prepare(rows.x[sampler.next_entries()[:4096]], 0, generator)
        else:
            self.networks.pack.prepare(None, (rows.x.data**2).sum() / len(rows), generator)
        feeds = [
            Feed(
                BalancedSampler(rows.y[p], K["power"], 20480, seed=derive_seed(self.seed, m)),
                p,
                rows.weights[p],
            )
            for m, p in enumerate(fitting.pools)
        ]
        self.networks.fit(fitting, feeds, self.recipe)
        return torch.cat(self.networks.score(rows.x, fitting.held), 1)[0]

    def _fold_logits(self, x: Tensor) -> Tensor:
        return self.networks(x)[0]
