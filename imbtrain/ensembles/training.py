"""Train a pack with Lightning, averaging its weights and stopping on held-out rows."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from imbtrain.checks import check_count
from imbtrain.ensembles.batches import ROUND, Batches
from imbtrain.seeding import derive_seed

MAX_STEPS = 20_000
_CHECK_GROWTH = 1.2  # checks grow further apart, so that they stay a small part of the work
_PATIENCE = 1.6  # give up once training has run this many times as long as at its last gain
_MIN_GAIN = 2e-3
_MEMORY = 6  # the average of the weights covers about the last 1 / _MEMORY of the steps
_QUIET = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass(frozen=True)
class Recipe:
    """How members are trained. With no ``steps``, they stop once held-out rows gain no more."""

    steps: int | None
    batch_size: int
    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        check_count(self.batch_size, "batch_size")
        if self.steps is not None:
            check_count(self.steps, "steps")
        if not (self.lr > 0 and self.weight_decay >= 0):
            raise ValueError(
                f"lr={self.lr!r} or weight_decay={self.weight_decay!r} is out of range. Pass an "
                "lr above 0 and a weight_decay of 0 or more."
            )


class PackTraining(LightningModule):
    """Trains a copy of ``pack``, and keeps the best average of that copy's weights in ``pack``.

    Args:
        pack: From ``(M, B, ...)`` to logits ``(M, B, C)``.
        batches: What each member trains on.
        recipe: How long and how fast.
        judge: From a pack to its loss on held-out rows.
        seed: Of dropout and other noise.
        checkpoint: The file in which to keep the progress made.
    """

    progress: Tensor

    def __init__(
        self,
        pack: nn.Module,
        batches: Batches,
        recipe: Recipe,
        judge: Callable[[nn.Module], float],
        seed: int,
        checkpoint: Path | None,
    ) -> None:
        super().__init__()
        self.live = copy.deepcopy(pack).train()
        self.averaged = copy.deepcopy(pack).requires_grad_(False).eval()
        self.best = copy.deepcopy(self.averaged)
        self.batches, self.recipe, self.judge = batches, recipe, judge
        self.seed, self.checkpoint = seed, checkpoint
        # The step last checked, the best loss, and the step and loss of the last real gain.
        self.register_buffer("progress", torch.tensor([0, math.inf, 0, math.inf]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.live.parameters(),
            self.recipe.lr,
            betas=(0.9, 0.95),
            weight_decay=self.recipe.weight_decay,
            # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
            fused=not self.trainer.gradient_clip_val,
        )

    def train_dataloader(self) -> Batches:
        return self.batches

    def on_train_epoch_start(self) -> None:
        self.batches.round = self.current_epoch
        torch.manual_seed(derive_seed(self.seed, self.current_epoch, self.global_rank))

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y, weights = batch
        # Classes come before rows, since a softmax over a short last axis is slow.
        logits = self.live(x).transpose(1, 2).contiguous()
        losses = nn.functional.cross_entropy(logits, y, reduction="none")
        # Summed over the members, so that each gets the gradient that it would get alone.
        return (losses * weights).sum() / y.shape[1]

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        share = _MEMORY / max(self.global_step + _MEMORY - 1, _MEMORY)
        for mean, value in zip(self.averaged.parameters(), self.live.parameters(), strict=True):
            mean.lerp_(value, share)

    def on_train_epoch_end(self) -> None:
        if self.global_step >= _CHECK_GROWTH * self.progress[0] and self._check():
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        if self.global_step > self.progress[0]:
            self._check()

    def _check(self) -> bool:
        """Keep the averaged weights if they are the best so far. Returns whether to stop."""
        for mean, value in zip(self.averaged.buffers(), self.live.buffers(), strict=True):
            mean.copy_(value)
        step, (_, best, gain_step, gain_loss) = self.global_step, self.progress.tolist()
        loss = -step if self.recipe.steps else self._held_out_loss()
        if loss < best:
            best = loss
            self.best.load_state_dict(self.averaged.state_dict())
        if loss < gain_loss * (1 - _MIN_GAIN) or self.recipe.steps:
            gain_step, gain_loss = step, loss
        self.progress.copy_(torch.tensor([step, best, gain_step, gain_loss]))
        return step >= _PATIENCE * gain_step + ROUND

    def _held_out_loss(self) -> float:
        loss = self.trainer.strategy.broadcast(self.judge(self.averaged))
        for logger in self.loggers:
            logger.log_metrics({"held_out/loss": loss}, self.global_step)
        return loss


def run(training: PackTraining, options: Mapping[str, Any]) -> None:
    """Fit with a Trainer that has ``options``, and otherwise prints and writes nothing."""
    limit = {"max_steps": training.recipe.steps or MAX_STEPS, "max_epochs": -1}
    with _quietly(), torch.random.fork_rng():
        Trainer(**_QUIET | limit | dict(options)).fit(training)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the banner that each of an ensemble's several Trainers would print."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*in eval mode at the start of training")
            warnings.filterwarnings("ignore", ".*smaller than the logging interval")
            yield
    finally:
        logger.setLevel(level)
