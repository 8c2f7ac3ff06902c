"""What all ensembles share: folds, calibration and prediction."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from torch import Tensor, nn

from imbtrain.checks import TensorLike, check_count
from imbtrain.decision import Calibrator
from imbtrain.ensembles.batches import Feed
from imbtrain.ensembles.fitting import Fitting, chunk_rows, score
from imbtrain.ensembles.rows import Features, Index, Rows, as_features, dense
from imbtrain.ensembles.training import Recipe
from imbtrain.seeding import resolve_seed

EnsembleT = TypeVar("EnsembleT", bound="Ensemble")


class HeldOut(NamedTuple):
    """Calibrated probabilities for training rows, each from members that never saw that row."""

    rows: Tensor
    probs: Tensor


class Committee(nn.Module):
    """A pack with ``K`` members for each fold, and the offsets that undo their sampling."""

    offsets: Tensor

    def __init__(self, pack: nn.Module, folds: int, num_classes: int) -> None:
        super().__init__()
        self.pack = pack
        self.register_buffer("offsets", torch.zeros(pack.size // folds, folds, 1, num_classes))

    def fit(self, fitting: Fitting, feeds: Sequence[Feed], recipe: Recipe) -> None:
        self.offsets.copy_(fitting.train(self.pack, feeds, recipe).view_as(self.offsets))

    def forward(self, x: Tensor) -> Tensor:
        """Every member's logits, ``(K, F, N, C)``."""
        logits = self.pack(x.expand(self.pack.size, *x.shape))
        return logits.unflatten(0, self.offsets.shape[:2]) + self.offsets

    def score(self, x: Features, parts: Sequence[Index]) -> list[Tensor]:
        """Each fold's logits ``(K, n, C)`` for its own part of ``x``."""
        offsets = self.offsets.cpu().unbind(1)
        return [z + o for z, o in zip(score(self.pack, x, parts), offsets, strict=True)]


class Ensemble(nn.Module):
    """A model trained once for each of several folds, and calibrated on the rows each held out.

    Attributes:
        held_out: After :meth:`fit`, the held-out rows' indices and calibrated probabilities.
            They are not part of the saved state.
    """

    held_out: HeldOut

    def __init__(self, num_classes: int, folds: int, seed: int | None) -> None:
        super().__init__()
        self.calibrator = Calibrator(num_classes)
        self.num_classes = num_classes
        self.folds = check_count(folds, "folds", 2)
        self.seed = resolve_seed(seed)

    def _fit(self, fitting: Fitting) -> Tensor:
        """Train the members. Returns the logits of ``fitting.held_rows``, ``(n, C)``."""
        raise NotImplementedError

    def _fold_logits(self, x: Tensor) -> Tensor:
        """Each fold's logits, ``(F, N, C)``."""
        raise NotImplementedError

    def fit(
        self: EnsembleT,
        x: TensorLike | csr_array,
        y: TensorLike,
        *,
        weights: TensorLike | None = None,
        groups: ArrayLike | None = None,
        times: ArrayLike | None = None,
        trainer: Mapping[str, Any] | None = None,
        checkpoints: str | Path | None = None,
    ) -> EnsembleT:
        """Train and calibrate, and return this model.

        Args:
            x: The rows, ``(N, ...)``. A sparse matrix is never made dense whole.
            y: Class indices, ``(N,)``.
            weights: How many real-life rows each row stands for.
            groups: Rows with the same value stay in one fold.
            times: Each fold trains only on rows earlier than those it holds out.
            trainer: Options for Lightning's ``Trainer``. By default it uses one device, and
                prints and writes nothing.
            checkpoints: A folder that lets the same call continue an interrupted fit.
        """
        rows = Rows.checked(x, y, weights, self.num_classes)
        folder = None if checkpoints is None else Path(checkpoints)
        fitting = Fitting(rows, self.folds, groups, times, self.seed, trainer or {}, folder)
        self.eval()
        held = torch.from_numpy(fitting.held_rows)
        logits = self._fit(fitting)
        self.calibrator.fit(logits, rows.y[held], rows.weights[held])
        held, order = held.sort()
        self.held_out = HeldOut(held, self.calibrator(logits[order]))
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Calibrated log probabilities, ``(N, C)``."""
        if not torch.compiler.is_compiling() and not self.calibrator.prior.any():
            raise ValueError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return torch.cat([self._log_probabilities(part) for part in x.split(chunk_rows(x))])

    @torch.no_grad()
    def predict_proba(self, x: TensorLike | csr_array) -> Tensor:
        """Calibrated probabilities ``(N, C)`` for any number of rows, dense or sparse."""
        features, like = as_features(x), self.calibrator.bias
        size = 16 * chunk_rows(features)
        starts = range(0, max(features.shape[0], 1), size)
        return torch.cat([self(dense(features[i : i + size]).to(like)).exp() for i in starts])

    def _log_probabilities(self, x: Tensor) -> Tensor:
        # Each fold is calibrated as it stands, so the mean of their probabilities keeps the true
        # rate. The mean of their logits would not.
        logits = self._fold_logits(x) / self.calibrator.temperature + self.calibrator.bias
        return logits.log_softmax(2).logsumexp(0) - math.log(self.folds)
