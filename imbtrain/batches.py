"""The batches of imbtrain's own loaders, and how to read the labels of any usual batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

from torch import Tensor

from imbtrain.checks import as_tensor
from imbtrain.costs import CostMatrix

LabelSource: TypeAlias = str | int | Callable[[Any], Tensor] | None

LABEL_KEYS = ("labels", "label", "target", "y")


# A class for each set of fields, so that a batch unpacks into exactly those that it has.
class Batch(NamedTuple):
    x: Tensor
    y: Tensor


class WeightedBatch(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor


class CostBatch(NamedTuple):
    x: Tensor
    y: Tensor
    costs: Tensor


class WeightedCostBatch(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor
    costs: Tensor


NamedBatch: TypeAlias = Batch | WeightedBatch | CostBatch | WeightedCostBatch
_BY_FIELDS: dict[Any, Any] = {frozenset(kind._fields): kind for kind in get_args(NamedBatch)}


def named_batch(**fields: Any) -> NamedBatch:
    return _BY_FIELDS[frozenset(fields)](**fields)


def batch_costs(batch: CostBatch | WeightedCostBatch) -> CostMatrix:
    return CostMatrix(batch.costs, rows="predicted")


def weight_source(given: LabelSource, datamodule: object) -> LabelSource:
    """Where batches hold row weights: as ``given``, or else as their datamodule declares."""
    return getattr(datamodule, "weight_position", None) if given is None else given


def batch_labels(batch: Any, source: LabelSource = None, name: str = "labels") -> Tensor:
    """A batch's labels, in the shape and type that the batch holds them.

    Args:
        batch: What the loader gave.
        source: A key, a field, a position or a function of the batch. By default the labels are a
            sequence's second item, or a mapping's ``labels``, ``label``, ``target`` or ``y``.
        name: The argument that gave ``source``, if it finds something else, such as weights.
    """
    if callable(source):
        return as_tensor(source(batch), f"{name}(batch)")
    if isinstance(source, str) and hasattr(batch, "_asdict"):
        batch = batch._asdict()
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
