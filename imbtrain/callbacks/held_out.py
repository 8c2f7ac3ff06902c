"""The logits, labels, costs and weights of one pass over held-out data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.checks import IGNORE_INDEX, as_labels, as_logits
from imbtrain.costs import CostMatrix, check_costs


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
    _parts: list[Scores] = field(default_factory=list)
    _items_seen: int = 0

    def add(self, batch: Any, logits: Tensor) -> None:
        labels = torch.atleast_1d(batch_labels(batch, self.labels)).cpu()
        logits = _one_row_a_label(logits.cpu().float(), labels)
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
        sampler = getattr(self.loader, "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return torch.inf
        rows = len(getattr(sampler, "dataset", self.loader.dataset))
        return len(range(sampler.rank, rows, sampler.num_replicas)) - self._items_seen


def check_real_life_mix(loader: Any) -> None:
    """Refuse a loader that changes the class mix."""
    samplers = [
        getattr(source, "sampler", None) for source in (loader, getattr(loader, "batch_sampler", 0))
    ]
    # Under DDP, Lightning hides the user's sampler inside one of its own.
    wrapped = [getattr(getattr(sampler, "dataset", 0), "_sampler", None) for sampler in samplers]
    for part in (*samplers, *wrapped, getattr(loader, "dataset", None)):
        if getattr(part, "rebalances", False) or isinstance(part, WeightedRandomSampler):
            raise ValueError(
                f"The validation loader draws through {type(part).__name__}, so a calibrator "
                "would learn that mix and not real life's. Use it for training only."
            )


def _one_row_a_label(logits: Tensor, labels: Tensor) -> Tensor:
    """``(labels.numel(), C)`` logits. Classes lie on the last axis or, in images, the second."""
    if logits.shape == labels.shape and labels.ndim == 2 and labels.shape[1] > 1:
        raise ValueError(
            f"The labels have shape {tuple(labels.shape)}, one for each logit. Pass labels= with a "
            "function that gives class indices or, for several labels a row, fit "
            "Calibrator(multilabel=True) after training."
        )
    if logits.numel() == labels.numel():
        return as_logits(logits.flatten())
    if logits.ndim > 1 and logits.shape[:-1].numel() == labels.numel():
        return logits.flatten(0, -2)
    if logits.ndim > 2 and logits[:, 0].shape == labels.shape:
        return logits.movedim(1, -1).flatten(0, -2)
    raise ValueError(
        f"The head gave logits of shape {tuple(logits.shape)} for labels of shape "
        f"{tuple(labels.shape)}. Pass head= and labels= that match row for row."
    )


def _joined(parts: list[Scores]) -> Scores:
    logits, labels, costs, weights = zip(*parts, strict=True)
    return Scores(
        torch.cat(logits),
        torch.cat(labels),
        None if costs[0] is None else CostMatrix.cat(costs),
        None if weights[0] is None else torch.cat(weights),
    )
