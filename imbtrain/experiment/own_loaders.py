"""Learn the labels and classes behind a user's own loader, and put a sampler into it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils import data

from imbtrain.batches import batch_labels
from imbtrain.data.classes import Classes
from imbtrain.experiment.components import build
from imbtrain.experiment.method import Component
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
_PLAIN = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def _is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, data.DataLoader)
        and loader.batch_size is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def training_labels(loader: Any) -> Tensor | None:
    """Each row's class index, if rows are read by index and have one each."""
    if not _is_indexed(loader):
        return None
    labels = _listed(loader.dataset)
    if labels is None:
        options = {name: getattr(loader, name) for name in _KEPT} | {"drop_last": False}
        with torch.random.fork_rng(devices=[]):
            batches = DataLoader(loader.dataset, loader.batch_size, **options)
            labels = torch.cat([batch_labels(batch) for batch in batches])
    labels = labels.squeeze(1) if labels.ndim == 2 else labels
    is_one_each = labels.ndim == 1 and bool(((labels % 1 == 0) & (labels >= 0)).all())
    return labels.long() if is_one_each else None


def _listed(dataset: Any) -> Tensor | None:
    """The ``targets`` that torchvision's data sets have, which saves decoding every image."""
    if type(dataset) is data.Subset:
        inner = _listed(dataset.dataset)
        return None if inner is None else inner[torch.as_tensor(dataset.indices)]
    if not hasattr(dataset, "targets") or getattr(dataset, "target_transform", True) is not None:
        return None
    return torch.as_tensor(dataset.targets)


def class_names(datamodule: Any, loader: Any) -> list[str]:
    """From ``classes`` or ``class_names``, on the datamodule or on its training set."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    is_relabelled = getattr(dataset, "target_transform", None) is not None
    for owner in (datamodule, None if is_relabelled else dataset):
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
    supplied = {"y": labels, "labels": labels, "weights": 1 / labels.bincount()[labels]}
    sampler = build(component, "sampler", supplied | {"seed": seed}, classes)
    if not isinstance(sampler, data.Sampler):
        raise ValueError(f"sampler gave a {type(sampler).__name__}. Name one such as UnderSampler.")
    is_mined = isinstance(sampler, HardNegativeSampler)
    dataset = sampler.wrap(loader.dataset) if is_mined else loader.dataset
    options = {name: getattr(loader, name) for name in _KEPT}
    return DataLoader(dataset, loader.batch_size, sampler=sampler, **options)


def drawn_counts(loader: Any, labels: Tensor | None, classes: int) -> Tensor | None:
    """How many rows of each class an epoch has, if that can be told."""
    counts = getattr(getattr(loader, "sampler", None), "class_counts", None)
    if counts is None and labels is not None and _draws_plainly(loader):
        counts = labels.bincount()
    return None if counts is None else pad(counts, (0, classes - len(counts)))


def _draws_plainly(loader: Any) -> bool:
    return type(loader.sampler) in (*_PLAIN, ShuffleSampler)
