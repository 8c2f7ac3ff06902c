"""When embedding oversampling runs inside a Trainer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.callbacks.base import Callback
from imbtrain.docstrings import fill_args
from imbtrain.embedding import EmbeddingLoss, ranks
from imbtrain.embedding.attachment import Attachment
from imbtrain.embedding.migration import head_of_format_1
from imbtrain.embedding.reports import summarise
from imbtrain.embedding.settings import Settings
from imbtrain.patching import MethodPatch

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHARDING_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


class EmbeddingOversampling(Callback):
    """Runs an :class:`EmbeddingLoss` beside the loss of a module's own ``training_step``.

    Args:
        head: The name of the submodule that turns embeddings into logits. By default, the
            ``nn.Linear`` that feeds no other in the first step.
        labels: Where a batch holds its labels: a key, a position or a function.
        settings: Of the method.
    """

    without_trainer = "use EmbeddingLoss"

    def __init__(self, head: str | None, labels: LabelSource, settings: Settings) -> None:
        self.head, self.labels, self.settings = head, labels, settings
        self._attachment: Attachment | None = None
        self._criterion: EmbeddingLoss | None = None
        self._saved: dict[str, Any] = {}
        self._patches = ExitStack()

    def stats(self) -> dict[str, Tensor]:
        """This rank's figures for each class, ``(C,)``, and the number of ``refits`` kept.

        ``synthetic_rows`` and ``cleaned_rows`` count the rows made and removed so far.
        ``bank_fill`` is the share of the bank in use, and ``bank_age`` its mean age in batches.
        ``offset`` is what the real logits get in training.
        """
        return self._trained().stats()

    @fill_args(EmbeddingLoss.plot)
    def plot(
        self, classes: Sequence[int] | None = None, *, ax: "Axes | None" = None
    ) -> tuple[Any, "Axes"]:
        """Draw banked and synthetic embeddings on their first two principal components.

        Returns:
            The figure and its axes.

        Example:
            >>> from imbtrain import EmbeddingSMOTE
            >>> callback = EmbeddingSMOTE()  # and after a trainer.fit with it:
            >>> figure, ax = callback.plot(classes=[0, 1])  # doctest: +SKIP
        """
        return self._trained().plot(classes, ax=ax)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self.head!r})"  # Lightning asks for it at every hook

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint is loaded after this
            self._criterion, self._saved = None, {}

    def attach(
        self, model: nn.Module, optimizers: Callable[[], Iterable[Any]], losses: Iterable[Any] = ()
    ) -> Attachment:
        """Begin a run, from any state that was loaded."""
        head, states = self._saved.get("head", self.head), self._saved.get("ranks")
        own = states[ranks.rank() % len(states)] if states else None
        if own is not None and head is None:
            head = head_of_format_1(model, own)
        self._attachment = Attachment(model, head, self.settings, optimizers, losses)
        self._attachment.resume(own or {})
        return self._attachment

    def detach(self) -> None:
        """End the run, and keep what :meth:`stats` and a further ``fit`` need."""
        if self._attachment is not None:
            self._saved, self._criterion = self.saved(gather=False), self._attachment.criterion
            self._attachment.detach()
            self._attachment = None

    def saved(self, gather: bool) -> dict[str, Any]:
        """This rank's state or, if every rank asks to ``gather``, that of all."""
        attachment = self._attachment
        if attachment is None or attachment.criterion is None or attachment.state is None:
            return self._saved
        own = dict(attachment.criterion.state_dict())
        states = ranks.gathered(own) if gather else [own]
        return {"format": 2, "head": attachment.name, "ranks": states}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        _check_supported(trainer, pl_module)
        self.attach(pl_module, lambda: trainer.optimizers)
        self._check_heads_apart(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._attachment is not None
        self._patches.close()
        self._attachment.start_step(batch_labels(batch, self.labels))
        if pl_module.automatic_optimization:
            self._patches.enter_context(MethodPatch(pl_module, "training_step", self._step))
        else:
            self._patches.enter_context(
                MethodPatch(pl_module, "training_step", self._attachment.run)
            )
            self._patches.enter_context(MethodPatch(pl_module, "manual_backward", self._backward))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._attachment is not None
        return self._attachment.extended(self._attachment.run(step, *args, **kwargs))

    @torch.compiler.disable
    def _backward(
        self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        assert self._attachment is not None
        return backward(self._attachment.extended(loss, is_only_loss=False), *args, **kwargs)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._attachment is not None
        self._patches.close()
        self._attachment.end_step()
        if self._criterion is not self._attachment.criterion:
            self._criterion = self._attachment.criterion
            self._check_heads_apart(trainer)
        is_last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        is_last &= trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or 0 < trainer.max_steps <= trainer.global_step:
            self._finish(trainer)  # before the last validation and checkpoint
        state, period = self._attachment.state, trainer.log_every_n_steps
        if state is not None and period and state.step % period == 0:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._patches.close()  # a module that skips the rest of an epoch skips on_train_batch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer)
        self._log(trainer)

    def _finish(self, trainer: Any) -> None:
        # Averaged weights are about to take the place of those that made the bank.
        kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        if self._attachment and kinds.isdisjoint({"WeightAveraging", "StochasticWeightAveraging"}):
            self._attachment.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.detach()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning keeps only rank 0's callback state, so gather every rank's there."""
        # After an exception the other ranks may never come to the gather.
        if state := self.saved(gather=not trainer.interrupted):
            checkpoint["callbacks"][self.state_key] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self._criterion = state_dict, None

    def _check_heads_apart(self, trainer: Any) -> None:
        attachments = (getattr(callback, "_attachment", None) for callback in trainer.callbacks)
        heads = [a.criterion.head for a in attachments if a and a.criterion]
        layers = [layer for head in heads for layer in head.modules()]
        if len(set(layers)) < len(layers):
            raise ValueError(
                "Two embedding callbacks use one head, and each would correct the class mix. "
                "Keep one."
            )

    def _log(self, trainer: Any) -> None:
        if self._attachment and self._attachment.state:
            prefix = f"embedding/{self._attachment.name}"
            figures = summarise(self._attachment.state.stats(), prefix)
            trainer.callback_metrics.update(figures)
            for logger in trainer.loggers:
                values = {key: float(value) for key, value in figures.items()}
                logger.log_metrics(values, step=max(trainer.global_step - 1, 0))

    def _trained(self) -> EmbeddingLoss:
        criterion = self._attachment.criterion if self._attachment else self._criterion
        if criterion is None or criterion.oversampler is None:
            raise ValueError(
                f"{type(self).__name__} has seen no batch in this process. Call trainer.fit first."
            )
        return criterion


def _check_supported(trainer: Any, module: nn.Module) -> None:
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):  # type: ignore[arg-type]
        raise ValueError(
            "Embedding oversampling needs each batch's labels before the step runs, and "
            "training_step(dataloader_iter) hides them. Take (batch, batch_idx) instead."
        )
    # By name, since each of Lightning's two import paths has its own classes.
    if _SHARDING_STRATEGIES & {kind.__name__ for kind in type(trainer.strategy).__mro__}:
        raise ValueError(
            f"{type(trainer.strategy).__name__} shards the head, and embedding oversampling needs "
            "its weights whole. Use strategy='ddp', or a sampler."
        )
