"""When embedding oversampling runs inside a Trainer."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.callbacks.base import Callback
from imbtrain.callbacks.embedding.oversampler import Observed, Oversampler
from imbtrain.callbacks.embedding.synthesis import Recipe
from imbtrain.callbacks.embedding.tap import Shadow
from imbtrain.checks import IGNORE_INDEX, as_labels, check_choice, check_count
from imbtrain.heads import find_head
from imbtrain.quotas import checked_ratio
from imbtrain.seeding import resolve_seed


class EmbeddingOversampling(Callback):
    """Adds a loss on synthetic embeddings, and offsets the real logits to agree with it."""

    anchor_weights: Callable[[Tensor, Tensor], Tensor] | None = None

    def __init__(
        self,
        head: str | None = None,
        ratio: float = 1.0,
        k: int = 5,
        *,
        weight: float = 0.25,
        rows: int = 64,
        warmup: int = 0,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        clean: Literal["enn", "tomek"] | None = None,
        guard: bool = False,
        loss: nn.Module | None = None,
        bank_size: int = 32,
        max_age: int = 32,
        labels: LabelSource = None,
        ignore_index: int = IGNORE_INDEX,
        seed: int | None = None,
    ) -> None:
        check_choice(metric, "metric", ["euclidean", "cosine"])
        check_choice(clean, "clean", [None, "enn", "tomek"])
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight={weight!r} is out of range. Pass 0 or more.")
        self.head, self.labels, self.ignore_index, self.seed = head, labels, ignore_index, seed
        self.ratio, self.weight = float(checked_ratio(ratio)), weight
        self.warmup = check_count(warmup, "warmup", 0)
        self.bank_size = check_count(bank_size, "bank_size")
        self.recipe = Recipe(
            check_count(k, "k"),
            check_count(rows, "rows", 2),
            check_count(max_age, "max_age", 0),
            metric,
            guard,
            clean,
            type(self).anchor_weights,
        )
        self.loss = copy.copy(loss)
        if self.loss is not None:
            vars(self.loss)["reduction"] = "none"
        self._shadows: list[Shadow] = []
        self._state: Oversampler | None = None
        self._saved: list[dict[str, Any]] | None = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(head=self.head)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._state = self._saved = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._name, self._head = find_head(pl_module, self.head)
        self._rank = trainer.global_rank
        if not pl_module.automatic_optimization:
            raise ValueError("manual optimisation")
        if is_param_in_hook_signature(pl_module.training_step, "dataloader_iter", explicit=True):
            raise ValueError("dataloader_iter")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._restore()
        self._seen: dict[str, Any] = {}
        self._labels = batch_labels(batch, self.labels)
        self._shadows = [Shadow(pl_module, "training_step", self._step)]

    def _step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seen = self._seen = {}
        shadow = Shadow(self._head, "forward", self._forward)
        try:
            output = training_step(*args, **kwargs)
        finally:
            shadow.remove()
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if loss is None:
            return output
        state = self._state
        assert state is not None
        if self.weight and state.step > self.warmup:
            with torch.autocast(loss.device.type, enabled=False):
                batch = state.draw(seen["rows"].float(), seen["labels"])
            logits = self._head.forward(batch.rows.to(seen["rows"].dtype))
            with torch.autocast(loss.device.type, enabled=False):
                loss = loss.add(state.loss(batch, logits.float(), self.loss), alpha=self.weight)
            seen["drawn"] = batch._replace(rows=batch.rows.detach())
        loss.register_hook(lambda grad: seen.update(unit=grad))
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    @torch.compiler.disable
    def _forward(self, forward: Callable[..., Any], rows: Tensor) -> Tensor:
        logits = forward(rows)
        if not torch.is_grad_enabled():
            return logits
        seen = self._seen
        labels = self._labels.flatten().long()
        outputs = logits.numel() // len(labels)
        classes = max(outputs, 2)
        rows = rows.reshape(len(labels), -1)
        if self._state is None:
            as_labels(labels[labels != self.ignore_index], num_classes=classes)
            self._state = Oversampler(
                self.recipe,
                self.ratio,
                resolve_seed(self.seed),
                classes,
                self.bank_size,
                rows.shape[1],
            ).to(rows.device)
            if self._saved:
                self._state.load_state_dict(self._saved[self._rank % len(self._saved)])
        self._state.prepare(self._rank)
        offset = self._state.offset
        logits = logits + (offset.diff() if outputs == 1 else offset)
        logits.register_hook(lambda grad: seen.update(grads=grad.reshape(len(labels), -1)))
        labels = labels.where(labels != self.ignore_index, classes)
        seen.update(
            rows=rows, labels=labels, logits=logits.detach().reshape(len(labels), -1).clone()
        )
        return logits

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._restore()
        seen, self._seen = self._seen, {}
        observed = None
        if "grads" in seen:
            grads = seen["grads"] / seen["unit"]
            observed = Observed(seen["rows"].detach(), seen["labels"], seen["logits"], grads)
        if self._state is not None:
            self._state.finish_step(
                observed,
                seen.get("drawn"),
                self._name,
                lambda tensor: trainer.strategy.reduce(tensor, reduce_op="sum"),
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._restore()

    def _restore(self) -> None:
        while self._shadows:
            self._shadows.pop().remove()
