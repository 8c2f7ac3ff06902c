"""Find the parts of a loader that wrappers hide."""

from collections.abc import Iterator
from typing import Any


def sampler_of(loader: object) -> Any:
    """What picks a loader's rows, from inside any batch samplers. None if nothing does."""
    part = loader
    while (inner := _inside(part)) is not None:
        part = inner
    return None if part is loader else part


def _inside(part: object) -> object:
    batches = getattr(part, "batch_sampler", None)
    return getattr(part, "sampler", None) if batches is None else batches


def layers(dataset: Any) -> Iterator[Any]:
    """``dataset``, and each dataset that it wraps in turn."""
    while dataset is not None:
        yield dataset
        dataset = getattr(dataset, "dataset", None)
