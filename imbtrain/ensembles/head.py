"""The default model for embeddings of text and images."""

from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from imbtrain.checks import check_count
from imbtrain.ensembles.base import Ensemble
from imbtrain.ensembles.blend import LogitBlend
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.schedule import Schedule
from imbtrain.ensembles.table.model import TableModel
from imbtrain.training.rows import Index, Rows, dense

# Each head's ridge, against the summed loss, and its multiple of a borrowed deviation.
_STRENGTHS = ((30.0, 1.0), (100.0, 2.0), (300.0, 1.0), (1000.0, 0.5))
_POWER = 0.5  # classes are drawn by the square roots of their sizes
_DEVIATIONS = 2048
_LR, _LEAST_STEPS, _MOST_STEPS, _PASSES = 0.1, 300, 1500, 4


class _Heads(nn.Module):
    """A linear head of each strength for each fold: from ``(M, B, D)`` to logits."""

    centre: Tensor
    scale: Tensor
    strengths: Tensor
    deviations: Tensor

    def __init__(self, folds: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.size, self.rows = len(_STRENGTHS) * folds, 1
        self.weight = nn.Parameter(torch.zeros(self.size, width, num_classes))
        self.bias = nn.Parameter(torch.zeros(self.size, 1, num_classes))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        strengths = torch.tensor(_STRENGTHS).repeat_interleave(folds, 0)
        self.register_buffer("strengths", strengths.T[..., None, None], persistent=False)
        self.register_buffer("deviations", torch.zeros(0), persistent=False)

    def prepare(self, fit: CrossFit) -> None:
        """Measure how rows lie around their class's mean, in each fold's own training rows."""
        found = [_deviations(fit.rows, pool, fit.next_seed()) for pool in fit.pools]
        centres, self.deviations = map(torch.stack, zip(*found, strict=True))
        self.centre.copy_(centres.mean(0))
        spread = self.deviations.square().mean().sqrt()
        # Rows may all lie on their classes' means.
        least = 0.05 * dense(fit.rows.x[:100]).std(0).mean() + 1e-12
        self.scale.copy_(spread.maximum(least))
        self.rows = len(fit.rows)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to_dense() - self.centre
        if self.training:
            donors = torch.randint(_DEVIATIONS, x.shape[1:2], device=x.device)
            spreads = self.strengths[1].unflatten(0, (len(_STRENGTHS), -1))
            x = x + (spreads * self.deviations.index_select(1, donors)).flatten(0, 1)
        return self.bias + x @ self.weight / (self.scale * x.shape[2] ** 0.5)

    def penalty(self) -> Tensor:
        squares = self.weight.square().sum((1, 2))
        return squares @ self.strengths[0].flatten() / (2 * self.weight.shape[1] * self.rows)


class EmbeddingHead(Ensemble):
    """Linear heads on frozen embeddings, blended as the held-out folds advise.

    Each head trains with a logit offset on synthetic rows: a real one, plus another row's deviation
    from its class's mean. A rare class so borrows the spread that its own few rows cannot show. The
    heads differ in how far those rows reach, and in the strength of their ridge.

    Args:
        in_features: The width of a row.
        num_classes: The number of classes.
        table_width: How many places at the start of a row are ordinary columns. A
            :class:`TableModel` learns from those, and joins the blend.
        folds: How many times to train each head.
        steps: Training steps. By default four passes, but 300 to 1,500 steps.
        batch_size: Rows a step for each head.
        seed: By default a new one from torch's global generator.

    Attributes:
        blend: Its ``weights`` are those of the heads, and then that of any table model.

    Example:
        >>> model = EmbeddingHead(16, 2, steps=20).fit(torch.randn(60, 16), [1, 0, 0] * 20)
        >>> model.predict_proba(torch.randn(3, 16)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        table_width: int = 0,
        folds: int = 5,
        steps: int | None = None,
        batch_size: int = 256,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, folds, seed)
        self.in_features = check_count(in_features, "in_features")
        self.table_width = check_count(table_width, "table_width", 0)
        width = check_count(in_features - table_width, "in_features - table_width")
        self.schedule = Schedule(steps, batch_size, _LR, weight_decay=0)
        self.table = None
        if table_width:
            self.table = TableModel(
                table_width, num_classes, folds=folds, steps=steps, seed=self.seed
            )
        self.blend = LogitBlend(len(_STRENGTHS) + bool(table_width))
        self._add(_Heads(folds, width, num_classes))

    def _fit(self, fit: CrossFit) -> Tensor:
        self._check_width(fit.rows.x, self.in_features)
        heads, own = self.stages[0], _narrowed(fit, slice(self.table_width, None))
        heads.members.prepare(own)
        passes = _PASSES * len(own.rows) // self.schedule.batch_size
        steps = self.schedule.steps or min(max(passes, _LEAST_STEPS), _MOST_STEPS)
        draws = [own.balanced_draws(pool, _POWER) for _ in _STRENGTHS for pool in own.pools]
        logits = [*heads.fit(own, draws, replace(self.schedule, steps=steps))]
        heads.members.deviations = torch.zeros(0)
        if self.table is not None:
            self.table.stages[0].reset()
            logits.append(self.table._fit(_narrowed(fit, slice(self.table_width))))
        return self.blend.fit(torch.stack(logits), fit)

    def _fold_logits(self, x: Tensor) -> Tensor:
        self._check_width(x, self.in_features)
        logits = self.stages[0](x[:, self.table_width :])
        if self.table is not None:
            logits = torch.cat([logits, self.table._fold_logits(x[:, : self.table_width])[None]])
        return self.blend(logits)


def _narrowed(fit: CrossFit, places: slice) -> CrossFit:
    """The same folds, with only some places of each row."""
    narrow, x = copy(fit), fit.rows.x
    narrow.rows = replace(fit.rows, x=x if places == slice(0, None) else x[:, places])
    return narrow


def _deviations(rows: Rows, pool: Index, seed: int) -> tuple[Tensor, Tensor]:
    """The mean of the classes' means, and a sample of rows less their own class's."""
    kept = pool[rows.thinned(pool, max(2 * _DEVIATIONS // rows.num_classes, 20), seed)[0]]
    x, y, counts = dense(rows.x[kept]), rows.y[kept], rows.counts(kept)
    means = (
        x.new_zeros(rows.num_classes, x.shape[1]).index_add_(0, y, x) / counts.clamp_min(1)[:, None]
    )
    picks = np.resize(np.random.default_rng(seed).permutation(len(x)), _DEVIATIONS)
    return means[counts > 0].mean(0), x[picks] - means[y[picks]]
