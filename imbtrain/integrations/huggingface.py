"""Hugging Face's ``Trainer``, with imbtrain's samplers, oversampling and calibration."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Sampler

from imbtrain.batches import batch_labels
from imbtrain.callbacks.calibrate import Calibrate, refuse_bent_scores
from imbtrain.callbacks.held_out import HeldOutPass
from imbtrain.callbacks.oversampling import EmbeddingOversampling
from imbtrain.embedding.attachment import Attachment
from imbtrain.patching import MethodPatch
from imbtrain.samplers.base import EpochSampler
from imbtrain.samplers.inference import evaluating

try:
    import accelerate  # noqa: F401  # without it, Trainer fails only when it is built
    import transformers
except ImportError as error:
    raise ImportError(f"{error}. Run: pip install 'imbtrain[huggingface]'") from error

CALIBRATOR_FILE, STATE_FILE = "calibrate.ckpt", "imbtrain.pt"


class Trainer(transformers.Trainer):
    """A ``transformers.Trainer`` with three more arguments. A loss goes in ``compute_loss_func``.

    Args:
        args: What ``transformers.Trainer`` takes by position: the model first.
        sampler: Draws the training rows, such as ``BalancedSampler(labels)``.
        oversampling: ``EmbeddingSMOTE()`` or one of its kin. Checkpoints hold its bank.
        calibrate: A ``Calibrate``, to fit on ``eval_dataset``. Evaluation then gives ``eval_ap``,
            ``eval_cost`` and ``eval_log_loss``. Checkpoints and ``save_model`` write
            ``calibrate.ckpt`` beside the weights, for ``Calibrate.from_checkpoint``.
        kwargs: What it takes by keyword, such as ``train_dataset``.

    Example:
        >>> from imbtrain import BalancedSampler
        >>> trainer = Trainer(  # doctest: +SKIP
        ...     model, train_dataset=train, eval_dataset=valid,
        ...     sampler=BalancedSampler(train["label"]), calibrate=Calibrate(),
        ... )
    """

    model: nn.Module

    def __init__(
        self,
        *args: Any,
        sampler: Sampler[int] | None = None,
        oversampling: EmbeddingOversampling | None = None,
        calibrate: Calibrate | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.sampler, self.oversampling, self.calibrate = sampler, oversampling, calibrate
        self._attachment: Attachment | None = None
        self._held_out: HeldOutPass | None = None
        self._calibrated_at: int | None = None
        self._check_sampler()
        self._check_oversampling()
        self._check_calibrate()
        self.add_callback(_LastRefit(self))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._calibrated_at = None
        if self.oversampling:
            self.oversampling.load_state_dict({})
        try:
            result = super().train(*args, **kwargs)
        finally:
            self._attachment = None
            if self.oversampling:
                self.oversampling.detach()
        self._calibrate_silently()  # the best checkpoint may have been loaded
        return result

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        self._calibrated_at = None
        if self.oversampling is None:
            return super().training_step(model, inputs, *args, **kwargs)
        attachment = self._attached(self.oversampling)
        attachment.start_step(batch_labels(inputs, self.oversampling.labels))

        def extended(compute_loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
            return attachment.extended(attachment.run(compute_loss, *args, **kwargs))

        with MethodPatch(self, "compute_loss", extended):
            loss = super().training_step(model, inputs, *args, **kwargs)
        attachment.end_step()
        return loss

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Only the trainer's own ``eval_dataset`` calibrates, and never a test set."""
        if self.calibrate and (eval_dataset is None or eval_dataset is self.eval_dataset):
            self._held_out = HeldOutPass(None, class_axis=self.calibrate.class_axis)
        try:
            return super().evaluate(eval_dataset, *args, **kwargs)
        finally:
            self._held_out = None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        if self.calibrate and self._held_out and output.metrics is not None:
            self._fit_calibrator()
            for name, value in self.calibrate.figures().items():
                output.metrics[f"{kwargs['metric_key_prefix']}_{name}"] = value
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        if self._held_out is None:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        loss, outputs, labels = super().prediction_step(model, inputs, False, *args, **kwargs)
        logits = outputs[0] if isinstance(outputs, tuple) else outputs
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
            raise ValueError(
                "calibrate= needs a tensor of logits and one of labels from each evaluation batch. "
                "Return the logits from the model, and set label_names=['labels']."
            )
        # The ranks' texts may differ in length, but not their classes in number.
        padded = [self.accelerator.pad_across_processes(t, 1, -100) for t in (logits, labels)]
        logits, gathered_labels = self.accelerator.gather_for_metrics(padded)
        self._held_out.add({"labels": gathered_labels}, logits, model)
        return (loss, None, None) if prediction_loss_only else (loss, outputs, labels)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        # First, since a push to the hub takes the whole folder.
        if self.calibrate:
            if self._calibrated_at != self.state.global_step:
                self._calibrate_silently()
            state = {"callbacks": {self.calibrate.state_key: self.calibrate.state_dict()}}
            self._write(state, output_dir or self.args.output_dir, CALIBRATOR_FILE)
        super().save_model(output_dir, *args, **kwargs)

    def _get_train_sampler(self, *args: Any) -> Any:
        return super()._get_train_sampler(*args) if self.sampler is None else self.sampler

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        state = {"oversampling": self.oversampling.saved(gather=True) if self.oversampling else {}}
        if isinstance(self.sampler, EpochSampler):
            # Trainer itself sets the epoch, and skips the batches that were trained on.
            state["sampler"] = self.sampler.state_dict() | {"epoch": 0, "position": 0}
        self._write(state, output_dir, STATE_FILE)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and Path(checkpoint, STATE_FILE).exists():
            state = torch.load(Path(checkpoint, STATE_FILE))
            if self.oversampling:
                self.oversampling.load_state_dict(state["oversampling"])
            if isinstance(self.sampler, EpochSampler) and "sampler" in state:
                self.sampler.load_state_dict(state["sampler"])

    def _write(self, state: Any, folder: Any, name: str) -> None:
        if self.args.should_save:
            Path(folder).mkdir(parents=True, exist_ok=True)
            torch.save(state, Path(folder, name))

    def _attached(self, oversampling: EmbeddingOversampling) -> Attachment:
        if self._attachment is None:
            model, losses = self.accelerator.unwrap_model(self.model), [self.compute_loss_func]
            self._attachment = oversampling.attach(model, lambda: [self.optimizer], losses)
        return self._attachment

    def _calibrate_silently(self) -> None:
        if self.calibrate:
            self._held_out = HeldOutPass(None, class_axis=self.calibrate.class_axis)
            try:
                with evaluating(self.model):
                    for inputs in self.get_eval_dataloader():
                        self.prediction_step(self.model, inputs, True)
                self._fit_calibrator()
            finally:
                self._held_out = None

    def _fit_calibrator(self) -> None:
        assert self.calibrate
        assert self._held_out
        self.calibrate.fit_to(self._held_out.gather(1), self.state.global_step)
        self._calibrated_at = self.state.global_step

    def _check_sampler(self) -> None:
        if self.sampler is not None and isinstance(self.train_dataset, IterableDataset):
            raise ValueError(
                "sampler= cannot pick rows from a stream. Wrap train_dataset in BalancedStream."
            )

    def _check_oversampling(self) -> None:
        if self.oversampling is None:
            return
        if not isinstance(self.oversampling, EmbeddingOversampling):
            raise TypeError(
                f"oversampling={self.oversampling!r}. Pass EmbeddingSMOTE() or its kin."
            )
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise ValueError(
                "oversampling= needs the whole head in each process, which FSDP, DeepSpeed and "
                "DataParallel do not give. Launch with torchrun for DDP, or use one GPU."
            )

    def _check_calibrate(self) -> None:
        if self.calibrate is None:
            return
        if not isinstance(self.calibrate, Calibrate):
            raise TypeError(f"calibrate={self.calibrate!r}. Pass Calibrate(), with any costs.")
        if self.eval_dataset is None or isinstance(self.eval_dataset, Mapping):
            raise ValueError("calibrate= needs validation data. Pass one set as eval_dataset.")
        if self.calibrate.reads_batches:
            raise ValueError(
                "Trainer calibrates the model's logits on its labels, and drops other columns. "
                "Give Calibrate only a CostMatrix, prior, segments or class_axis."
            )
        refuse_bent_scores(self.compute_loss_func)


class _LastRefit(transformers.TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Before the last evaluation and checkpoint."""
        if state.global_step >= state.max_steps and self.trainer._attachment:
            self.trainer._attachment.finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """After an early stop, unless other weights have replaced those that made the bank."""
        is_replaced = args.load_best_model_at_end and state.best_model_checkpoint
        if self.trainer._attachment and not is_replaced:
            self.trainer._attachment.finish()
