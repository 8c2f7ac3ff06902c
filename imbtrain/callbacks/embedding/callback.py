"""When embedding oversampling runs inside a Trainer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.callbacks.base import Callback
from imbtrain.callbacks.embedding.oversampler import Oversampler
from imbtrain.callbacks.embedding.plans import Recipe, Synthetic
from imbtrain.callbacks.embedding.refusals import as_row_loss, check_head, check_supported
from imbtrain.callbacks.embedding.reports import plot_embeddings, summarise
from imbtrain.callbacks.embedding.tap import HeadTap
from imbtrain.checks import IGNORE_INDEX, as_labels, check_count
from imbtrain.devices import moved
from imbtrain.functional.weights import check_range
from imbtrain.heads import HeadSearch, linear_layers, named_head
from imbtrain.losses import Loss
from imbtrain.patching import MethodPatch
from imbtrain.quotas import checked_ratio
from imbtrain.seeding import resolve_seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class EmbeddingOversampling(Callback):
    """Adds a loss on synthetic embeddings, and offsets the real logits to agree with it.

    The trained weights score for the target mix; ``Calibrate`` takes them back to real life.

    Args:
        recipe: How synthetic rows are made.
        head: The submodule that turns embeddings into logits. By default, the output ``nn.Linear``.
        ratio: Lift each class to at least this share of the largest.
        weight: Of the synthetic loss, relative to the real one. At 0 only the offset is left.
        warmup: Batches before the first synthetic rows. The offset does not wait for it.
        loss: For the synthetic rows, in place of cross-entropy. It gets ``(rows, C)`` logits and
            class indices, and must treat all classes alike.
        bank_size: Embeddings kept for each class.
        labels: Their key or position in the batch, or a function of the batch.
        ignore_index: Rows with this label are passed over.
        seed: By default a new one from torch's global generator.
    """

    without_trainer = "use a sampler or LogitAdjustedLoss"

    def __init__(
        self,
        recipe: Recipe,
        head: str | None,
        ratio: float,
        weight: float,
        *,
        warmup: int = 0,
        loss: nn.Module | None = None,
        bank_size: int = 32,
        labels: LabelSource = None,
        ignore_index: int = IGNORE_INDEX,
        seed: int | None = None,
    ) -> None:
        self.recipe, self.head, self.labels, self.ignore_index = recipe, head, labels, ignore_index
        self.ratio = float(checked_ratio(ratio))
        self.weight = check_range(weight, "weight")
        self.warmup = check_count(warmup, "warmup", 0)
        self.bank_size = check_count(bank_size, "bank_size")
        self.seed = None if seed is None else check_count(seed, "seed", 0)
        self.loss = None if loss is None else as_row_loss(loss)
        self._state: Oversampler | None = None
        self._saved: list[dict[str, Any]] = []
        self._patch: MethodPatch | None = None
        self._tap: HeadTap | None = None
        self._drawn: Synthetic | None = None
        self._name: str | None = None

    def stats(self) -> dict[str, Tensor]:
        """This rank's figures for each class, all ``(C,)``.

        ``synthetic_rows`` and ``cleaned_rows`` count the rows trained on and removed so far.
        ``bank_fill`` is the share of the bank in use, and ``bank_age`` its mean age in batches.
        ``offset`` is what the real logits get in training.
        """
        return self._trained().stats()

    def plot(
        self, classes: Sequence[int] | None = None, *, ax: "Axes | None" = None
    ) -> tuple[Any, "Axes"]:
        """Draw banked and synthetic embeddings on their first two principal components.

        Args:
            classes: Those to draw. By default, up to ten, spread from most common to rarest.
            ax: Where to draw. By default, on a new figure.
        """
        return plot_embeddings(self._trained(), classes, ax)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self.head!r})"  # Lightning asks for it at every hook

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:  # a checkpoint is loaded after this
            self._state, self._saved = None, []

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._trainer, self._name = trainer, None
        self._rank = trainer.global_rank
        losses = [part for part in pl_module.modules() if isinstance(part, Loss)]
        self._real_loss = losses[0] if len(losses) == 1 else None
        check_supported(trainer, pl_module)
        if (name := self._known_head(pl_module)) is not None:
            self._attach(name)
        if self._state is not None:
            self._state.to(pl_module.device).replan()

    def _known_head(self, module: nn.Module) -> str | None:
        if self.head is not None or self._state is not None:
            return self.head if self._state is None else self._state.head
        if not self._saved:
            return None
        # The saved bank has the head's width and classes.
        shape = self._saved[0]["bank.rows"].shape[1], len(self._saved[0]["bank.written"])
        layers = linear_layers(module).items()
        fitting = [name for name, m in layers if (m.in_features, max(m.out_features, 2)) == shape]
        return fitting[-1] if fitting else None

    def _attach(self, name: str) -> None:
        module = self._trainer.lightning_module
        self._name, self._head = name, named_head(module, name)
        self._head_patch = MethodPatch(self._head, "forward", self._tapped)
        twins = (c for c in self._trainer.callbacks if isinstance(c, EmbeddingOversampling))
        others = [c._head for c in twins if c is not self and c._name]
        check_head(module, name, self._head, others)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._release()
        self._labels = batch_labels(batch, self.labels)
        self._patch = MethodPatch(pl_module, "training_step", self._training_step).apply()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        state, tap, drawn = self._state, self._tap, self._drawn
        self._release()
        if state is None:
            return
        observed = tap.observed() if tap else None
        sum_ranks = partial(trainer.strategy.reduce, reduce_op="sum")
        state.finish_step(observed, drawn, sum_ranks)
        if trainer.log_every_n_steps and state.step % trainer.log_every_n_steps == 0:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()  # a module that skips the rest of an epoch also skips on_train_batch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for name in ("_trainer", "_head_patch"):  # so that the callback can be pickled
            vars(self).pop(name, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning keeps only rank 0's callback state, so gather every rank's there."""
        states = self._saved
        if self._state is not None:
            states = [move_data_to_device(dict(self._state.state_dict()), "cpu")]
            # After an exception the other ranks may never come to the gather.
            if trainer.world_size > 1 and not trainer.interrupted:
                own, states = states[0], states * trainer.world_size
                torch.distributed.all_gather_object(states, own)
        if states:
            checkpoint["callbacks"][self.state_key] = {"ranks": copy.deepcopy(states)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["ranks"]
        self._state = None

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._name is None:  # this step only shows which layer is the head
            search = HeadSearch(self._trainer.lightning_module)
            output = search.run(training_step, *args, **kwargs)
            self._attach(search.head())
            return output
        tap = self._tap = HeadTap(self._name, self._head, self._labels, self._offset_for)
        with self._head_patch:
            output = training_step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        state = self._state
        if not isinstance(loss, Tensor) or not self._labels.numel():
            return output
        if state is None:
            raise ValueError(
                f"The head {self._name!r} did not run with gradients in training_step. "
                "Pass head= with the submodule that gives the logits, and call it as a module."
            )
        if tap.rows is None:
            return output
        labels = moved(self._labels.flatten(), tap.rows.device, torch.long)
        labels = labels.masked_fill(labels == self.ignore_index, state.bank.classes)
        if self.weight and state.step >= max(self.warmup, 1):
            self._drawn = state.draw(tap.rows, labels)
            extra = state.loss(self._drawn, tap.score(self._drawn.rows), self.loss)
            loss = loss.add(extra, alpha=self.weight)
        tap.watch(loss, labels)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    @torch.compiler.disable
    def _tapped(self, *args: Any, **kwargs: Any) -> Any:
        assert self._tap is not None
        return self._tap.forward(*args, **kwargs)

    def _offset_for(self, rows: Tensor, classes: int) -> Tensor:
        """The first call of the head shows the sizes that the state needs."""
        if self._state is None:
            assert self._name is not None
            labels = self._labels.flatten()
            as_labels(
                labels[labels != self.ignore_index], "the batch's labels", num_classes=classes
            )
            with torch.random.fork_rng([]):  # the model's own draws stay as they are
                seed = resolve_seed(self.seed)
            self._state = Oversampler(
                self.recipe,
                self.ratio,
                (classes, self.bank_size, rows.shape[1]),
                seed,
                self._rank,
                self._name,
                self._real_loss,
                rows.device,
            )
            if self._saved:
                self._state.resume(self._saved[self._rank % len(self._saved)])
                self._saved = []
        return self._state.offset_for(rows)

    def _release(self) -> None:
        if self._patch is not None:
            self._patch.remove()
        self._patch = self._tap = self._drawn = None

    def _log(self, trainer: Any) -> None:
        if self._state is not None:
            figures = summarise(self._state.stats(), f"embedding/{self._name}")
            trainer.callback_metrics.update(figures)
            for logger in trainer.loggers:
                values = {key: float(value) for key, value in figures.items()}
                logger.log_metrics(values, step=max(trainer.global_step - 1, 0))

    def _trained(self) -> Oversampler:
        if self._state is None:
            raise ValueError(
                f"{type(self).__name__} has seen no batch in this process. Call trainer.fit first."
            )
        return self._state
