"""Turn logits into true-to-life probabilities."""

from __future__ import annotations

from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from imbtrain.checks import (
    TensorLike,
    as_labels,
    as_logits,
    as_probabilities,
    as_tensor,
    check_choice,
    check_count,
    check_finite,
    refuse_probabilities,
)
from imbtrain.decision.base import FullPrecision
from imbtrain.devices import cpu_fallback, moved, moved_like
from imbtrain.docstrings import fill_args
from imbtrain.functional.calibration.monotone import BentLine, bend, fit_bent_line
from imbtrain.functional.calibration.temperature import fit_calibration
from imbtrain.functional.tensors.weights import as_amounts, as_shares, as_weights, widened

Inputs: TypeAlias = Literal["logits", "probabilities"] | None
_DECLARE = (
    'For probabilities, build the Calibrator with inputs="probabilities". If they are logits all '
    'the same, pass inputs="logits".'
)


class Calibrator(FullPrecision):
    """``softmax(logits / temperature + bias)``, with one bias a class.

    The biases undo what samplers and class weights did to the scores, and the temperature undoes
    over- or under-confidence. Until it is fitted it is a plain softmax.

    Args:
        num_classes: The number of classes (2 for a single logit) or, if multilabel, of labels.
        segments: Above 1, the log odds first pass through a rising line of this many straight
            pieces, which mends what one temperature cannot; try 8. It needs two classes,
            or ``multilabel``.
        multilabel: Calibrate each column as a binary problem of its own. Probabilities are then
            ``(N, L)``, and a prior is each label's positive rate.
        inputs: ``"probabilities"`` to calibrate those of another model, such as LightGBM's, in
            place of logits. They may be exactly 0 or 1. By default :meth:`fit` takes logits, and
            refuses values that look like probabilities; ``"logits"`` skips that check.

    Attributes:
        prior: The class shares that the probabilities hold for; zeros before a fit.

    Example:
        >>> logits = torch.tensor([0.0, 1.0, 2.0, 3.0, 2.5])
        >>> calibrator = Calibrator(2).fit(logits, [0, 0, 0, 0, 1])
        >>> calibrator(logits).mean(0)
        tensor([0.8000, 0.2000])
    """

    temperature: Tensor
    bias: Tensor
    prior: Tensor
    knots: Tensor
    slopes: Tensor
    floor: Tensor

    def __init__(
        self,
        num_classes: int,
        *,
        segments: int = 1,
        multilabel: bool = False,
        inputs: Inputs = None,
    ) -> None:
        super().__init__()
        check_choice(inputs, "inputs", ("logits", "probabilities", None))
        self.inputs = inputs
        if inputs == "probabilities":
            self.register_buffer("floor", torch.tensor(1e-7))  # keeps the logarithm of 0 finite
        self.num_classes = check_count(num_classes, "num_classes", 1 if multilabel else 2)
        self.multilabel = multilabel
        self.segments = check_count(segments, "segments")
        lines = (num_classes,) if multilabel else ()
        self.register_buffer("temperature", torch.ones(lines))
        self.register_buffer("bias", torch.zeros(num_classes))
        self.register_buffer("prior", torch.zeros(num_classes))
        if segments > 1:
            if num_classes > 2 and not multilabel:
                raise ValueError(
                    f"segments={segments} bends the log odds of two classes, not {num_classes}. "
                    "Leave it at 1."
                )
            self.register_buffer("knots", torch.zeros(*lines, segments - 1))
            self.register_buffer("slopes", torch.ones(*lines, segments))

    @classmethod
    def from_priors(
        cls,
        trained: TensorLike,
        prior: TensorLike,
        *,
        multilabel: bool = False,
        inputs: Inputs = None,
    ) -> Calibrator:
        """A calibrator that needs no validation data, only the two class mixes.

        It trusts the network to be calibrated for the mix that it saw. One that has memorised
        its rare rows is not, and is over-corrected: prefer :meth:`fit`.

        Args:
            trained: The class shares or counts of the training batches, ``(C,)``.
            prior: The real-life class shares or counts, ``(C,)``.
            multilabel: Both are the positive rate of each label instead, ``(L,)``.
            inputs: What it will be called on: ``"probabilities"``, or ``"logits"``. By default
                logits, and values that look like probabilities are refused.

        Example:
            >>> Calibrator.from_priors(trained=[1, 1], prior=[99, 1])(torch.zeros(1))
            tensor([[0.9900, 0.0100]])
        """
        seen = _as_rates(trained, "trained") if multilabel else as_shares(trained, "trained")
        if not seen.all():
            raise ValueError(f"trained={seen.tolist()} has an empty class. Count it as one row.")
        calibrator = cls(len(seen), multilabel=multilabel, inputs=inputs)
        calibrator._store(prior=seen)
        return calibrator.set_prior(prior)

    @cpu_fallback(nondeterministic=True)
    def fit(
        self,
        logits: TensorLike,
        labels: TensorLike,
        weights: TensorLike | None = None,
        prior: TensorLike | None = None,
    ) -> Calibrator:
        """Fit on rows that the network was not trained on, and return this calibrator.

        Args:
            logits: ``(N, C)``, or a single logit, ``(N,)``; or probabilities, if ``inputs`` says
                so.
            labels: Class indices ``(N,)``; if multilabel, 0 or 1 ``(N, L)``.
            weights: How many real-life rows each row stands for, ``(N,)``.
            prior: The real-life class shares or counts, ``(C,)``, if these rows have another mix.
                For two classes the positive rate will do.
        """
        given = as_tensor(logits, "logits").detach()
        if self.inputs == "probabilities":
            self._store(floor=_least_telling(self._as_probabilities(given)))
        scores = self._as_logits(given)
        check_finite(scores, "logits")
        if self.inputs is None:
            refuse_probabilities(
                given.reshape(len(given), -1) if len(given) else scores,
                _DECLARE,
                columns_apart=self.multilabel or given.numel() == len(given),
            )
        row_weights = as_weights(weights, scores)
        shares = None if prior is None else moved_like(self._as_prior(prior), row_weights)
        target = moved(as_tensor(labels, "labels"), scores.device)
        if self.multilabel:
            line = _fit_each_label(scores, target, row_weights, shares, self.segments)
            scale, bias, shares = line.scale, line.bias, line.rate
        else:
            target = as_labels(target, rows=len(scores), num_classes=self.num_classes)
            if self.segments == 1:
                scale, bias, shares = fit_calibration(scores, target, row_weights, shares)
            else:
                line = fit_bent_line(
                    scores.diff()[:, 0], target, row_weights, shares, self.segments
                )
                scale, bias = line.scale, as_logits(line.bias[None])[0]
                shares = torch.stack([1 - line.rate, line.rate])
        if self.segments > 1:
            self._store(knots=line.knots, slopes=line.slopes)
        self._store(temperature=1 / scale, bias=bias, prior=shares)
        return self

    def set_prior(self, prior: TensorLike) -> Calibrator:
        """Move to new class shares without a refit, and return this calibrator.

        This is exact if only the shares have changed, and not what each class looks like.

        Args:
            prior: The new class shares or counts, ``(C,)``. For two classes the positive rate will
                do.

        Example:
            >>> Calibrator.from_priors([1, 1], [99, 1]).set_prior(0.05)(torch.zeros(1))
            tensor([[0.9500, 0.0500]])
        """
        if not self.prior.any():
            raise ValueError("This Calibrator has no prior to move from. Call fit first.")
        new = moved_like(self._as_prior(prior), self.prior)
        if self.multilabel:
            shift = new.logit() - self.prior.logit()
        else:
            shift = new.clamp_min(1e-30).log() - self.prior.clamp_min(1e-30).log()
        self._store(bias=self.bias + shift, prior=new)
        return self

    @fill_args(fit)
    def forward(self, logits: TensorLike) -> Tensor:
        """Probabilities ``(N, C)``, in float32 or wider."""
        scores = self._as_logits(logits)
        # Only the plainest case, and only where looking stalls nothing.
        if self.inputs is None and scores.is_cpu and not (self.multilabel or is_compiling()):
            refuse_probabilities(scores, _DECLARE)
        if self.segments > 1:
            odds = scores if self.multilabel else scores.diff()
            odds = bend(odds, moved_like(self.knots, odds), moved_like(self.slopes, odds))
            scores = odds if self.multilabel else as_logits(odds)
        scores = scores / moved_like(self.temperature, scores) + moved_like(self.bias, scores)
        return scores.sigmoid() if self.multilabel else scores.softmax(1)

    def extra_repr(self) -> str:
        return f"{self.num_classes}, segments={self.segments}, multilabel={self.multilabel}"

    def _as_logits(self, logits: TensorLike) -> Tensor:
        given = as_tensor(logits, "logits")
        if self.inputs == "probabilities":
            logs = (self._as_probabilities(given) + moved_like(self.floor, widened(given))).log()
            given = logs.diff()[..., 0] if self.multilabel else logs
        scores = given if self.multilabel else as_logits(given)
        if scores.shape[1:] != (self.num_classes,):
            raise ValueError(
                f"logits has shape {tuple(given.shape)} but this Calibrator has "
                f"num_classes={self.num_classes}. Pass one column for each."
            )
        return widened(scores)

    def _as_probabilities(self, given: Tensor) -> Tensor:
        """``(N, C)`` or, if multilabel, ``(N, L, 2)``."""
        if self.multilabel:
            return as_probabilities(widened(given).flatten()).unflatten(0, given.shape)
        return widened(as_probabilities(given))

    def _as_prior(self, prior: TensorLike) -> Tensor:
        read = _as_rates if self.multilabel else as_shares
        return read(prior, "prior", self.num_classes)

    def _store(self, **buffers: Tensor) -> None:
        # Tensors made under inference mode could never be loaded into or differentiated through.
        with torch.inference_mode(False):
            for name, value in buffers.items():
                setattr(self, name, moved_like(value, getattr(self, name)).clone())


