"""Bagging, and stacking of several kinds of bag."""

from collections.abc import Sequence
from itertools import product
from typing import get_args

import torch
from torch import Tensor

from imbtrain.checks import check_choice, check_count
from imbtrain.ensembles.base import Ensemble
from imbtrain.ensembles.blend import LogitBlend
from imbtrain.ensembles.cross_fit import CrossFit, Resample
from imbtrain.ensembles.schedule import Schedule
from imbtrain.ensembles.stacked import Network, build_members
from imbtrain.quotas import checked_ratio
from imbtrain.seeding import derive_seed


class Bagging(Ensemble):
    """The mean of networks that each train on their own undersample, or their own SMOTE draw.

    Each member holds out a different fold, and all of them train together.

    Args:
        network: Builds one member, from rows to logits, at each call.
        num_classes: The number of classes.
        members: How many networks.
        resample: What each member does to its rows, anew at each pass over them.
        ratio: Rare rows over common rows after that.
        steps: Training steps. None stops once the held-out rows gain no more.
        batch_size: Rows a step for each member.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        seed: By default a new one from torch's global generator.

    Example:
        >>> model = Bagging(lambda: torch.nn.Linear(4, 2), 2, members=2, steps=20)
        >>> model.fit(torch.randn(60, 4), [1, 0, 0] * 20).predict_proba(torch.randn(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        network: Network,
        num_classes: int,
        *,
        members: int = 8,
        resample: Resample = "under",
        ratio: float = 0.25,
        steps: int | None = None,
        batch_size: int = 128,
        lr: float = 3e-3,
        weight_decay: float = 1e-2,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, check_count(members, "members", 2), seed)
        check_choice(resample, "resample", get_args(Resample))
        self.resample, self.ratio = resample, float(checked_ratio(ratio))
        self.schedule = Schedule(steps, batch_size, lr, weight_decay)
        self._add(build_members(network, members, num_classes, self.seed))

    def _fit(self, fit: CrossFit) -> Tensor:
        draws = [fit.draws(pool, self.resample, self.ratio) for pool in fit.pools]
        return self.stages[0].fit(fit, draws, self.schedule)[0]

    def _fold_logits(self, x: Tensor) -> Tensor:
        return self.stages[0](x)[0]


class Stacking(Ensemble):
    """A base model for each network and each way to resample, blended by a logistic regression.

    Each base model is trained once for each fold, and the regression sees only the scores that
    they give to rows they were not trained on.

    Args:
        network: Builds one member at each call; or several such functions.
        num_classes: The number of classes.
        resample: The ways to resample, or one.
        ratio: Rare rows over common rows after resampling.
        folds: How many times to train each base model.
        steps: Training steps. None stops each base once its held-out rows gain no more.
        batch_size: Rows a step for each member.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        seed: By default a new one from torch's global generator.

    Attributes:
        blend: Its ``weights`` have one entry for each base: network by network, in the order of
            ``resample``.

    Reference:
        Wolpert (1992), Stacked Generalization.

    Example:
        >>> model = Stacking(lambda: torch.nn.Linear(4, 2), 2, folds=2, steps=20)
        >>> model.fit(torch.randn(60, 4), [1, 0, 0] * 20).predict_proba(torch.randn(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        network: Network | Sequence[Network],
        num_classes: int,
        *,
        resample: Resample | Sequence[Resample] = ("none", "under", "smote"),
        ratio: float = 0.25,
        folds: int = 5,
        steps: int | None = None,
        batch_size: int = 128,
        lr: float = 3e-3,
        weight_decay: float = 1e-2,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, folds, seed)
        networks = network if isinstance(network, Sequence) else [network]
        bases = list(product(networks, [resample] if isinstance(resample, str) else resample))
        self.blend = LogitBlend(check_count(len(bases), "len(network) * len(resample)"))
        self.resample, self.ratio = [way for _, way in bases], float(checked_ratio(ratio))
        self.schedule = Schedule(steps, batch_size, lr, weight_decay)
        for index, (build, way) in enumerate(bases):
            check_choice(way, "an item of resample", get_args(Resample))
            self._add(build_members(build, folds, num_classes, derive_seed(self.seed, index)))

    def _fit(self, fit: CrossFit) -> Tensor:
        scores = []
        for stage, way in zip(self.stages, self.resample, strict=True):
            draws = [fit.draws(pool, way, self.ratio) for pool in fit.pools]
            scores.append(stage.fit(fit, draws, self.schedule))
        return self.blend.fit(torch.cat(scores), fit)

    def _fold_logits(self, x: Tensor) -> Tensor:
        return self.blend(torch.cat([stage(x) for stage in self.stages]))
