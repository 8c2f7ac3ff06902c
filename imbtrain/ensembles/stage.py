"""Members that train together, spread over an ensemble's folds."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from imbtrain.decision import Calibrator
from imbtrain.devices import dense_if_needed
from imbtrain.ensembles.batches import MemberBatches, MemberDraws
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.schedule import Schedule
from imbtrain.training.rows import Features, Index, chunk_rows, take

_JUDGED_ROWS = 80_000  # of each class, over all folds, when deciding whether to stop
# For more classes than this, fitting a bias for each would take longer than the training.
_MANY_CLASSES, _SCALES = 100, (0.5, 0.6, 0.7, 0.85, 1.0, 1.2)


class Stage(nn.Module):
    """``K`` members for each of ``F`` folds, and the offsets that undo their sampling.

    Member ``m`` belongs to fold ``m % F``.
    """

    offsets: Tensor

    def __init__(self, members: Any, folds: int, num_classes: int) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("offsets", torch.zeros(members.size // folds, folds, 1, num_classes))
        self._untrained = copy.deepcopy(self.state_dict())

    def reset(self) -> None:
        """Go back to the weights that the members were built with."""
        self.load_state_dict(self._untrained)

    def fit(self, fit: CrossFit, draws: Sequence[MemberDraws], schedule: Schedule) -> Tensor:
        """Train each member on its draws. Returns the held-out rows' logits, ``(K, n, C)``."""
        from imbtrain.ensembles.training import MemberTraining  # predicting needs no Lightning

        batches = MemberBatches(fit.rows, draws, schedule.batch_size)
        self.offsets.copy_((fit.log_prior - batches.log_mix()).view_as(self.offsets))
        checkpoint = fit.checkpoint(
            repr((self, schedule)),
            *self.state_dict().values(),
            *(part for member in draws for part in (member.weights, repr(type(member.sampler)))),
        )
        held_out_loss = _HeldOutLoss(fit, self.offsets)
        training = MemberTraining(
            self.members, batches, schedule, held_out_loss, fit.next_seed(), checkpoint
        )
        self.members.load_state_dict(training.run(fit.trainer))
        return torch.cat(self.score(fit.rows.x, fit.held), 1)

    def forward(self, x: Tensor) -> Tensor:
        """Every member's logits, ``(K, F, N, C)``."""
        logits = self.members(x.expand(self.members.size, *x.shape))
        return logits.unflatten(0, self.offsets.shape[:2]) + self.offsets

    def score(self, x: Features, parts: Sequence[Index]) -> list[Tensor]:
        """Each fold's logits ``(K, n, C)`` for its own part of ``x``, on the CPU."""
        return _score(self.members, self.offsets, x, parts)


class _HeldOutLoss:
    """The members' log loss on held-out rows, pooled over the folds.

    It is measured after calibration: a network grows too sure of itself well before it stops
    learning to rank, and that does no harm.
    """

    def __init__(self, fit: CrossFit, offsets: Tensor) -> None:
        self.rows, self.offsets = fit.rows, offsets
        self.parts, weights = [], []
        limit = max(self.rows.class_limit(_JUDGED_ROWS) // len(fit.held), 1)
        for held in fit.held:
            places, own = self.rows.thinned(held, limit, fit.seed)
            self.parts.append(held[places])
            weights.append(own)
        self.labels, self.weights = self.rows.y[np.concatenate(self.parts)], torch.cat(weights)

    def __call__(self, members: nn.Module) -> float:
        logits = torch.cat(_score(members, self.offsets, self.rows.x, self.parts), 1).mean(0)
        if self.rows.num_classes > _MANY_CLASSES:
            return min(self._loss((scale * logits).softmax(1)) for scale in _SCALES)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the final calibration gives each warning once
            calibrator = Calibrator(self.rows.num_classes, inputs="logits")
            return self._loss(calibrator.fit(logits, self.labels, self.weights)(logits))

    def _loss(self, probs: Tensor) -> float:
        own = probs.gather(1, self.labels[:, None])[:, 0].double().clamp_min(1e-12)
        return -float(own.log() @ self.weights / self.weights.sum())


@torch.no_grad()
def _score(
    members: nn.Module, offsets: Tensor, x: Features, parts: Sequence[Index]
) -> list[Tensor]:
    longest, size, like = max(map(len, parts)), chunk_rows(x), next(members.parameters())
    index = np.tile([np.resize(part, longest) for part in parts], (len(offsets), 1))
    chunks = (take(x, index[:, start : start + size]) for start in range(0, longest, size))
    chunks = (dense_if_needed(chunk, like.device).to(like) for chunk in chunks)
    logits = torch.cat([members(chunk).float().cpu() for chunk in chunks], 1)
    if not logits.isfinite().all():
        raise ValueError("Training diverged: the logits are not finite. Lower lr, or scale x.")
    logits = logits.unflatten(0, offsets.shape[:2]) + offsets.cpu()
    return [logits[:, fold, : len(part)] for fold, part in enumerate(parts)]
