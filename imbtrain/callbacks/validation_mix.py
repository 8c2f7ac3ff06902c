"""Refuse a validation loader that changes the class mix, whichever sampler does it."""

from collections.abc import Callable, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.stats import chi2_contingency
from torch import Tensor
from torch.utils import data

from imbtrain.callbacks.extra_passes import loader_of_rows
from imbtrain.launchers import unwrapped_sampler
from imbtrain.samplers.wiring import sampler_of

_COMPARED_ROWS = (2000, 20_000)  # the larger sample is read only if the smaller leaves doubt
_DOUBT, _CHANCE = 0.2, 1e-6


def check_real_life_mix(loader: Any, labels_of: Callable[[Any], Tensor] | None) -> None:
    """Compare the labels of the rows that ``loader`` draws with those of its other rows.

    Args:
        loader: A validation loader.
        labels_of: Gives a batch's labels. None if the user has said what the real mix is.
    """
    sampler, dataset = unwrapped_sampler(sampler_of(loader)), getattr(loader, "dataset", None)
    for part in (sampler, dataset):
        if getattr(part, "rebalances", False) or isinstance(part, data.WeightedRandomSampler):
            raise _refusal(part, "changes the class mix")
    if labels_of is None or sampler is None or isinstance(dataset, data.IterableDataset):
        return
    if type(loader.batch_sampler) not in (data.BatchSampler, type(None)):
        sampler = loader.batch_sampler
    if type(sampler) in (data.SequentialSampler, data.DistributedSampler):
        return
    with torch.random.fork_rng([]):
        _compare(loader, sampler, labels_of)


def _compare(loader: Any, sampler: Any, labels_of: Callable[[Any], Tensor]) -> None:
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
    items = [np.asarray(item) for item in islice(sampler, 10 * size)]
    drawn = np.hstack(items) if items and items[0].ndim < 2 else np.empty(0)
    if drawn.dtype.kind not in "iu" or drawn.min() < 0 or drawn.max() >= size:
        return  # the dataset has keys of its own
    times = np.bincount(drawn, minlength=size)
    if times.min() == times.max():
        return
    left_out, rng = np.flatnonzero(times == 0), np.random.default_rng(0)
    others = left_out if 10 * len(left_out) > size else np.arange(size)
    is_batched = loader.batch_sampler is not None or items[0].ndim > 0
    for count in _COMPARED_ROWS:
        samples = (rng.permutation(rows)[:count] for rows in (drawn, others))
        labels = [_labels(loader, rows, is_batched, labels_of) for rows in samples]
        classes = np.union1d(*labels)
        counts = np.array([np.equal.outer(classes, y).sum(1) for y in labels])
        # A row that is drawn several times is still one piece of evidence.
        evidence = counts * [[min(1, np.count_nonzero(times) / len(labels[0]))], [1]]
        chance = chi2_contingency(evidence).pvalue
        if chance < _CHANCE:
            shares = 100 * counts / counts.sum(1, keepdims=True)
            worst = (shares[0] - shares[1]).argmax()
            found = f"{shares[0, worst]:.2g}% of its rows, against {shares[1, worst]:.2g}%"
            raise _refusal(sampler, f"gives class {classes[worst]:g} {found} of the others")
        if chance > _DOUBT or count >= size:
            return


def _labels(
    loader: Any, rows: np.ndarray, is_batched: bool, labels_of: Callable[[Any], Tensor]
) -> np.ndarray:
    """One label for each row: the largest, where tokens or pixels have one each."""
    size = getattr(loader.batch_sampler, "batch_size", None) or 32
    if loader.batch_sampler is not None:
        batches = loader_of_rows(loader, loader.dataset, rows.tolist(), size)
    else:  # the dataset makes the batches
        indices = (
            list(data.BatchSampler(rows.tolist(), size, False)) if is_batched else rows.tolist()
        )
        batches = loader_of_rows(loader, loader.dataset, indices, None)
    parts = [torch.atleast_1d(labels_of(batch)).cpu().double() for batch in batches]
    return torch.cat([part.reshape(len(part), -1).amax(1) for part in parts]).numpy()


def _refusal(source: object, effect: str) -> ValueError:
    return ValueError(
        f"The validation loader draws through {type(source).__name__}, which {effect}, so a "
        "calibrator would learn that mix and not real life's. Use it for training only. To "
        "validate on some of the rows, pass a Subset."
    )
