"""What all ensembles share: folds, calibration and prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from torch import Tensor, nn

from imbtrain.checks import TensorLike, check_count
from imbtrain.decision import Calibrator
from imbtrain.ensembles.committee import Committee
from imbtrain.ensembles.fitting import Fitting
from imbtrain.ensembles.rows import Rows, as_features, chunk_rows, dense
from imbtrain.seeding import resolve_seed

EnsembleT = TypeVar("EnsembleT", bound="Ensemble")


class HeldOut(NamedTuple):
    """Calibrated probabilities for training rows, each from members that never saw that row."""

    rows: Tensor
    probs: Tensor


class Ensemble(nn.Module):
    """A model trained once for each of several folds, and calibrated on the rows each held out.

    Attributes:
        held_out: After :meth:`fit`, the held-out rows' indices and calibrated probabilities.
            They are not part of the saved state.
    """

    held_out: HeldOut

    def __init__(self, num_classes: int, folds: int, seed: int | None) -> None:
        super().__init__()
        self.calibrator = Calibrator(
            num_classes, segments=8 if num_classes == 2 else 1, inputs="logits"
        )
        self.num_classes = num_classes
        self.folds = check_count(folds, "folds", 2)
        self.seed = resolve_seed(seed)
        self.committees: Any = nn.ModuleList()

    def _add(self, pack: nn.Module) -> None:
        self.committees.append(Committee(pack, self.folds, self.num_classes))
        self.eval()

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
        # Weights from an earlier fit would have seen the rows that this one holds out.
        self.calibrator.prior.zero_()
        for committee in self.committees:
            committee.reset()
        held, home = torch.from_numpy(fitting.held_rows), self.calibrator.bias.device
        try:
            self.cpu()  # the Trainer chooses where members train, and all else runs here
            logits = self._fit(fitting)
            self.calibrator.fit(logits, rows.y[held], rows.weights[held])
            held, order = held.sort()
            self.held_out = HeldOut(held, self.calibrator(logits[order]))
        finally:
            self.to(home)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Calibrated log probabilities, ``(N, C)``."""
        if not self.calibrator.prior.any():
            raise ValueError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return torch.cat([self._log_probabilities(part) for part in x.split(chunk_rows(x))])

    @torch.no_grad()
    def predict_proba(self, x: TensorLike | csr_array) -> Tensor:
        """Calibrated probabilities ``(N, C)`` for any number of rows, dense or sparse.

        This puts the model in evaluation mode, the only one that it was calibrated in.
        """
        self.eval()
        features, like = as_features(x), self.calibrator.bias
        size = 16 * chunk_rows(features)
        starts = range(0, max(features.shape[0], 1), size)
        return torch.cat([self(dense(features[i : i + size]).to(like)).exp() for i in starts])

    def _log_probabilities(self, x: Tensor) -> Tensor:
        # Each fold is calibrated as it stands, so the mean of their probabilities keeps the true
        # rate. The mean of their logits would not.
        logits = self._fold_logits(x)
        probs = self.calibrator(logits.flatten(0, 1)).view_as(logits)
        return probs.mean(0).clamp_min(torch.finfo(probs.dtype).tiny).log()
