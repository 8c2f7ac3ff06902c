"""Train one network until its validation loss stops falling, and keep its best weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from imbtrain.callbacks import DeferredReweighting, RefreshSampler
from imbtrain.callbacks.checkpoints import read_checkpoint
from imbtrain.samplers import HardNegativeSampler
from imbtrain.training.fit import fit, is_intact

MAX_STEPS = 30_000


class _Stopping(EarlyStopping):
    """Where class weights are deferred, the point at which training would stop turns them on."""

    def __init__(self, monitor: str, min_delta: float, patience: int, start: float | None) -> None:
        super().__init__(monitor, min_delta, patience, check_on_train_epoch_end=False)
        self.start, self.last_step = start, 0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.last_step or trainer.should_stop:
            return
        super().on_validation_end(trainer, pl_module)
        if trainer.should_stop and self.start:
            trainer.should_stop = False
            self.last_step = math.ceil(trainer.global_step / self.start)
            self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.last_step and not 0 < trainer.max_steps < self.last_step:
            trainer.fit_loop.epoch_loop.max_steps = self.last_step

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"last_step": self.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.last_step = state_dict["last_step"]


def fit_network(
    module: LightningModule,
    options: Mapping[str, Any],
    monitor: str,
    least_gain: float,
    patience: int | None,
    checkpoints: Path | None,
    **data: Any,
) -> Trainer:
    """Fit ``module`` on ``data``. With ``checkpoints``, a second call continues from there."""
    options, callbacks = dict(options), list(options["callbacks"])
    if options.keys().isdisjoint(("max_steps", "max_epochs")):
        options["max_steps"] = MAX_STEPS
    loader = (
        data["datamodule"].train_dataloader() if "datamodule" in data else data["train_dataloaders"]
    )
    sampler = getattr(loader, "sampler", None)
    mines = isinstance(getattr(sampler, "undersampler", sampler), HardNegativeSampler)
    if mines and not any(isinstance(callback, RefreshSampler) for callback in callbacks):
        callbacks.append(RefreshSampler())
    start = next((c.start for c in callbacks if isinstance(c, DeferredReweighting)), None)
    if patience is not None:
        callbacks.append(_Stopping(monitor, least_gain, patience, start))
    saving: dict[str, Any] = {"save_on_train_epoch_end": False, "enable_version_counter": False}
    with TemporaryDirectory() as scratch:
        best = ModelCheckpoint(checkpoints or scratch, "best", monitor, **saving)
        if not start:  # or the best weights could be from before the class weights
            callbacks.append(best)
        if checkpoints:
            callbacks.append(ModelCheckpoint(checkpoints, "latest", **saving))
            if not all(map(is_intact, saved := list(checkpoints.glob("*.ckpt")))):
                for file in saved:  # the latest refers to the best, so neither serves alone
                    file.unlink(missing_ok=True)
            data["ckpt_path"] = next(checkpoints.glob("latest.ckpt"), None)
        trainer = fit(module, options | {"callbacks": callbacks}, **data)
        if best.best_model_path and trainer.is_global_zero:
            module.load_state_dict(read_checkpoint(best.best_model_path)["state_dict"])
    return trainer
