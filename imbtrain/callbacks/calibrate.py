"""Keep a calibrator fitted to the weights that a Trainer is training."""

import warnings
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from imbtrain.batches import LabelSource, batch_labels, weight_source
from imbtrain.callbacks.base import Callback
from imbtrain.callbacks.checkpoints import read_checkpoint
from imbtrain.callbacks.held_out import HeldOutPass, Scores
from imbtrain.callbacks.logit_tap import LogitTap
from imbtrain.callbacks.model_weights import averaged_weights, weights_checksum
from imbtrain.callbacks.validation_mix import check_real_life_mix
from imbtrain.checks import TensorLike, check_class_order, refuse_probabilities
from imbtrain.costs import CostMatrix, check_shared_costs
from imbtrain.decision import Calibrator, MinExpectedCost
from imbtrain.docstrings import fill_args
from imbtrain.functional.metrics import average_precision, mean_cost
from imbtrain.launchers import build_validation_loaders, transferred
from imbtrain.losses import Loss
from imbtrain.patching import MethodPatch


class Calibrate(Callback):
    """Fit a :class:`Calibrator` at each validation of a ``fit``, and decide by cost with it.

    It logs ``val/ap``, ``val/cost`` and the calibrated ``val/log_loss``. When a checkpoint is saved
    or the fit ends between two validations, it makes a silent pass over the validation data, so
    that the calibrator always belongs to the weights beside it.

    Args:
        head: The submodule whose output is the logits. By default the output ``nn.Linear``.
        costs: The costs, or a function from a batch to its rows' costs. By default an error
            costs the inverse of its class's share.
        prior: The real-life class shares, ``(C,)``, if the validation data has another mix. For two
            classes the positive rate will do.
        labels: Where a batch holds its labels: a key, a position or a function.
        weights: Likewise, where it says how many real-life rows each row stands for.
        segments: For two classes, more than 1 lets the :class:`Calibrator` bend.
        dataloader_idx: Which validation loader to use, if there are several.
        class_axis: Of logits with more than two axes. By default the last after an
            ``nn.Linear``, and the second after a convolution.

    Attributes:
        held_out: The validation rows that the calibrator was last fitted on in this process.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = Calibrate(costs=CostMatrix.binary(fp=1, fn=20))
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    without_trainer = "fit a Calibrator on the validation logits"
    held_out: Scores | None
    _calibrator: Calibrator | None
    _checksum: int | None

    def __init__(
        self,
        head: str | None = None,
        costs: CostMatrix | Callable[[Any], CostMatrix] | None = None,
        prior: list[float] | float | Tensor | None = None,
        *,
        labels: LabelSource = None,
        weights: LabelSource = None,
        segments: int = 1,
        dataloader_idx: int | None = None,
        class_axis: int | None = None,
    ) -> None:
        check_class_order(prior, "prior")
        self.class_axis = class_axis
        self.head, self.prior, self.dataloader_idx = head, prior, dataloader_idx
        self.labels, self.weights, self.segments = labels, weights, segments
        self._batch_costs = costs if callable(costs) else None
        self._costs_vary = callable(costs)
        self._shared_costs = None
        if not (costs is None or callable(costs)):
            self._shared_costs = check_shared_costs(costs, "Calibrate")
        self._tap: LogitTap | None = None
        self._pass: HeldOutPass | None = None
        self._loss_watch: RemovableHandle | None = None
        self._step_patch: MethodPatch | None = None
        self._trained = self._is_refitting = False
        self._forget()

    @classmethod
    def from_checkpoint(cls, path: str | PathLike[str]) -> "Calibrate":
        """The calibrator and costs that a Lightning checkpoint holds.

        Args:
            path: A file, an fsspec URL, or the folder of a sharded checkpoint.

        Example:
            >>> Calibrate.from_checkpoint("best.ckpt").decide(torch.zeros(1, 2))  # doctest: +SKIP
        """
        checkpoint = read_checkpoint(path)
        state = checkpoint.get("callbacks", {}).get(cls().state_key)
        if not state:
            raise ValueError(
                f"{path} holds no calibrator. Save it from a Trainer that has the Calibrate "
                "callback, without weights_only."
            )
        calibrate = cls(costs=state["costs"] and CostMatrix(**state["costs"]))
        calibrate._costs_vary = state["costs_vary"]
        calibrate.load_state_dict(state)
        return calibrate

    @property
    def calibrator(self) -> Calibrator:
        """The module from logits to probabilities."""
        if self._calibrator is None:
            raise ValueError(
                "Calibrate has no calibrator for these weights. Finish a trainer.fit with it or, "
                "if that ran in other processes, use Calibrate.from_checkpoint(path). "
                "Checkpoints saved with weights_only hold none."
            )
        return self._calibrator

    @property
    def costs(self) -> CostMatrix | None:
        """The costs that :meth:`decide` uses by default; None if they differ row by row."""
        if self._costs_vary:
            return None
        return self._shared_costs or CostMatrix.balanced(self.calibrator.prior)

    def probabilities(self, logits: TensorLike) -> Tensor:
        """True-to-life class probabilities, ``(N, C)``.

        Args:
            logits: The head's output, ``(N, C)``, or a single logit, ``(N,)``.

        Example:
            >>> calibrate = Calibrate()  # a Trainer would fit it
            >>> labels = torch.tensor([0, 0, 0, 0, 1])
            >>> calibrate.fit_to(Scores(torch.zeros(5, 2), labels, None, None), step=0)
            >>> calibrate.probabilities(torch.zeros(1, 2))
            tensor([[0.8000, 0.2000]])
        """
        return self.calibrator(logits)

    @fill_args(probabilities)
    def decide(self, logits: TensorLike, costs: CostMatrix | None = None) -> Tensor:
        """The cheapest action for each row, ``(N,)``.

        Args:
            costs: In place of the callback's. Costs that differ row by row must be passed here.

        Example:
            >>> calibrate = Calibrate(costs=CostMatrix.binary(fp=1, fn=9))  # a Trainer would fit it
            >>> labels = torch.tensor([0, 0, 0, 0, 1])
            >>> calibrate.fit_to(Scores(torch.zeros(5, 2), labels, None, None), step=0)
            >>> calibrate.decide(torch.zeros(1, 2))  # a 20% risk is enough to act on
            tensor([1])
        """
        probs = self.probabilities(logits)
        if costs is None and self._costs_vary:
            raise ValueError("The costs differ row by row. Pass decide(logits, costs=...).")
        return MinExpectedCost()(probs, self.costs if costs is None else costs)

    def state_dict(self) -> dict[str, Any]:
        if self._calibrator is None or not self._is_current:
            return {}
        return {
            "calibrator": dict(self._calibrator.state_dict()),
            "costs": self._shared_costs and self._shared_costs.state_dict(),
            "segments": self._calibrator.segments,
            "costs_vary": self._costs_vary,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._forget()
        classes = len(state_dict["calibrator"]["prior"])
        self._calibrator = Calibrator(classes, segments=state_dict["segments"])
        self._calibrator.load_state_dict(state_dict["calibrator"])
        self._is_current = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A Trainer that has finished trains no further, so it would fit no new calibrator.
        if stage == "fit" and trainer.global_step == 0:
            self._forget()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if any(getattr(saver, "save_weights_only", False) for saver in trainer.callbacks):
            warnings.warn(
                "With save_weights_only=True, checkpoints will not hold the calibrator.",
                stacklevel=1,
            )
        self._tap = LogitTap(pl_module, self.head)
        self._trained = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        build_validation_loaders(trainer)
        index = self.dataloader_idx or 0
        is_stated = (
            self.prior is not None or weight_source(self.weights, trainer.datamodule) is not None
        )
        check_real_life_mix(
            self._loader(trainer),
            None
            if is_stated
            else lambda b: batch_labels(transferred(trainer, b, index), self.labels),
        )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        self._is_current = False
        if not self._trained:
            self._unhook()  # a module that skips a batch also skips on_train_batch_end
            # A global hook, since the loss need not be a submodule.
            self._loss_watch = register_module_forward_hook(refuse_bent_scores)
            if self._tap and self._tap.name is None:
                self._step_patch = MethodPatch(
                    pl_module, "training_step", self._tap.find_head
                ).apply()

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if self._loss_watch:
            self._unhook()
            self._trained = True

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._tap and not trainer.sanity_checking:
            self._unhook()
            self._pass = self._new_pass(trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._tap and self._pass and dataloader_idx == (self.dataloader_idx or 0):
            if batch_idx == 0:
                self._checksum = weights_checksum(pl_module)
            self._step_patch = MethodPatch(pl_module, "validation_step", self._validate).apply()

    def _validate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_refitting or self._tap is None:
            return step(*args, **kwargs)
        output, self._logits = self._tap.listen(partial(step, *args, **kwargs))
        return output

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._tap and self._pass and self._step_patch:
            self._unhook()
            self._pass.add(batch, self._logits, self._tap.head)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._pass:
            held_out, self._pass = self._pass, None
            self.fit_to(held_out.gather(trainer.world_size), trainer.global_step)
            pl_module.log_dict({f"val/{k}": v for k, v in self.figures().items()}, sync_dist=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._tap and self._trained and not (self._is_current or self._is_refitting):
            self._refit(trainer, pl_module)
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        changed = self._checksum != weights_checksum(pl_module) or self._calibrator is None
        if trainer.strategy.reduce_boolean_decision(changed, all=False):
            self._refit(trainer, pl_module)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # A later callback, such as weight averaging, may have swapped the weights since.
        if self._checksum is not None:
            self.on_train_end(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """Drop the calibrator if ``ckpt_path`` brought other weights and none to go with them."""
        if self._tap or trainer.ckpt_path is None or self._calibrator is None:
            return
        checksum = weights_checksum(pl_module)
        if self._checksum in (None, checksum):  # None: it has just been loaded
            self._checksum = checksum
        else:
            self._forget()

    on_validation_start = on_predict_start = on_test_start

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unhook()
        self._tap = self._pass = None
        if not self._is_current:  # the fit broke off between two validations
            self._forget()

    def _unhook(self) -> None:
        for hook in (self._step_patch, self._loss_watch):
            if hook:
                hook.remove()
        self._step_patch = self._loss_watch = None

    def _forget(self) -> None:
        self._calibrator = self._checksum = self.held_out = None
        self._is_current = False

    def _loader(self, trainer: Any) -> Any:
        if trainer.val_dataloaders is None:
            raise ValueError(
                "Calibrate needs validation data. Give the module a validation_step that runs "
                "the model, pass a validation loader, and keep limit_val_batches above 0."
            )
        loaders = CombinedLoader(trainer.val_dataloaders).flattened
        index = 0 if self.dataloader_idx is None and len(loaders) == 1 else self.dataloader_idx
        if index is None or not 0 <= index < len(loaders):
            raise ValueError(
                f"There are {len(loaders)} validation loaders and dataloader_idx={index}. "
                "Pass the position of the one to calibrate on."
            )
        return loaders[index]

    def _new_pass(self, trainer: Any) -> HeldOutPass:
        weights = weight_source(self.weights, trainer.datamodule)
        loader = self._loader(trainer)
        return HeldOutPass(loader, self.labels, self._batch_costs, weights, self.class_axis)

    def _refit(self, trainer: Any, pl_module: nn.Module) -> None:
        assert self._tap
        held_out, index = self._new_pass(trainer), self.dataloader_idx or 0
        counts = trainer.num_val_batches
        limit = None if counts[index] == torch.inf else counts[index]
        self._is_refitting = True  # the replayed step may save a checkpoint too
        try:
            with averaged_weights(trainer, pl_module):
                self._tap.replay(trainer, held_out, limit, index if len(counts) > 1 else None)
                self._checksum = weights_checksum(pl_module)
        finally:
            self._is_refitting = False
        self.fit_to(held_out.gather(trainer.world_size), trainer.global_step)

    @property
    def reads_batches(self) -> bool:
        """Whether it needs more of a validation step than the model's logits and labels."""
        sources = self.head, self.labels, self.weights, self._batch_costs, self.dataloader_idx
        return any(source is not None for source in sources)

    def fit_to(self, scores: Scores, step: int) -> None:
        """Fit the calibrator to validation rows that have been scored.

        Args:
            scores: Their logits ``(N, C)``, labels ``(N,)``, and costs and weights or None.
            step: The training step of the weights that scored them, for error messages.

        Example:
            >>> calibrate = Calibrate()
            >>> labels = torch.tensor([0, 0, 0, 0, 1])
            >>> calibrate.fit_to(Scores(torch.zeros(5, 2), labels, None, None), step=0)
            >>> calibrate.calibrator.prior
            tensor([0.8000, 0.2000])
        """
        self.held_out = scores
        if not scores.logits.isfinite().all():
            raise ValueError(
                f"The validation logits at step {step} hold NaN or infinity, so "
                "they cannot be calibrated. Check the inputs for gaps; if training has diverged, "
                "lower the learning rate or raise the precision."
            )
        refuse_probabilities(scores.logits, "Pass head= with the submodule before the softmax.")
        calibrator = Calibrator(scores.logits.shape[1], segments=self.segments, inputs="logits")
        self._calibrator = calibrator.fit(scores.logits, scores.labels, scores.weights, self.prior)
        self._is_current = True

    def figures(self) -> dict[str, float]:
        """The ``ap``, ``cost`` and ``log_loss`` of the rows in ``held_out``."""
        assert self.held_out
        logits, labels, costs, weights = self.held_out
        if self.prior is not None:
            prior = self.calibrator.prior
            shift = (prior / labels.bincount(weights, len(prior)))[labels]
            weights = shift if weights is None else shift * weights
        costs = costs or self.costs
        assert costs
        probs = self.calibrator(logits.double())
        surprise = -probs.gather(1, labels[:, None])[:, 0].clamp_min(1e-30).log()
        return {
            "ap": float(average_precision(probs, labels, weights)),
            "cost": float(mean_cost(MinExpectedCost()(probs, costs), labels, costs, weights)),
            "log_loss": float(np.average(surprise, weights=weights)),
        }


def refuse_bent_scores(module: Any, *_: Any) -> None:
    if isinstance(module, Loss) and not module.calibratable:
        raise ValueError(
            f"{type(module).__name__} builds the costs into the scores in a way that calibration "
            "cannot undo, so Calibrate would apply them twice. Either remove Calibrate and decide "
            "by argmax, or train with cross-entropy and give the costs to Calibrate alone."
        )
