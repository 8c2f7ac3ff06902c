"""Datasets that read the blends and weights that samplers put in their indices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from imbtrain.batches import LABEL_KEYS, NamedBatch, named_batch
from imbtrain.checks import as_tensor
from imbtrain.devices import moved
from imbtrain.functional.rules import blend
from imbtrain.samplers.indices import Blend
from imbtrain.samplers.wiring import layers


class Wrapper(Dataset[Any]):
    """A view of ``dataset`` with the same rows."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)


class Weighted(Wrapper):
    """Adds the index's importance weight to each item; 1 for an index that has none."""

    def __getitem__(self, index: Any) -> Any:
        weight = np.float32(getattr(index, "weight", 1))
        return with_weight(self.dataset[index], weight)


class _WeightWasRead(Exception):
    pass


class _Probe(int):
    @property
    def weight(self) -> float:
        raise _WeightWasRead


def passes_weights_on(dataset: Any) -> bool:
    """Whether an index keeps its weight on its way through ``dataset`` to a :class:`Weighted`."""
    try:
        dataset[_Probe(0)]
    except _WeightWasRead:
        return True
    return False


def with_weight(item: Any, weight: Any) -> Any:
    if isinstance(item, NamedBatch):
        return named_batch(**item._asdict() | {"weights": getattr(item, "weights", 1) * weight})
    if isinstance(item, Mapping):
        if "weight" in item:
            raise ValueError("The dataset's items already have the key 'weight'. Rename it.")
        return {**item, "weight": weight}
    if isinstance(item, list):
        return [*item, weight]
    return (*item, weight) if isinstance(item, tuple) else (item, weight)


class Interpolated(Wrapper):
    """Makes the blends that ``SMOTESampler`` and ``ADASYNSampler`` name; real rows pass through.

    One field of an item is blended. Its label and all other fields are those of the source row.

    Args:
        dataset: Its items are tuples, lists or dicts.
        field: The position or key of the field to blend, which holds floats or 8-bit pixels.
            By default the first of a tuple, or a dict's only key apart from the label.
        discrete: Columns of that field to copy from the nearer row, such as categories, one-hot
            columns and counts.

    Example:
        >>> rows = [(torch.tensor([0.0, 1.0]), 1), (torch.tensor([4.0, 2.0]), 1)]
        >>> Interpolated(rows, discrete=[1])[Blend(source=0, partner=1, gap=0.25)]
        (tensor([1., 1.]), 1)
    """

    def __init__(
        self, dataset: Any, field: int | str | None = None, discrete: Sequence[int] = ()
    ) -> None:
        if any(isinstance(layer, Weighted) for layer in layers(dataset)):
            raise TypeError(
                "dataset already has weights. Write sampler.wrap(Interpolated(dataset))."
            )
        super().__init__(dataset)
        self.field, self.discrete = field, list(discrete)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, Blend):
            return self.dataset[index]
        return self.mix(self.dataset[index.source], self.dataset[index.partner], index.gap)

    def mix(self, source: Any, partner: Any, gap: Tensor | float) -> Any:
        """Blend two items, or two batches with a gap for each row.

        Args:
            source: An item of the dataset, or a batch of them.
            partner: Another of the same form.
            gap: How far to go from ``source`` to ``partner``: a number, or ``(N,)`` for batches.

        Example:
            >>> Interpolated([]).mix((torch.zeros(2), "label"), (torch.ones(2), "other"), 0.25)
            (tensor([0.2500, 0.2500]), 'label')
        """
        if isinstance(source, Tensor | np.ndarray):
            return self._blend(source, partner, gap)
        key = self._key(source)
        mixed: Any = dict(source) if isinstance(source, Mapping) else list(source)
        mixed[key] = self._blend(source[key], partner[key], gap)
        if isinstance(source, tuple):
            return getattr(source, "_make", tuple)(mixed)  # a named tuple keeps its names
        return mixed

    def _key(self, item: Any) -> Any:
        if self.field is not None or not isinstance(item, Mapping):
            return self.field or 0
        keys = [key for key in item if key not in LABEL_KEYS]
        if len(keys) != 1:
            raise ValueError(f"Cannot tell which of {keys} to blend. Pass field= with its key.")
        return keys[0]

    def _blend(self, source: Any, partner: Any, gap: Tensor | float) -> Any:
        if isinstance(source, np.ndarray):
            return self._blend(as_tensor(source, "field"), as_tensor(partner, "field"), gap).numpy()
        pixels = isinstance(source, Tensor) and source.dtype == torch.uint8
        if not (pixels or (isinstance(source, Tensor) and source.is_floating_point())):
            raise TypeError(
                f"The field to blend holds {getattr(source, 'dtype', type(source).__name__)}, and "
                "only tensors or arrays of floats or 8-bit pixels have points in between. For "
                "token ids, train on embed(model, loader) or use the EmbeddingSMOTE callback."
            )
        if source.shape != partner.shape:
            raise ValueError(
                f"Cannot blend shapes {tuple(source.shape)} and {tuple(partner.shape)}. "
                "Make the dataset resize or pad its rows to one shape."
            )
        start, end = (source.float(), partner.float()) if pixels else (source, partner)
        gaps = moved(torch.as_tensor(gap), source.device)
        mixed = blend(start, end, gaps)
        if self.discrete:
            mixed[..., self.discrete] = blend(start, end, gaps.round())[..., self.discrete]
        return mixed.round().byte() if pixels else mixed
