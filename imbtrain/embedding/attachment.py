"""Run embedding oversampling inside a training step that someone else wrote."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.checks import as_logits
from imbtrain.embedding.batch import HeadBatch, line_up, with_offset
from imbtrain.embedding.criterion import EmbeddingLoss
from imbtrain.embedding.head import Head
from imbtrain.embedding.loss_trace import LossPath, LossTrace
from imbtrain.embedding.migration import from_format_1, is_format_1
from imbtrain.embedding.oversampler import PERIOD, Oversampler
from imbtrain.embedding.settings import Settings
from imbtrain.heads import HeadSearch, check_gives_logits, named_head
from imbtrain.losses import Loss
from imbtrain.patching import MethodPatch


class Attachment:
    """An :class:`EmbeddingLoss` that takes the real rows' loss from the model's own step.

    For each batch, call :meth:`start_step`, run the step through :meth:`run`, pass its loss through
    :meth:`extended` before the backward pass, and call :meth:`end_step`.

    Args:
        model: Holds the head.
        head: Its name. With none, the first step only shows which layer it is.
        settings: Of the loss.
        optimizers: Gives those that train the model. A layer that they leave out is frozen.
        losses: imbtrain losses that the step may use, besides the model's submodules.
    """

    criterion: EmbeddingLoss | None = None

    def __init__(
        self,
        model: nn.Module,
        head: str | None,
        settings: Settings,
        optimizers: Callable[[], Iterable[Any]],
        losses: Iterable[Any] = (),
    ) -> None:
        self.model, self.name, self.settings, self.optimizers = model, head, settings, optimizers
        self._losses = [part for part in (*model.modules(), *losses) if isinstance(part, Loss)]
        self._trace: LossTrace | None = None
        self._batch: HeadBatch | None = None
        self._labels = torch.empty(0)
        self._unmigrated: Mapping[str, Any] | None = None
        self._followed: list[tuple[bool, ...]] = []
        self._is_checked = self._has_run = False
        if head is not None:
            self._attach(head)

    @property
    def state(self) -> Oversampler | None:
        return None if self.criterion is None else self.criterion.oversampler

    def _attach(self, name: str) -> None:
        self.name, head = name, named_head(self.model, name)
        if head is self.model:
            raise ValueError(
                "head='' is the whole model. Name the submodule that gives the logits."
            )
        check_gives_logits(name, head)
        self.criterion = EmbeddingLoss(head)
        self.criterion.settings = self.settings
        self._patch = MethodPatch(head, "forward", self._head_forward)

    def start_step(self, labels: Tensor) -> None:
        self._labels, self._has_run = labels, False
        if state := self._resumed():
            if self._followed != self._loss_modes():
                self._follow_losses(state)
            state.start_step()

    def run(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The result of ``step``, in which the head's logits get the offset."""
        if self.criterion is None:
            search = HeadSearch(self.model)
            output = search.run(step, *args, **kwargs)
            self._attach(search.head())
            self._has_run = True
            return output
        self._batch = None
        try:
            with self._patch:
                return step(*args, **kwargs)
        finally:
            self._stop_tracing()

    def extended(self, loss: Any, *, is_only_loss: bool = True) -> Any:
        """``loss``, or a mapping that holds it, plus that of any synthetic rows."""
        if isinstance(loss, Mapping):
            return {**loss, "loss": self.extended(loss["loss"])} if "loss" in loss else loss
        batch, trace, state = self._batch, self._trace, self.state
        if not isinstance(loss, Tensor) or not self._labels.numel():
            return loss
        if batch is None or trace is None or state is None:
            if is_only_loss and not (self._has_run or state):
                raise ValueError(
                    f"The head {self.name!r} did not run with gradients in the training step. "
                    "Pass head= with the submodule that gives the logits, and call it as a module."
                )
            return loss
        was_tracing = self._stop_tracing()
        path = trace.path_to(loss)
        if path is None and not (is_only_loss or self._gradient(loss, trace.logits) is not None):
            if was_tracing:  # another loss of the step will use the logits
                self._start_tracing(trace)
            return loss
        self._batch = None
        targets = state.observe(batch.rows, *self._reading(state, batch, path, loss, trace.logits))
        with _suspended(self._patch):
            extra = state.synthetic_loss(batch.rows, targets)
        return loss if extra is None else loss + extra

    def end_step(self) -> None:
        self._batch = self._trace = None
        if self.state is not None:
            self.state.end_step()

    def finish(self) -> None:
        if state := self._resumed():
            state.finish()

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Go on from what ``criterion.state_dict()`` gave, in this or an earlier release."""
        if is_format_1(saved):
            self._unmigrated = saved  # only a batch shows the shape of the head's rows
        elif self.criterion is not None:
            self.criterion.load_state_dict(saved)

    def detach(self) -> None:
        """Leave the criterion with no reference to the trainer."""
        if self.state is not None:
            self.state.may_write = None

    def _resumed(self) -> Oversampler | None:
        if self.criterion is not None and self.state is None and self.criterion.state_dict():
            self._adopt(
                self.criterion.prepare(
                    next(self.criterion.head.parameters(), self._labels).detach()
                )
            )
        return self.state

    def _adopt(self, state: Oversampler) -> None:
        state.may_write = self._may_write
        self._follow_losses(state)
        state.replan()

    def _may_write(self, parameter: nn.Parameter) -> bool:
        owners = Counter(id(p) for part in self.model.modules() for p in part.parameters(False))
        groups = (group for optimizer in self.optimizers() for group in optimizer.param_groups)
        is_trained = any(p is parameter for group in groups for p in group["params"])
        return is_trained and owners[id(parameter)] == 1

    def _loss_modes(self) -> list[tuple[bool, ...]]:
        return [(loss.calibratable, loss.reweighted, loss.scores_classes) for loss in self._losses]

    def _follow_losses(self, state: Oversampler) -> None:
        """A loss that decides by argmax has set the mix on purpose."""
        self._followed = self._loss_modes()
        for loss in self._losses:
            if not loss.scores_classes:
                raise ValueError(
                    f"Under {type(loss).__name__} with these costs, {self.name!r} scores actions, "
                    "not classes. Train on cross-entropy, and give Calibrate the costs."
                )
            if not loss.calibratable:
                shift = loss.log_shift
                shift = torch.zeros(state.bank.classes) if shift is None else shift
                if shift.shape == (state.bank.classes,):  # or it serves another head
                    state.kept_shift = shift.to(state.device)

    @torch.compiler.disable
    def _head_forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        logits = forward(*args, **kwargs)
        if not torch.is_grad_enabled() or not self._labels.numel():
            return logits
        if self._batch is not None:
            raise ValueError(
                f"The head {self.name!r} runs twice for one loss, so it is unclear which rows the "
                "labels belong to. Run it once on all rows, with labels= to match, or put the "
                "other call under torch.no_grad()."
            )
        inputs = [*args, *kwargs.values()]
        if len(inputs) != 1 or not all(map(_is_float_tensor, (*inputs, logits))):
            raise TypeError(
                f"The head {self.name!r} must take one float tensor of embeddings and return one "
                "of logits. Pass head= with a submodule that does, such as the last nn.Linear."
            )
        assert self.criterion is not None
        batch, known = line_up(repr(self.name), inputs[0], logits, self._labels), self.state
        with _suspended(self._patch if known is None else None):
            if old := vars(self).pop("_unmigrated", None):
                head = Head(self.criterion.head, batch.row_shape)
                self.criterion.load_state_dict(from_format_1(old, self.settings, head, inputs[0]))
            state = self.criterion.prepare(inputs[0], batch)
        if state is not known:
            self._adopt(state)
        logits = with_offset(logits, state.offset, batch.outputs)
        self._batch, self._has_run = batch, True
        self._start_tracing(LossTrace(logits if logits.requires_grad else logits.requires_grad_()))
        return logits

    def _start_tracing(self, trace: LossTrace) -> None:
        self._trace, self._is_tracing = trace.__enter__(), True

    def _stop_tracing(self) -> bool:
        was_tracing = vars(self).pop("_is_tracing", False)
        if was_tracing and self._trace is not None:
            self._trace.__exit__(None, None, None)
        return was_tracing

    def _reading(
        self,
        state: Oversampler,
        batch: HeadBatch,
        path: LossPath | None,
        loss: Tensor,
        logits: Tensor,
    ) -> tuple[Tensor, ...]:
        """The rows' labels and, unless the loss is plain cross-entropy, its forces on them."""
        labels = batch.labels(self.settings.ignore_index)
        if state.kept_shift is not None:
            return (labels,)
        if path is None:
            if state.step < PERIOD:
                self._check_is_plain(loss, logits, labels, batch)
            return (labels,)
        if plain := path.plain_labels:
            own, ignored = plain
            return (
                own.long().masked_fill((own == ignored) | (labels == batch.classes), batch.classes),
            )
        if not self._is_checked:
            path.check(str(self.name), batch.outputs)
            state.mix.one_vs_rest = path.is_one_vs_rest(batch.outputs)
            self._is_checked = True
        if path.tempered:  # a teacher moves the border, as blends do
            state.mix.blends.add_(1)
        return labels, *path.forces(state.neutral_logits, batch.outputs)

    @staticmethod
    def _gradient(loss: Tensor, logits: Tensor) -> Tensor | None:
        if not loss.requires_grad:
            return None
        return torch.autograd.grad(loss, logits, retain_graph=True, allow_unused=True)[0]

    def _check_is_plain(
        self, loss: Tensor, logits: Tensor, labels: Tensor, batch: HeadBatch
    ) -> None:
        """A loss in a custom autograd function cannot be tried on other logits."""
        found = self._gradient(loss, logits)
        if found is None:
            raise ValueError(
                f"The loss does not depend on the output of {self.name!r}. "
                "Pass head= with the submodule that gives the logits."
            )
        scores = as_logits(logits.reshape(-1, batch.outputs).float())
        plain = self._gradient(F.cross_entropy(scores, labels, ignore_index=batch.classes), logits)
        assert plain is not None
        if F.cosine_similarity(found.flatten().float(), plain.flatten().float(), 0) < 0.995:
            raise ValueError(
                f"The loss of {self.name!r} is not plain cross-entropy, and runs in a custom "
                "autograd function, which hides what it does to each class. Write it with torch's "
                "own operations or, if it is imbtrain's, keep it as an attribute of the module."
            )


@contextmanager
def _suspended(patch: MethodPatch | None) -> Iterator[None]:
    """Our own rows must reach the head as it is."""
    was_applied = patch is not None and patch.is_applied
    if patch and was_applied:
        patch.remove()
    try:
        yield
    finally:
        if patch and was_applied:
            patch.apply()


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
