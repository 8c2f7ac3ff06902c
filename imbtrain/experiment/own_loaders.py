"""Learn the labels and classes behind a user's own loader, and put a sampler into it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from imbtrain.batches import batch_labels
from imbtrain.data.classes import Classes
from imbtrain.experiment.components import build
from imbtrain.experiment.method import Component
from imbtrain.experiment.rebalance import class_counts, sampler_arguments
from imbtrain.samplers import DataLoader, HardNegativeSampler
from imbtrain.samplers.base import ShuffleSampler

_KEPT = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "drop_last",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_CHECKED_ROWS = 32
_PLAIN = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def _is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, data.DataLoader)
        and loader.batch_size is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def read_labels(loader: Any, rows: Sequence[int] | None = None) -> Tensor | None:
    """The class index of each row, or of some, if rows are read by index and have one each."""
    if not _is_indexed(loader):
        return None
    labels, workers = [], loader.num_workers if rows is None else 0
    # One at a time, since a collate_fn may sort its batch.
    singly = data.DataLoader(
        loader.dataset, 1, sampler=rows, num_workers=workers, collate_fn=loader.collate_fn
    )
    with torch.random.fork_rng(devices=[]):
        for own in map(batch_labels, singly):
            if own.numel() != 1 or own < 0 or own % 1:
                return None
            labels.append(int(own))
    return torch.tensor(labels)


def listed_labels(loader: Any) -> tuple[Tensor | None, list[str]]:
    """The ``targets`` and ``classes`` that torchvision's sets have, if the rows bear them out."""
    if not _is_indexed(loader):
        return None, []
    dataset, rows = loader.dataset, torch.arange(len(loader.dataset))
    while type(dataset) is data.Subset:
        rows, dataset = torch.as_tensor(dataset.indices)[rows], dataset.dataset
    if not hasattr(dataset, "targets"):
        return None, class_names(dataset)
    targets = np.asarray(dataset.targets)
    if targets.shape != (len(dataset),) or targets.dtype.kind not in "biu":
        return None, []
    labels = torch.from_numpy(targets).long()[rows]
    firsts = np.unique(labels, return_index=True)[1][:_CHECKED_ROWS]
    checked = [*firsts.tolist(), *range(0, len(rows), 1 + len(rows) // _CHECKED_ROWS)]
    found = read_labels(loader, checked)
    is_true = found is not None and found.equal(labels[checked])
    return (labels, class_names(dataset)) if is_true else (None, [])


def class_names(owner: Any) -> list[str]:
    for name in ("classes", "class_names"):
        if isinstance(names := getattr(owner, name, None), list | tuple):
            return list(map(str, names))
    return []


def with_sampler(
    loader: Any, labels: Tensor | None, component: Component, classes: Classes, seed: int
) -> DataLoader:
    """``loader`` again, drawing its rows with the sampler that a config names."""
    if labels is None:
        raise ValueError(
            "sampler needs a train_dataloader with a batch_size, on a dataset that is read by "
            "index and has one class a row. Leave it out."
        )
    if not _draws_plainly(loader):
        raise ValueError(
            "The datamodule's loader has a sampler of its own. Leave out one of the two."
        )
    sampler = build(component, "sampler", sampler_arguments(labels, seed), classes)
    if not isinstance(sampler, data.Sampler):
        raise ValueError(f"sampler gave a {type(sampler).__name__}. Name one such as UnderSampler.")
    dataset = loader.dataset
    dataset = sampler.wrap(dataset) if isinstance(sampler, HardNegativeSampler) else dataset
    options = {name: getattr(loader, name) for name in _KEPT}
    return DataLoader(dataset, loader.batch_size, sampler=sampler, **options)


def drawn_counts(loader: Any, labels: Tensor | None, classes: int) -> Tensor | None:
    """How many rows of each class an epoch has, if that can be told."""
    if labels is not None and _draws_plainly(loader):
        return labels.bincount(minlength=classes)
    return class_counts(getattr(loader, "sampler", None), classes)


def _draws_plainly(loader: Any) -> bool:
    return type(loader.sampler) in (*_PLAIN, ShuffleSampler)
