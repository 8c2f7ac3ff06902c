"""Turn a loss's class weights on only late in training."""

import math
from typing import Any

from imbtrain.callbacks.base import Callback
from imbtrain.functional.tensors.weights import check_range
from imbtrain.losses import Loss


class DeferredReweighting(Callback):
    """Train without class weights at first, so that the features form on all rows alike.

    It switches every imbtrain loss that is a submodule of the LightningModule. The switch follows
    the Trainer's own progress, so a resumed run needs no state.

    Args:
        start: The share of the run, by ``max_epochs`` or ``max_steps``, that goes unweighted.

    Reference:
        Cao et al. (2019), Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss,
        NeurIPS.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = DeferredReweighting(start=0.8)  # the weights apply in the last two epochs
        >>> trainer = Trainer(callbacks=[callback], max_epochs=10, logger=False)
    """

    without_trainer = "set the loss's reweighted attribute"

    def __init__(self, start: float = 0.8) -> None:
        self.start = check_range(start, "start", 1)
        self._losses: list[Loss] = []

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._losses = [
            loss
            for loss in pl_module.modules()
            if isinstance(loss, Loss) and loss.has_class_weights
        ]
        if not self._losses:
            raise ValueError(
                f"{type(pl_module).__name__} has no imbtrain loss with class weights to defer. "
                "Keep one as an attribute, such as self.loss = LDAMLoss(counts)."
            )
        if max(trainer.max_steps, trainer.max_epochs) < 0:
            raise ValueError(
                "DeferredReweighting cannot tell how long this run is. "
                "Give the Trainer max_epochs or max_steps."
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        by_whole_epochs = trainer.num_training_batches == math.inf and trainer.max_steps < 0
        if by_whole_epochs and (trainer.max_epochs - 1) / trainer.max_epochs < self.start < 1:
            raise ValueError(
                f"start={self.start} falls inside the last of {trainer.max_epochs} epochs, but the "
                "training data has no length, so the weights would never start. Give the Trainer "
                "max_steps."
            )

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        by_steps = trainer.global_step / trainer.max_steps
        epochs = trainer.current_epoch + batch_idx / trainer.num_training_batches
        # An unset limit is -1, so whichever limit ends the run is the larger share.
        progress = max(by_steps, epochs / trainer.max_epochs)
        for loss in self._losses:
            loss.reweighted = progress >= self.start
