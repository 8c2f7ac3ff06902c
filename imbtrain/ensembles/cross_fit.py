"""One call of ``fit``: its rows, folds, seeds and checkpoints."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from imbtrain import samplers
from imbtrain.ensembles.batches import MemberDraws
from imbtrain.seeding import derive_seed
from imbtrain.training.rows import Index, Rows
from imbtrain.training.splits import folds

Resample: TypeAlias = Literal["none", "under", "over", "smote", "borderline", "adasyn"]

_EPOCH_ROWS = 20_480  # long enough that drawing is a small part of the work


class CrossFit:
    """What an ensemble's stages share while they train.

    Attributes:
        pools: The rows that each fold trains on.
        held: The rows that each fold holds out.
        held_rows: Those rows end to end, which is the order of all held-out scores.
        log_prior: The real-life log class shares.
    """

    def __init__(
        self,
        rows: Rows,
        count: int,
        seed: int,
        trainer: Mapping[str, Any],
        checkpoints: Path | None,
    ) -> None:
        self.rows, self.seed, self.trainer, self.checkpoints = rows, seed, trainer, checkpoints
        self.pools, self.held = _usable_folds(rows, count, seed)
        self.held_rows = np.concatenate(self.held)
        totals = rows.totals()
        self.log_prior = totals.clamp_min(totals[totals > 0].min() / 2).log().log_softmax(0).float()
        self._seeds_given = 0

    def next_seed(self) -> int:
        """The seed of a new random stream."""
        self._seeds_given += 1
        return derive_seed(self.seed, self._seeds_given, 0)

    def draws(
        self, pool: Index, resample: Resample, ratio: float, weights: Tensor | None = None
    ) -> MemberDraws:
        """A member's own draws from ``pool``, resampled to ``ratio``."""
        labels, seed = self.rows.y[pool], self.next_seed()
        if resample == "none":
            return self.balanced_draws(pool, 0)
        if resample in ("under", "over"):
            kind = samplers.UnderSampler if resample == "under" else samplers.OverSampler
            return self._weighted(kind(labels, ratio, seed=seed), pool, weights)
        synthetic = {
            "smote": samplers.SMOTESampler,
            "borderline": samplers.BorderlineSMOTESampler,
            "adasyn": samplers.ADASYNSampler,
        }[resample]
        sampler = synthetic(self.rows.points[pool], labels, ratio, seed=seed)
        return self._weighted(sampler, pool, weights)

    def balanced_draws(self, pool: Index, power: float) -> MemberDraws:
        """A member's own draws from ``pool``, from its own mix at ``power=0`` to even at 1."""
        labels, seed = self.rows.y[pool], self.next_seed()
        return self._weighted(samplers.BalancedSampler(labels, power, _EPOCH_ROWS, seed=seed), pool)

    def checkpoint(self, *settings: Any) -> Path | None:
        """A file named after all that shapes a stage, so that no other fit continues from it."""
        if self.checkpoints is None:
            return None
        limits = [self.trainer.get(name) for name in ("max_steps", "max_epochs")]
        place = repr((self._data_digest, self.seed, self._seeds_given, limits))
        return self.checkpoints / f"{_digest(place, *settings)}.ckpt"

    @cached_property
    def _data_digest(self) -> str:
        x = self.rows.x
        cells = [x] if isinstance(x, Tensor) else [x.data, x.indices, x.indptr]
        return _digest(*cells, self.rows.y, self.rows.masses, *self.held)

    def _weighted(
        self, sampler: samplers.EpochSampler, pool: Index, weights: Tensor | None = None
    ) -> MemberDraws:
        return MemberDraws(sampler, pool, self.rows.within_class(pool, weights))


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            part = part.cpu().flatten().contiguous().view(torch.uint8).numpy()
        digest.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()[:24]


def _usable_folds(rows: Rows, count: int, seed: int) -> tuple[list[Index], list[Index]]:
    """Rows to train on and to hold out. A fold left with one class borrows another's pool."""
    used = np.flatnonzero(rows.masses.numpy())
    if rows.counts(used).count_nonzero() < 2:
        raise ValueError("y holds fewer than two classes with any weight. Pass rows of two.")
    groups, times = (None if v is None else v[used] for v in (rows.groups, rows.times))
    splits = folds(rows.y.numpy()[used], count, groups=groups, times=times, seed=seed)
    pools, held = ([used[part] for part in side] for side in zip(*splits, strict=True))
    usable = [fold for fold in range(count) if rows.counts(pools[fold]).count_nonzero() > 1]
    for fold in set(range(count)).difference(usable):
        pools[fold], held[fold] = pools[max(usable, default=0)], used[:0]
    if rows.counts(np.concatenate(held)).count_nonzero() < 2:
        raise ValueError(
            f"y has {rows.counts(used).tolist()} rows of each class, which leaves no way to train "
            "on two classes and also hold out two. The rare class needs at least 2 rows: in "
            "different groups if groups are given, and some in the later half if times are."
        )
    return pools, held
