"""A pack of members spread over an ensemble's folds: how it is trained, judged and read."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from imbtrain.decision import Calibrator
from imbtrain.devices import dense_if_needed
from imbtrain.ensembles.batches import Batches, Feed
from imbtrain.ensembles.fitting import Fitting
from imbtrain.ensembles.recipe import Recipe
from imbtrain.ensembles.rows import Features, Index, chunk_rows, take

_JUDGED_ROWS = 200_000  # of each class, over all folds, when deciding whether to stop


class Committee(nn.Module):
    """A pack with ``K`` members for each of ``F`` folds, and the offsets that undo their sampling.

    Member ``m`` belongs to fold ``m % F``.
    """

    offsets: Tensor

    def __init__(self, pack: Any, folds: int, num_classes: int) -> None:
        super().__init__()
        self.pack = pack
        self.register_buffer("offsets", torch.zeros(pack.size // folds, folds, 1, num_classes))
        self._untrained = copy.deepcopy(self.state_dict())

    def reset(self) -> None:
        """Go back to the weights that the members were built with."""
        self.load_state_dict(self._untrained)

    def fit(self, fitting: Fitting, feeds: Sequence[Feed], recipe: Recipe) -> Tensor:
        """Train each member on its feed. Returns the logits of the held-out rows, ``(K, n, C)``."""
        from imbtrain.ensembles.training import PackTraining  # predicting needs no Lightning

        batches = Batches(fitting.rows, feeds, recipe.batch_size)
        self.offsets.copy_((fitting.log_prior - batches.log_mix()).view_as(self.offsets))
        checkpoint = fitting.checkpoint(
            repr((self, recipe)),
            *self.state_dict().values(),
            *(part for feed in feeds for part in (feed.weights, repr(type(feed.sampler)))),
        )
        judge = _Judge(fitting, self.offsets)
        training = PackTraining(self.pack, batches, recipe, judge, fitting.next_seed(), checkpoint)
        self.pack.load_state_dict(training.run(fitting.trainer))
        return torch.cat(self.score(fitting.rows.x, fitting.held), 1)

    def forward(self, x: Tensor) -> Tensor:
        """Every member's logits, ``(K, F, N, C)``."""
        logits = self.pack(x.expand(self.pack.size, *x.shape))
        return logits.unflatten(0, self.offsets.shape[:2]) + self.offsets

    def score(self, x: Features, parts: Sequence[Index]) -> list[Tensor]:
        """Each fold's logits ``(K, n, C)`` for its own part of ``x``, on the CPU."""
        return _score(self.pack, self.offsets, x, parts)


class _Judge:
    """A pack's log loss on held-out rows, pooled over the folds.

    It is measured after calibration: a network grows too sure of itself well before it stops
    learning to rank, and that does no harm.
    """

    def __init__(self, fitting: Fitting, offsets: Tensor) -> None:
        self.rows, self.offsets = fitting.rows, offsets
        self.parts, weights = [], []
        for held in fitting.held:
            places, own = self.rows.thinned(held, _JUDGED_ROWS // len(fitting.held), fitting.seed)
            self.parts.append(held[places])
            weights.append(own)
        self.labels, self.weights = self.rows.y[np.concatenate(self.parts)], torch.cat(weights)

    def __call__(self, pack: nn.Module) -> float:
        logits = torch.cat(_score(pack, self.offsets, self.rows.x, self.parts), 1).mean(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the final calibration gives each warning once
            calibrator = Calibrator(self.rows.num_classes, inputs="logits")
            probs = calibrator.fit(logits, self.labels, self.weights)(logits)
        own = probs.gather(1, self.labels[:, None])[:, 0].double().clamp_min(1e-12)
        return -float(own.log() @ self.weights / self.weights.sum())


@torch.no_grad()
def _score(pack: nn.Module, offsets: Tensor, x: Features, parts: Sequence[Index]) -> list[Tensor]:
    longest, size, like = max(map(len, parts)), chunk_rows(x), next(pack.parameters())
    index = np.tile([np.resize(part, longest) for part in parts], (len(offsets), 1))
    chunks = (take(x, index[:, start : start + size]) for start in range(0, longest, size))
    chunks = (dense_if_needed(chunk, like.device).to(like) for chunk in chunks)
    logits = torch.cat([pack(chunk).float().cpu() for chunk in chunks], 1)
    if not logits.isfinite().all():
        raise ValueError("Training diverged: the logits are not finite. Lower lr, or scale x.")
    logits = logits.unflatten(0, offsets.shape[:2]) + offsets.cpu()
    return [logits[:, fold, : len(part)] for fold, part in enumerate(parts)]
