"""What all ensembles share: folds, calibration and prediction."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from torch import Tensor, nn

from imbtrain.checks import TensorLike, check_count
from imbtrain.decision import Calibrator
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.stage import Stage
from imbtrain.seeding import resolve_seed
from imbtrain.training.rows import Features, Rows, as_features, chunk_rows, dense

EnsembleT = TypeVar("EnsembleT", bound="Ensemble")

VALIDATION_OPTIONS = {
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_val_batches",
    "num_sanity_val_steps",
}
# From the keys of format 1. A user's own network lies deeper, under "stacked".
_RENAMED_KEYS = {
    r"^committees\.(\d+)\.": r"stages.\1.",
    r"^(stages\.\d+)\.pack\.": r"\1.members.",
    r"^(stages\.0\.members)\.ramps\.": r"\1.bins.",
    r"^(stages\.0\.members)\.ramped$": r"\1.binned",
}


class HeldOut(NamedTuple):
    """Calibrated probabilities for training rows, each from members that never saw that row.

    Attributes:
        rows: Their places among the training rows, ``(n,)``.
        probs: ``(n, C)``.

    Example:
        >>> HeldOut(torch.tensor([7]), torch.tensor([[0.9, 0.1]])).probs[:, 1]
        tensor([0.1000])
    """

    rows: Tensor
    probs: Tensor


class Ensemble(nn.Module):
    """A model trained once for each of several folds, and calibrated on the rows each held out.

    Args:
        num_classes: The number of classes.
        folds: How many times to train it.
        seed: By default a new one from torch's global generator.

    Attributes:
        held_out: After :meth:`fit`, the held-out rows' indices and calibrated probabilities.
            They are not part of the saved state.
        columns: The names of the columns, if it was fitted on a DataFrame.

    Example:
        >>> from imbtrain import Bagging
        >>> model = Bagging(lambda: nn.Linear(4, 2), 2, members=2, steps=20)
        >>> model.fit(torch.randn(60, 4), [1, 0, 0] * 20).predict_proba(torch.randn(3, 4)).shape
        torch.Size([3, 2])
    """

    held_out: HeldOut
    columns: list[str] | None = None

    def __init__(self, num_classes: int, folds: int, seed: int | None) -> None:
        super().__init__()
        self.calibrator = Calibrator(
            num_classes, segments=8 if num_classes == 2 else 1, inputs="logits"
        )
        self.num_classes = num_classes
        self.folds = check_count(folds, "folds", 2)
        self.seed = resolve_seed(seed)
        self.stages: Any = nn.ModuleList()

    def _add(self, members: nn.Module) -> None:
        self.stages.append(Stage(members, self.folds, self.num_classes))
        self.eval()

    def _fit(self, fit: CrossFit) -> Tensor:
        """Train the members. Returns the logits of ``fit.held_rows``, ``(n, C)``."""
        raise NotImplementedError

    @staticmethod
    def _check_width(x: Features, in_features: int) -> None:
        if x.shape[1:] != (in_features,):
            raise ValueError(
                f"x has rows of shape {tuple(x.shape[1:])}, but in_features={in_features}. "
                "Pass that many columns."
            )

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
            weights: How many real-life rows each row stands for, ``(N,)``.
            groups: Rows with the same value stay in one fold, ``(N,)``.
            times: Each fold trains only on rows earlier than those it holds out, ``(N,)``.
            trainer: Options for Lightning's ``Trainer``. By default it uses one device, and
                prints and writes nothing.
            checkpoints: A folder that lets the same call continue an interrupted fit.
        """
        unused = sorted(VALIDATION_OPTIONS & set(trainer or ()))
        if unused:
            raise ValueError(
                f"{type(self).__name__} stops on its own folds and has no validation loop, so "
                f"leave out trainer.{unused[0]}."
            )
        rows = Rows.checked(x, y, self.num_classes, weights, groups, times)
        folder = None if checkpoints is None else Path(checkpoints)
        fit = CrossFit(rows, self.folds, self.seed, trainer or {}, folder)
        self.columns = _column_names(x)
        self.eval()
        # Weights from an earlier fit would have seen the rows that this one holds out.
        self.calibrator.prior.zero_()
        for stage in self.stages:
            stage.reset()
        held, home = torch.from_numpy(fit.held_rows), self.calibrator.bias.device
        try:
            self.cpu()  # the Trainer chooses where members train, and all else runs here
            logits = self._fit(fit)
            self.calibrator.fit(logits, rows.y[held], rows.masses[held])
            held, order = held.sort()
            self.held_out = HeldOut(held, self.calibrator(logits[order]))
        finally:
            self.to(home)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Calibrated log probabilities, ``(N, C)``.

        Args:
            x: The rows, ``(N, ...)``.
        """
        if torch.compiler.is_compiling():
            return self._log_probabilities(x)
        if not self.calibrator.prior.any():
            raise ValueError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return torch.cat(self._in_parts(x))

    def _in_parts(self, x: Tensor) -> list[Tensor]:
        return [self._log_probabilities(part) for part in x.split(chunk_rows(x))]

    @torch.no_grad()
    def predict_proba(self, x: TensorLike | csr_array) -> Tensor:
        """Calibrated probabilities ``(N, C)`` for any number of rows, dense or sparse.

        This puts the model in evaluation mode, the only one that it was calibrated in.

        Args:
            x: The rows, ``(N, ...)``. A DataFrame must have the columns of the fit, in order.
        """
        self.eval()
        given = _column_names(x)
        if given and self.columns and given != self.columns:
            raise ValueError(
                f"x has the columns {given[:30]}, but the model was fitted on {self.columns[:30]}. "
                "Pass x[model.columns], or use ImbalancedClassifier, which goes by name."
            )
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

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self.columns:  # as bytes, so that the state is tensors only
            text = bytearray(json.dumps(self.columns), "ascii")
            state[prefix + "columns"] = torch.frombuffer(text, dtype=torch.uint8)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        names = state.pop(prefix + "columns", None)
        self.columns = None if names is None else json.loads(bytes(names.tolist()))
        for key in [key for key in state if key.startswith(prefix + "committees.")]:
            name = key.removeprefix(prefix)
            for old, new in _RENAMED_KEYS.items():
                name = re.sub(old, new, name)
            state[prefix + name] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *args)


def _column_names(x: object) -> list[str] | None:
    return list(map(str, x.columns)) if hasattr(x, "columns") else None
