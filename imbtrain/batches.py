"""Read the labels out of a batch of any usual form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from imbtrain.checks import as_tensor

LabelSource: TypeAlias = str | int | Callable[[Any], Tensor] | None

LABEL_KEYS = ("labels", "label", "target", "y")


def weight_source(given: LabelSource, datamodule: object) -> LabelSource:
    """Where batches hold row weights: as ``given``, or else as their datamodule declares."""
    return getattr(datamodule, "weight_position", None) if given is None else given


def batch_labels(batch: Any, source: LabelSource = None, name: str = "labels") -> Tensor:
    """A batch's labels, in the shape and type that the batch holds them.

    Args:
        batch: What the loader gave.
        source: A key, a position or a function of the batch. By default the labels are a
            sequence's second item, or a mapping's ``labels``, ``label``, ``target`` or ``y``.
        name: The argument that gave ``source``, if it finds something else, such as weights.
    """
    if callable(source):
        return as_tensor(source(batch), f"{name}(batch)")
    if isinstance(batch, Mapping):
        keys = [key for key in (LABEL_KEYS if source is None else [source]) if key in batch]
        if len(keys) == 1:
            return as_tensor(batch[keys[0]], f"batch[{keys[0]!r}]")
        found = f"has the keys {list(batch)}"
    elif isinstance(batch, Sequence):
        position = 1 if source is None else source
        if isinstance(position, int) and -len(batch) <= position < len(batch):
            return as_tensor(batch[position], f"batch[{position}]")
        found = f"has {len(batch)} items"
    else:
        found = f"is a {type(batch).__name__}"
    raise ValueError(
        f"Cannot tell where the {name} are: the batch {found}, and {name}={source!r}. "
        f"Pass {name}= with their key or position, or a function of the batch."
    )
