"""Bagging: each member on its own undersample, or its own SMOTE draw."""

from typing import Literal

import torch
from torch import Tensor

from imbtrain.ensembles.base import Committee, Ensemble
from imbtrain.ensembles.batches import Feed
from imbtrain.ensembles.fitting import Fitting
from imbtrain.ensembles.pack import Network, build_pack
from imbtrain.ensembles.training import Recipe
from imbtrain.samplers import UnderSampler
from imbtrain.seeding import derive_seed


class Bagging(Ensemble):
    """The mean of networks that each train on their own resample."""

    def __init__(
        self,
        network: Network,
        num_classes: int,
        *,
        members: int = 8,
        resample: Literal["under", "smote"] = "under",
        ratio: float = 0.25,
        steps: int | None = None,
        batch_size: int = 128,
        lr: float = 3e-3,
        weight_decay: float = 1e-2,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, members, seed)
        self.resample, self.ratio = resample, ratio
        self.recipe = Recipe(steps, batch_size, lr, weight_decay)
        pack = build_pack(network, members, num_classes, self.seed)
        self.committee = Committee(pack, members, num_classes)
        self.eval()

    def _fit(self, fitting: Fitting) -> Tensor:
        rows = fitting.rows
        feeds = [
            Feed(
                UnderSampler(rows.y[p], self.ratio, seed=derive_seed(self.seed, m)),
                p,
                rows.weights[p],
            )
            for m, p in enumerate(fitting.pools)
        ]
        self.committee.fit(fitting, feeds, self.recipe)
        return torch.cat(self.committee.score(rows.x, fitting.held), 1)[0]

    def _fold_logits(self, x: Tensor) -> Tensor:
        return self.committee(x)[0]
