"""A LightningModule for any network and any loss."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from imbtrain.batches import LabelSource, NamedBatch, batch_labels, weight_source
from imbtrain.costs import CostMatrix
from imbtrain.losses import CostLoss, Loss
from imbtrain.samplers.datasets import Weighted
from imbtrain.samplers.wiring import layers


class Classifier(LightningModule):
    """Trains ``network`` on batches of ``(x, y)``, logging ``train/loss``, ``val/loss`` and so on.

    The loss gets the row weights of a ``TableDataModule``, and the importance weights of a dataset
    that a sampler has wrapped.

    Args:
        network: From a batch's ``x``, ``(N, ...)``, to logits ``(N, C)``.
        loss: From logits and labels to a number. By default cross-entropy, for one logit too.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        optimizer: From the parameters to another optimizer, in place of AdamW.
        costs: From a batch to its rows' costs, for a loss that takes costs.
        weights: Where a batch holds further row weights: a position, a field or a function.

    Example:
        >>> Classifier(nn.Linear(4, 2))(torch.zeros(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., Tensor] | None = None,
        lr: float = 3e-3,
        weight_decay: float = 1e-2,
        optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None,
        costs: Callable[[Any], CostMatrix] | None = None,
        weights: LabelSource = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.loss = Loss() if loss is None else loss
        if costs is not None and not isinstance(self.loss, CostLoss):
            raise TypeError(
                f"costs is given, but {type(self.loss).__name__} takes none. Use "
                "CostWeightedCrossEntropy or ExpectedCostLoss, or give the costs to Calibrate."
            )
        self.lr, self.weight_decay = lr, weight_decay
        self.optimizer, self.costs, self.weights = optimizer, costs, weights

    def forward(self, x: Any) -> Tensor:
        """The logits, ``(N, C)``.

        Args:
            x: The rows, ``(N, ...)``.
        """
        return self.network(x)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        wrapped = not isinstance(batch, NamedBatch) and any(
            isinstance(part, Weighted) for part in layers(self.trainer.train_dataloader)
        )
        loss = self._loss(batch, [batch[-1]] if wrapped else [])
        if self.trainer.loggers:  # logging is a large part of a small network's step
            self.log("train/loss", loss, batch_size=len(batch[1]))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val/loss", self._loss(batch, []), batch_size=len(batch[1]), sync_dist=True)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("test/loss", self._loss(batch, []), batch_size=len(batch[1]), sync_dist=True)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self(batch[0] if isinstance(batch, list | tuple) else batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.optimizer:
            return self.optimizer(self.parameters())
        return torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)

    def _loss(self, batch: Any, weights: list[Tensor]) -> Tensor:
        logits, y = self(batch[0]), batch[1]
        if isinstance(self.loss, nn.BCEWithLogitsLoss):
            logits = logits.diff() if logits.shape == (*y.shape, 2) else logits
            y = y.to(logits).view_as(logits)
        extras: dict[str, Any] = {} if self.costs is None else {"costs": self.costs(batch)}
        source = weight_source(self.weights, getattr(self.trainer, "datamodule", None))
        if self.weights is None and isinstance(batch, NamedBatch):
            source = "weights" if "weights" in batch._fields else None
        if source is not None:
            weights = [*weights, batch_labels(batch, source, "weights")]
        if weights:
            if not isinstance(self.loss, Loss):
                raise TypeError(
                    f"The batch holds row weights, which {type(self.loss).__name__} cannot take. "
                    "Leave loss out for cross-entropy, or use one of imbtrain's."
                )
            extras["weights"] = torch.stack(weights).prod(0)
        return self.loss(logits, y, **extras)
