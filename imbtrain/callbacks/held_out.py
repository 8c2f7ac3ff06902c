"""The logits, labels, costs and weights of one pass over held-out data."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.checks import IGNORE_INDEX, as_labels, as_logits
from imbtrain.costs import CostMatrix, check_costs
from imbtrain.layout import Layout, class_axes_of, match_shapes
from imbtrain.samplers.wiring import sampler_of


class Scores(NamedTuple):
    """Held-out rows on the CPU: ``(N, C)`` logits, and what belongs to each row."""

    logits: Tensor
    labels: Tensor
    costs: CostMatrix | None
    weights: Tensor | None


@dataclass
class HeldOutPass:
    """Collects :class:`Scores` batch by batch, from every rank."""

    loader: Any
    labels: LabelSource = None
    costs: Callable[[Any], CostMatrix] | None = None
    weights: LabelSource = None
    class_axis: int | None = None
    _parts: list[Scores] = field(default_factory=list)
    _items_seen: int = 0

    def batches(self) -> Iterable[Any]:
        """A pass of its own, which leaves any that Lightning has begun where it is."""
        if not getattr(self.loader, "persistent_workers", False):
            return self.loader
        twin = copy.copy(self.loader)
        vars(twin).update(persistent_workers=False, _iterator=None)
        return twin

    def add(self, batch: Any, logits: Tensor, head: nn.Module) -> None:
        labels = torch.atleast_1d(batch_labels(batch, self.labels)).cpu()
        logits, labels = _row_for_row(logits.cpu().float(), labels, head, self.class_axis)
        # A per-token head has several rows for each item of the batch.
        item = torch.arange(len(labels)).repeat_interleave(labels[0].numel())
        kept = (labels.flatten().double() != IGNORE_INDEX) & (item < self._items_left())
        self._items_seen += len(labels)
        costs = weights = None
        if self.costs is not None:
            costs = check_costs(self.costs(batch)).to("cpu").expand(len(labels))[item[kept]]
        if self.weights is not None:
            weights = batch_labels(batch, self.weights, "weights").cpu().flatten()
            weights = weights[kept if len(weights) == len(kept) else item[kept]]
        rows = as_labels(labels.flatten()[kept], num_classes=logits.shape[1])
        self._parts.append(Scores(logits[kept], rows, costs, weights))

    def gather(self, world_size: int) -> Scores:
        """All ranks' rows. Every rank must call this."""
        parts = self._parts
        if world_size > 1:
            by_rank: list[Any] = [None] * world_size
            dist.all_gather_object(by_rank, [_joined(parts)] if parts else [])
            parts = [part for own in by_rank for part in own]
        if not parts:
            raise ValueError("The validation loader gave no batch. Pass one that holds rows.")
        return _joined(parts)

    def _items_left(self) -> float:
        """How many more items are this rank's own, and not repeats that even out the ranks."""
        sampler = sampler_of(self.loader)
        if not isinstance(sampler, DistributedSampler):
            return torch.inf
        rows = len(getattr(sampler, "dataset", self.loader.dataset))
        return len(range(sampler.rank, rows, sampler.num_replicas)) - self._items_seen


def _row_for_row(
    logits: Tensor, labels: Tensor, head: nn.Module, class_axis: int | None
) -> tuple[Tensor, Tensor]:
    """``(M, C)`` logits, and their ``M`` class indices in the shape that the batch has."""
    axes = class_axes_of(head, logits.ndim) if class_axis is None else [class_axis]
    layout = match_shapes(logits.shape, labels.shape, axes)
    if layout is None:
        raise ValueError(
            f"The head gave logits of shape {tuple(logits.shape)} for labels of shape "
            f"{tuple(labels.shape)}. Pass head=, labels= and class_axis= that match row for row."
        )
    if layout.is_soft:
        flags = layout.rows(labels)
        if (flags.sum(1) == 1).all() and (flags.amax(1) == 1).all():
            labels = flags.float().argmax(1).view(layout.items)
        elif logits.ndim > 2:  # a map whose one logit has no axis of its own
            layout = Layout(None, logits.shape)
        else:
            raise ValueError(
                f"The labels have shape {tuple(labels.shape)}, one for each logit, and are not "
                "one-hot. Pass labels= with a function that gives class indices or, for several "
                "labels a row, fit Calibrator(multilabel=True) after training."
            )
    return as_logits(layout.rows(logits)), labels


def _joined(parts: list[Scores]) -> Scores:
    logits, labels, costs, weights = zip(*parts, strict=True)
    return Scores(
        torch.cat(logits),
        torch.cat(labels),
        None if costs[0] is None else CostMatrix.cat(costs),
        None if weights[0] is None else torch.cat(weights),
    )
