"""Refuse a validation loader that changes the class mix, whichever sampler does it."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from scipy.stats import chi2_contingency
from torch import Tensor
from torch.utils import data

from imbtrain.callbacks.extra_passes import loader_of_rows
from imbtrain.samplers.wiring import sampler_of

_COMPARED_ROWS = 2000
_CHANCE = 1e-6


def check_real_life_mix(loader: Any, labels_of: Callable[[Any], Tensor] | None) -> None:
    """Compare the labels of the rows that ``loader`` draws with those of its whole dataset.

    Args:
        loader: A validation loader.
        labels_of: Gives a batch's labels. None if the user has said what the real mix is.
    """
    sampler, dataset = _own_sampler(loader), getattr(loader, "dataset", None)
    for part in (sampler, dataset):
        if getattr(part, "rebalances", False) or isinstance(part, data.WeightedRandomSampler):
            raise _refusal(part, "changes the class mix")
    if labels_of is None or sampler is None or not hasattr(dataset, "__len__"):
        return
    if isinstance(sampler, data.SequentialSampler) or isinstance(dataset, data.IterableDataset):
        return
    size, rng = len(loader.dataset), np.random.default_rng(0)
    with torch.random.fork_rng([]):
        indices = (item if isinstance(item, list) else [item] for item in sampler)
        drawn = np.array([int(row) for row in islice(chain.from_iterable(indices), 10 * size)])
        if not len(drawn) or np.array_equal(np.sort(drawn), np.arange(size)):
            return
        samples = rng.permutation(drawn)[:_COMPARED_ROWS], rng.permutation(size)[:_COMPARED_ROWS]
        labels = [_labels(loader, rows, labels_of) for rows in samples]
    classes = np.union1d(*labels)
    counts = np.array(
        [np.bincount(classes.searchsorted(y), minlength=len(classes)) for y in labels]
    )
    if len(classes) > 1 and chi2_contingency(counts).pvalue < _CHANCE:
        shares = counts / counts.sum(1, keepdims=True)
        worst = (shares[0] - shares[1]).argmax()
        raise _refusal(
            sampler,
            f"gives class {classes[worst]:g} {shares[0, worst]:.0%} of the rows, where the "
            f"dataset has {shares[1, worst]:.0%}",
        )


def _own_sampler(loader: Any) -> Any:
    """What the user gave the loader to pick its rows. Under DDP, Lightning wraps that."""
    sampler = sampler_of(loader)
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def _labels(loader: Any, rows: np.ndarray, labels_of: Callable[[Any], Tensor]) -> np.ndarray:
    """One label for each row: the largest, where tokens or pixels have one each."""
    size = getattr(loader.batch_sampler, "batch_size", None) or 32
    parts = [labels_of(batch).cpu() for batch in loader_of_rows(loader, loader.dataset, rows, size)]
    return torch.cat([part.reshape(len(part), -1).amax(1) for part in parts]).double().numpy()


def _refusal(source: object, effect: str) -> ValueError:
    return ValueError(
        f"The validation loader draws through {type(source).__name__}, which {effect}, so a "
        "calibrator would learn that mix and not real life's. Use it for training only. To "
        "validate on some of the rows, pass a Subset."
    )
