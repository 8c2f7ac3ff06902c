"""Train a pack with Lightning, averaging its weights and stopping on held-out rows."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from imbtrain.devices import dense_if_needed
from imbtrain.ensembles.batches import Batches
from imbtrain.ensembles.recipe import Progress, Recipe
from imbtrain.seeding import derive_seed, forked_generators, seed_generators

_CHECK_GROWTH = 1.25  # checks grow further apart, so that they stay a small part of the work
_MEMORY = 6  # the average of the weights covers about the last 1 / _MEMORY of the steps
_DEFAULTS = {
    "devices": 1,
    "max_epochs": -1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class PackTraining(LightningModule):
    """Trains a copy of ``pack``, and keeps the best running average of its weights as ``best``.

    Args:
        pack: From ``(M, B, ...)`` to logits ``(M, B, C)``.
        batches: What each member trains on.
        recipe: How long and how fast.
        judge: From a pack to its loss on held-out rows.
        seed: Of dropout and other noise.
        checkpoint: The file that keeps the progress made, and from which to continue.
    """

    def __init__(
        self,
        pack: nn.Module,
        batches: Batches,
        recipe: Recipe,
        judge: Callable[[Any], float],
        seed: int,
        checkpoint: Path | None,
    ) -> None:
        super().__init__()
        self.live = copy.deepcopy(pack).train()
        self.averaged = copy.deepcopy(pack).requires_grad_(False).eval()
        self.best = copy.deepcopy(self.averaged)
        self.batches, self.recipe, self.judge = batches, recipe, judge
        self.seed, self.checkpoint = seed, checkpoint
        self.progress, self._steps_before, self._optimizer_state = Progress(), 0, None
        # Not Trainer's ckpt_path: with no validation loop, resuming adds a step to the last epoch.
        if checkpoint and checkpoint.exists():
            saved = torch.load(checkpoint, "cpu", weights_only=True)
            self.load_state_dict(saved["weights"])
            self.progress, batches.rounds = Progress(**saved["progress"]), saved["rounds"]
            self._steps_before = self.progress.checked_step
            self._optimizer_state = saved["optimizer"]

    @property
    def step(self) -> int:
        """Steps taken, counting those before an interruption."""
        return self._steps_before + self.global_step

    def run(self, options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Fit with a Trainer that has ``options``, and return the state of the best pack."""
        options = {**_DEFAULTS, "max_steps": self.recipe.steps or self.recipe.max_steps, **options}
        for limit, used in (("max_steps", self._steps_before), ("max_epochs", self.batches.rounds)):
            if (options[limit] or 0) > 0:
                options[limit] -= used
        if isinstance(options.get("callbacks"), list):  # Trainer adds its own to the list
            options["callbacks"] = list(options["callbacks"])
        if not self.progress.finished:
            with _quietly():
                trainer = Trainer(**options)
                with forked_generators(trainer.strategy.root_device):
                    trainer.fit(self)
        return self.best.state_dict()

    def on_fit_start(self) -> None:
        strategy = self.trainer.strategy
        if not strategy.reduce_boolean_decision(strategy.broadcast(self.seed) == self.seed):
            raise ValueError(
                "The processes have different seeds, so each would train on rows that another "
                "holds out. Pass seed, or call seed_everything before building the ensemble."
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(
            self.live.parameters(),
            self.recipe.lr,
            betas=(0.9, 0.95),
            weight_decay=self.recipe.weight_decay,
            # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
            fused=not self.trainer.gradient_clip_val,
        )
        if self._optimizer_state:
            optimizer.load_state_dict(self._optimizer_state)
        return optimizer

    def train_dataloader(self) -> Batches:
        return self.batches

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return dense_if_needed(batch[0], self.device), *batch[1:]

    def on_train_start(self) -> None:
        self._pairs = list(zip(self.averaged.parameters(), self.live.parameters(), strict=True))

    def on_train_epoch_start(self) -> None:
        seed_generators(derive_seed(self.seed, self.batches.rounds, self.global_rank), self.device)

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y, weights = batch
        # Classes come before rows, since a softmax over a short last axis is slow.
        logits = self.live(x).mT.contiguous()
        losses = nn.functional.cross_entropy(logits, y, reduction="none")
        # Summed over the members, so that each gets the gradient that it would get alone.
        return (losses * weights).sum() / y.shape[1]

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        share = _MEMORY / max(self.step + _MEMORY - 1, _MEMORY)
        for mean, value in self._pairs:
            mean.lerp_(value, share)

    def on_train_epoch_end(self) -> None:
        if self.step >= _CHECK_GROWTH * self.progress.checked_step:
            self._check()
            self.trainer.should_stop |= self.progress.finished
            self._save()

    def on_train_end(self) -> None:
        if self.step > self.progress.checked_step:
            self._check()
        self.progress.finished = True
        self._save()

    def _check(self) -> None:
        self.progress.checked_step = self.step
        for mean, value in zip(self.averaged.buffers(), self.live.buffers(), strict=True):
            mean.copy_(value)
        if self.recipe.steps or self.progress.record(self.step, self._held_out_loss()):
            self.best.load_state_dict(self.averaged.state_dict())

    def _held_out_loss(self) -> float:
        loss = self.trainer.strategy.broadcast(self.judge(self.averaged))
        for logger in self.loggers:
            logger.log_metrics({"held_out/loss": loss}, self.step)
        return loss

    def _save(self) -> None:
        if self.checkpoint:
            state = {
                "weights": self.state_dict(),
                "optimizer": self.trainer.optimizers[0].state_dict(),
                "progress": asdict(self.progress),
                "rounds": self.batches.rounds,
            }
            self.trainer.strategy.save_checkpoint(state, self.checkpoint)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back what each of an ensemble's Trainers would say about a set-up that is ours."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for text in ("in eval mode at the start", "the logging interval", "LeafSpec"):
                warnings.filterwarnings("ignore", f".*{text}")
            yield
    finally:
        logger.setLevel(level)
