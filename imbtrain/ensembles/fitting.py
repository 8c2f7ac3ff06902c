"""One call of ``fit``: the rows, their folds, and the work that every ensemble does on them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from imbtrain.data.splits import folds
from imbtrain.ensembles.batches import Batches, Feed
from imbtrain.ensembles.rows import Features, Index, Rows, take
from imbtrain.ensembles.training import PackTraining, Recipe, run
from imbtrain.seeding import derive_seed

_JUDGED_ROWS = 16_000  # of each class, over all folds, when deciding whether to stop
_CHUNK_ROWS, _CHUNK_CELLS = 512, 1 << 18


class Fitting:
    """The state of one fit. Member ``m`` of a pack belongs to fold ``m % count``.

    Attributes:
        pools: The rows that each fold trains on.
        held: The rows that each fold holds out.
        held_rows: Those rows end to end, in the order of all held-out scores.
    """

    def __init__(
        self,
        rows: Rows,
        count: int,
        groups: ArrayLike | None,
        times: ArrayLike | None,
        seed: int,
        trainer: Mapping[str, Any],
        checkpoints: Path | None,
    ) -> None:
        self.rows, self.seed, self.trainer, self.checkpoints = rows, seed, trainer, checkpoints
        self.pools, self.held = _usable_folds(rows, count, groups, times, seed)
        self.held_rows = np.concatenate(self.held)
        self._stage = 0

    def train(self, pack: nn.Module, feeds: Sequence[Feed], recipe: Recipe) -> Tensor:
        """Train ``pack`` in place. Returns what takes its logits to real life, ``(M, C)``."""
        self._stage += 1
        batches = Batches(self.rows, feeds, recipe.batch_size)
        totals = self.rows.totals(np.arange(len(self.rows)))
        prior = totals.clamp_min(totals[totals > 0].min() / 2).log().log_softmax(0)
        offsets = prior.float() - batches.log_mix
        seed = derive_seed(self.seed, self._stage)
        training = PackTraining(pack, batches, recipe, _Judge(self, offsets), seed, None)
        run(training, self.trainer)
        pack.load_state_dict(training.best.state_dict())
        return offsets


@torch.no_grad()
def score(pack: nn.Module, x: Features, parts: Sequence[Index]) -> list[Tensor]:
    """Each fold's logits ``(K, n, C)`` for its part of ``x``, from its ``K`` members of a pack."""
    longest, copies = max(map(len, parts)), pack.size // len(parts)
    index = np.tile([np.resize(part, longest) for part in parts], (copies, 1))
    like, size = next(pack.parameters()), chunk_rows(x)
    logits = torch.cat(
        [pack(take(x, index[:, i : i + size]).to(like)).float() for i in range(0, longest, size)], 1
    )
    if not logits.isfinite().all():
        raise ValueError("Training diverged: the logits are not finite. Lower lr, or scale x.")
    logits = logits.cpu().unflatten(0, (copies, len(parts)))
    return [logits[:, fold, : len(part)] for fold, part in enumerate(parts)]


def chunk_rows(x: Features) -> int:
    """How many rows of ``x`` to give all the members at once."""
    return int(np.clip(_CHUNK_CELLS // np.prod(x.shape[1:]), 16, _CHUNK_ROWS))


class _Judge:
    """The log loss of a pack's members on their held-out rows, pooled over the folds."""

    def __init__(self, fitting: Fitting, offsets: Tensor) -> None:
        self.rows, count = fitting.rows, len(fitting.held)
        thinned = [self.rows.thinned(h, _JUDGED_ROWS // count, fitting.seed) for h in fitting.held]
        self.parts = [part for part, _ in thinned]
        self.weights = torch.cat([weights for _, weights in thinned])
        self.labels = self.rows.y[np.concatenate(self.parts)]
        self.offsets = offsets.unflatten(0, (-1, count))[:, :, None].unbind(1)

    def logits(self, pack):
        scores = score(pack, self.rows.x, self.parts)
        return torch.cat([(z + o).mean(0) for z, o in zip(scores, self.offsets, strict=True)])

    def __call__(self, pack: nn.Module) -> float:
        losses = nn.functional.cross_entropy(self.logits(pack), self.labels, reduction="none")
        return float(losses.double() @ self.weights / self.weights.sum())


def _usable_folds(
    rows: Rows, count: int, groups: ArrayLike | None, times: ArrayLike | None, seed: int
) -> tuple[list[Index], list[Index]]:
    """Rows to train on and to hold out. A fold left with one class borrows another's pool."""
    for name, values in (("groups", groups), ("times", times)):
        if values is not None and np.shape(values) != (len(rows),):
            raise ValueError(
                f"{name} has shape {np.shape(values)} for {len(rows)} rows. Pass one a row."
            )
    used = np.flatnonzero(rows.weights.numpy())
    if rows.counts(used).count_nonzero() < 2:
        raise ValueError("y holds fewer than two classes with any weight. Pass rows of two.")
    groups, times = (None if v is None else np.asarray(v)[used] for v in (groups, times))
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
