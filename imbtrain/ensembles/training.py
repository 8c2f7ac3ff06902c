"""Train stacked members with Lightning, averaging their weights and stopping on held-out rows."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from imbtrain.batches import WeightedBatch
from imbtrain.devices import dense_if_needed
from imbtrain.ensembles.batches import MemberBatches
from imbtrain.ensembles.schedule import LossHistory, Schedule
from imbtrain.seeding import derive_seed, seed_generators
from imbtrain.training.fit import fit, is_intact

_CHECK_GROWTH = 1.25  # checks grow further apart, so that they stay a small part of the work
_SHORT_AXIS = 16  # a softmax over a shorter last axis is slow, so the classes go first
_MEMORY = 6  # the average of the weights covers about the last 1 / _MEMORY of the steps


class MemberTraining(LightningModule):
    """Trains a copy of ``members``, and keeps the best running average of its weights as ``best``.

    Args:
        members: From ``(M, B, ...)`` to logits ``(M, B, C)``. Its ``penalty()``, if it has one,
            is added to the loss.
        batches: What each member trains on.
        schedule: How long and how fast.
        held_out_loss: From the members to their loss on held-out rows.
        seed: Of dropout and other noise.
        checkpoint: The file that keeps the progress made, and from which to continue.
    """

    def __init__(
        self,
        members: nn.Module,
        batches: MemberBatches,
        schedule: Schedule,
        held_out_loss: Callable[[Any], float],
        seed: int,
        checkpoint: Path | None,
    ) -> None:
        super().__init__()
        self.live = copy.deepcopy(members).train()
        self.averaged = copy.deepcopy(members).requires_grad_(False).eval()
        self.best = copy.deepcopy(self.averaged)
        self.batches, self.schedule, self.held_out_loss = batches, schedule, held_out_loss
        self.seed, self.checkpoint = seed, checkpoint
        self.progress, self._steps_before, self._optimizer_state = LossHistory(), 0, None
        # Not Trainer's ckpt_path: with no validation loop, resuming adds a step to the last epoch.
        if checkpoint and is_intact(checkpoint):
            saved = torch.load(checkpoint, "cpu", weights_only=True)
            self.load_state_dict(saved["weights"])
            self.progress, batches.rounds = LossHistory(**saved["progress"]), saved["rounds"]
            self._steps_before = self.progress.checked_step
            self._optimizer_state = saved["optimizer"]

    @property
    def step(self) -> int:
        """Steps taken, counting those before an interruption."""
        return self._steps_before + self.global_step

    def run(self, options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Fit with a Trainer that has ``options``, and return the state of the best members."""
        options = {"max_steps": self.schedule.steps or self.schedule.max_steps, **options}
        for limit, used in (("max_steps", self._steps_before), ("max_epochs", self.batches.rounds)):
            if (options.get(limit) or 0) > 0:
                options[limit] -= used
        if not self.progress.finished:
            fit(self, options)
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
            self.schedule.lr,
            betas=(0.9, 0.95),
            weight_decay=self.schedule.weight_decay,
            # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
            fused=not self.trainer.gradient_clip_val,
        )
        if self._optimizer_state:
            optimizer.load_state_dict(self._optimizer_state)
        return optimizer

    def train_dataloader(self) -> MemberBatches:
        return self.batches

    def on_before_batch_transfer(self, batch: WeightedBatch, dataloader_idx: int) -> Any:
        return batch._replace(x=dense_if_needed(batch.x, self.device))

    def on_train_start(self) -> None:
        self._pairs = list(zip(self.averaged.parameters(), self.live.parameters(), strict=True))

    def on_train_epoch_start(self) -> None:
        seed_generators(derive_seed(self.seed, self.batches.rounds, self.global_rank), self.device)

    def training_step(self, batch: WeightedBatch, batch_idx: int) -> Tensor:
        x, y, weights = batch
        logits = self.live(x)
        if logits.shape[2] < _SHORT_AXIS:
            losses = cross_entropy(logits.mT.contiguous(), y, reduction="none")
        else:
            losses = cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none").view_as(y)
        # Summed over the members, so that each gets the gradient that it would get alone.
        loss = (losses * weights).sum() / y.shape[1]
        penalty = getattr(self.live, "penalty", None)
        return loss + penalty() if penalty else loss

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
        if self.schedule.steps or self.progress.record(self.step, self._held_out_loss()):
            self.best.load_state_dict(self.averaged.state_dict())

    def _held_out_loss(self) -> float:
        loss = self.trainer.strategy.broadcast(self.held_out_loss(self.averaged))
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
