"""Embedding oversampling as a loss, for a training loop of one's own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.checks import IGNORE_INDEX, as_logits
from imbtrain.devices import moved_like
from imbtrain.embedding import ranks
from imbtrain.embedding.batch import HeadBatch, line_up, with_offset
from imbtrain.embedding.head import Head
from imbtrain.embedding.neighbourhood import Metric
from imbtrain.embedding.oversampler import PERIOD, Oversampler
from imbtrain.embedding.reports import plot_embeddings
from imbtrain.embedding.settings import Method, Settings
from imbtrain.embedding.smote import Cleaning
from imbtrain.functional.tensors.weights import widened
from imbtrain.heads import check_gives_logits

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class EmbeddingLoss(nn.Module):
    """Cross-entropy of a head on embeddings, with the rare classes lifted to a target mix.

    It offsets the logits by the class counts so far, and keeps the latest embeddings of each class
    in a bank. After 4, 8, 16 and so on steps, and in :meth:`finish`, it refits the head's last
    layer to that bank and to synthetic rows made from it, and keeps the refit unless fresh rows
    show it to be worse. The trained head then scores as if the classes had the target mix.

    Each call in training mode with gradients is one step. ``state_dict`` holds the bank, and not
    the head. Under DDP, every rank must make the same calls.

    Args:
        head: The module from embeddings to logits.
        method: How a synthetic row is made. ``"smote"`` blends a row with a near one of its class;
            ``"borderline"`` and ``"adasyn"`` favour rows near other classes; ``"mixup"`` blends
            rows and labels of any classes; ``"spread"`` adds another row's deviation from its
            class's mean.
        ratio: Lift each class to at least this share of the largest.
        weight: Of the synthetic loss, relative to the real one: by default 0.25, and 1 for
            ``"mixup"`` and ``"spread"``. At 0 only the offset is left, with no refit.
        rows: Synthetic rows a step: by default 64, and 128 for ``"mixup"``. At 0 the head is
            refitted to real rows alone.
        refit: If False, or if the head is frozen, tied or does not end in a plain ``nn.Linear``,
            it is never written to. Synthetic rows then join each training step instead.
        k: Neighbours to choose a partner from; all there are, while the bank holds fewer.
        metric: ``"euclidean"`` or ``"cosine"``, to find neighbours by.
        clean: ``"enn"`` or ``"tomek"``, to remove synthetic rows by that rule.
        guard: Remove those with a parent that lies deep among other classes.
        spread: The factor on the borrowed deviation: by default 1 for ``"mixup"``, and 2 for
            ``"spread"``.
        warmup: Steps before the first synthetic rows or refit. The offset does not wait.
        loss: For the synthetic rows, in place of cross-entropy. It gets ``(rows, C)`` logits and
            class indices, and must treat all classes alike.
        bank_size: Embeddings kept for each class. By default 64, and up to 256 with few classes.
        ignore_index: Rows with this label are passed over.
        seed: By default a new one from torch's global generator.

    Example:
        >>> encoder, head = nn.Linear(4, 8), nn.Linear(8, 2)
        >>> criterion = EmbeddingLoss(head)
        >>> y = (torch.arange(200) < 10).long()
        >>> x = torch.randn(200, 4) + 3 * y[:, None]
        >>> for _ in range(20):
        ...     criterion(encoder(x), y).backward()  # and then an optimizer's step
        >>> criterion.finish()
        >>> bool((head(encoder(x)).argmax(1) == y).float().mean() > 0.9)
        True
    """

    def __init__(
        self,
        head: nn.Module,
        method: Method = "smote",
        ratio: float = 1.0,
        *,
        weight: float | None = None,
        rows: int | None = None,
        refit: bool = True,
        k: int = 5,
        metric: Metric = "euclidean",
        clean: Cleaning | None = None,
        guard: bool = False,
        spread: float | None = None,
        warmup: int = 0,
        loss: nn.Module | None = None,
        bank_size: int | None = None,
        ignore_index: int = IGNORE_INDEX,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(head, nn.Module):
            raise TypeError(f"head={head!r} is not a module. Pass the layer itself: model.head.")
        check_gives_logits(type(head).__name__, head)
        self.settings = Settings(
            method, ratio, weight, rows, refit, k, metric, clean, guard, spread, warmup, loss,
            bank_size, ignore_index, seed,
        )  # fmt: skip
        # Neither is a submodule: the head is the model's, and each rank has a bank of its own,
        # which DDP must not copy over and half() must not round.
        vars(self).update(head=head, oversampler=None)
        self._saved: dict[str, Tensor] = {}

    head: nn.Module
    oversampler: Oversampler | None

    @torch.compiler.disable
    def forward(self, embeddings: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
        """The loss of one batch.

        Args:
            embeddings: The head's input, ``(N, ...)``, or ``(N, T, D)`` for a label a token.
            target: Class indices, ``(N,)`` or ``(N, T)``, or class probabilities in the logits'
                shape.
            weights: An importance weight for each row, ``(N,)``.
        """
        is_step = self.training and torch.is_grad_enabled()
        if self.oversampler is None and self._saved:
            self.prepare(embeddings)
        if is_step and self.oversampler is not None:
            self._check_ranks_agree(self.oversampler.step)
            self.oversampler.start_step()
        logits = self.head(embeddings)
        batch = line_up(type(self.head).__name__, embeddings, logits, target)
        state = self.prepare(embeddings, batch) if is_step else self.oversampler
        if state is not None:
            logits = with_offset(logits, state.offset.to(logits.device), batch.outputs)
        scores = as_logits(widened(logits).reshape(-1, batch.outputs))
        labels = batch.labels(self.settings.ignore_index)
        pull = _pull(batch, labels, weights)
        if pull is None:
            total = F.cross_entropy(scores, labels, ignore_index=batch.classes, reduction="sum")
            loss = total / (labels < batch.classes).sum().clamp(min=1)
        else:
            loss = F.cross_entropy(scores, pull.to(scores.dtype), reduction="sum")
        if state is None or not is_step:
            return loss
        push = None if pull is None else pull.sum(1, keepdim=True) * state.neutral_logits.softmax(0)
        extra = state.synthetic_loss(batch.rows, state.observe(batch.rows, labels, pull, push))
        state.end_step()
        return loss if extra is None else loss + extra

    def finish(self) -> None:
        """Refit the head to the bank for the last time. Call it when training is over."""
        self._started().finish()

    def stats(self) -> dict[str, Tensor]:
        """This rank's figures for each class, ``(C,)``, and the number of ``refits`` kept.

        ``synthetic_rows`` and ``cleaned_rows`` count the rows made and removed so far.
        ``bank_fill`` is the share of the bank in use, and ``bank_age`` its mean age in steps.
        ``offset`` is what the real logits get in training.
        """
        return self._started().stats()

    def plot(
        self, classes: Sequence[int] | None = None, *, ax: "Axes | None" = None
    ) -> tuple[Any, "Axes"]:
        """Draw banked and synthetic embeddings on their first two principal components.

        Args:
            classes: Those to draw. By default, up to ten, spread from most common to rarest.
            ax: Where to draw. By default, on a new figure.

        Returns:
            The figure and its axes.

        Example:
            >>> criterion = EmbeddingLoss(nn.Linear(8, 2))
            >>> loss = criterion(torch.randn(200, 8), (torch.arange(200) < 20).long())
            >>> criterion.finish()
            >>> figure, ax = criterion.plot()
        """
        return plot_embeddings(self._started(), classes, ax)

    def _check_ranks_agree(self, step: int) -> None:
        """Calling a model's parts goes around DDP, and each rank then trains on its own."""
        if ranks.in_process_group() and step & (step - 1) == 0:
            sizes = [part.detach().float().norm() for part in self.head.parameters()]
            if sizes and len(set(ranks.gathered(float(sum(sizes))))) > 1:
                raise RuntimeError(
                    "The ranks' heads differ, so their gradients are not being averaged. Call "
                    "EmbeddingLoss inside the forward of the model that DDP wraps, or wrap the "
                    "encoder and the head each on its own."
                )

    def prepare(self, like: Tensor, batch: HeadBatch | None = None) -> Oversampler:
        """The state, on the device of ``like``. A checkpoint or the first batch gives its sizes.

        Args:
            like: Any tensor, ``(...)``, on the device that training uses.
            batch: The head's input and labels, whose sizes are checked against the state's.

        Example:
            >>> criterion = EmbeddingLoss(nn.Linear(8, 2))
            >>> loss = criterion(torch.randn(4, 8), torch.tensor([0, 0, 0, 1]))
            >>> criterion.prepare(torch.empty(0)).step
            1
        """
        state = self.oversampler
        if state is not None and state.device != like.device:
            self._saved, state = state.saved(), None
        if state is None:
            if saved := self._saved:
                shape, classes = tuple(saved["row_shape"].tolist()), len(saved["bank.written"])
            else:
                assert batch is not None
                shape, classes = batch.row_shape, batch.classes
            state = Oversampler(self.settings, Head(self.head, shape), classes, like)
            if saved:
                state.resume(saved)
            vars(self).update(oversampler=state, _saved={})
        if batch is not None and state.step < PERIOD:
            batch.check(self.settings.ignore_index)
        if batch is not None and batch.rows.shape[1] != state.bank.width:
            raise ValueError(
                f"The head gets {batch.rows.shape[1]} values for each label, after "
                f"{state.bank.width} before. Use a head that comes after pooling."
            )
        return state

    def _started(self) -> Oversampler:
        if self.oversampler is None and not self._saved:
            raise ValueError(
                "EmbeddingLoss has seen no batch. It learns only in training mode, with gradients: "
                "call its train(), also if the rest of the model stays in evaluation mode."
            )
        return self.prepare(next(self.head.parameters(), torch.empty(0)).detach())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state = self._saved if self.oversampler is None else self.oversampler.saved()
        destination.update({prefix + name: part for name, part in state.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        vars(self).update(oversampler=None, _saved=own)


def _pull(batch: HeadBatch, labels: Tensor, weights: Tensor | None) -> Tensor | None:
    """Each row's share of the mean loss on each class, ``(N, C)``; None for plain labels."""
    target, is_real = batch.target, labels < batch.classes
    if target.ndim == 1 and batch.outputs == 1 and target.is_floating_point():
        target = torch.stack([1 - target, target], 1)
    if target.ndim == 1:
        if weights is None:
            return None
        target = labels[:, None] == torch.arange(batch.classes, device=labels.device)
    shares = is_real / is_real.sum().clamp(min=1)
    if weights is not None:
        if not len(weights) or len(shares) % weights.numel():
            raise ValueError(f"weights has shape {tuple(weights.shape)}. Pass one for each row.")
        repeats = len(shares) // weights.numel()
        shares = shares * moved_like(weights, shares).flatten().repeat_interleave(repeats)
    return target.detach().float() * shares[:, None]