def _least_telling(probs: Tensor) -> Tensor:
    """What to count 0 as: half the smallest probabilities that the model tells apart from it."""
    positive = probs[probs > 0].sort().values
    return (
        (positive[len(positive) // 200] / 2).clamp(1e-30, 0.05)
        if len(positive)
        else probs.new_tensor(1e-7)
    )


def _as_rates(rates: TensorLike, name: str, labels: int | None = None) -> Tensor:
    values = as_amounts(rates, name)
    if values.shape != (labels or values.numel(),) or not ((values > 0) & (values < 1)).all():
        raise ValueError(f"{name}={values.tolist()} is not a rate between 0 and 1 for each label.")
    return values


def _fit_each_label(
    logits: Tensor, labels: Tensor, weights: Tensor, rates: Tensor | None, segments: int
) -> BentLine:
    if labels.shape != logits.shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)} and logits {tuple(logits.shape)}. "
            "Pass 0 or 1 for each logit."
        )
    fits = []
    for i in range(logits.shape[1]):
        prior = None if rates is None else as_shares(rates[i], "prior")
        target = as_labels(labels[:, i], num_classes=2)
        fits.append(fit_bent_line(logits[:, i], target, weights, prior, segments))
    return BentLine(*map(torch.stack, zip(*fits, strict=True)))
