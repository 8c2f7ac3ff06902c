"""Hold a stretch of a stream's rows as columns, whether they came singly or in chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from imbtrain.batches import LabelSource, batch_labels
from imbtrain.checks import as_labels, as_tensor


@dataclass
class Window:
    """Rows of a stream.

    Attributes:
        labels: Their classes.
        columns: For single rows, one array of the items themselves. For chunks, a tensor for
            each field.
        like: If the chunks are dicts or named tuples, one with no values.
    """

    labels: np.ndarray
    columns: list[Any]
    like: Any = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Window":
        return Window(self.labels[rows], [column[rows] for column in self.columns], self.like)

    @property
    def _has_tensors(self) -> bool:
        return isinstance(self.columns[0], Tensor)

    @staticmethod
    def join(windows: Sequence["Window"]) -> "Window":
        first = windows[0]
        if len(windows) == 1:
            return first
        concatenate: Any = torch.cat if first._has_tensors else np.concatenate
        columns = [concatenate(parts) for parts in zip(*(w.columns for w in windows), strict=True)]
        return Window(np.concatenate([w.labels for w in windows]), columns, first.like)

    def items(self) -> Iterable[Any]:
        """The rows one by one."""
        if not self._has_tensors:
            return self.columns[0].tolist()
        rows = zip(*self.columns, strict=True)
        return rows if self.like is None else (_shaped(row, self.like) for row in rows)

    def batch(self) -> Any:
        """The rows as default collation would give them."""
        if not self._has_tensors:
            return default_collate(self.items())  # type: ignore[arg-type]
        return self.columns if self.like is None else _shaped(self.columns, self.like)


def windows_of_rows(source: Iterable[Any], size: int, labels: LabelSource) -> Iterator[Window]:
    rows = iter(source)
    while items := list(islice(rows, size)):
        try:
            if callable(labels):
                found: Any = [labels(item) for item in items]
            else:
                found = batch_labels(_transposed(items), labels)
            classes = as_labels(found, "The stream's labels").numpy()
        except ValueError as error:
            raise ValueError(f"{error} If an item is many rows, pass chunked=True.") from error
        yield Window(classes, [np.fromiter(items, object, len(items))])


def windows_of_chunks(source: Iterable[Any], size: int, labels: LabelSource) -> Iterator[Window]:
    waiting: list[Window] = []
    held = 0
    for chunk in source:
        classes = as_labels(batch_labels(chunk, labels), "A chunk's labels").cpu().numpy()
        fields = chunk.values() if isinstance(chunk, Mapping) else chunk
        columns = [as_tensor(field, "A chunk") for field in fields]
        is_named = isinstance(chunk, Mapping) or hasattr(chunk, "_make")
        like = _shaped([None] * len(columns), chunk) if is_named else None
        if any(column.shape[:1] != classes.shape for column in columns):
            raise ValueError(
                f"A chunk has {len(classes)} labels and fields of shapes "
                f"{[tuple(column.shape) for column in columns]}. Give each field one entry a row."
            )
        waiting.append(Window(classes, columns, like))
        if (held := held + len(classes)) >= size:
            yield Window.join(waiting)
            waiting, held = [], 0
    if held:
        yield Window.join(waiting)


def in_batches(windows: Iterable[Window], size: int) -> Iterator[Any]:
    """Batches of ``size`` rows, and last a smaller one."""
    waiting: list[Window] = []
    held = 0
    for window in windows:
        waiting.append(window)
        if (held := held + len(window)) >= size:
            rows, held = Window.join(waiting), held % size
            for start in range(0, len(rows) - held, size):
                yield rows[start : start + size].batch()
            waiting = [rows[len(rows) - held :]]
    if held:
        yield Window.join(waiting).batch()


def _shaped(fields: Iterable[Any], like: Any) -> Any:
    return dict(zip(like, fields, strict=True)) if isinstance(like, Mapping) else like._make(fields)


def _transposed(items: list[Any]) -> Any:
    """Items as one batch of lists, in which the labels stand where they do in an item."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _unwrapped([item.get(key) for item in items]) for key in first}
    if isinstance(first, Sequence):
        return [_unwrapped(field) for field in zip(*items, strict=True)]
    return first


def _unwrapped(values: Sequence[Any]) -> Sequence[Any]:
    # NumPy reads a list of tensors many times slower than one of numbers.
    is_scalar = isinstance(values[0], Tensor) and values[0].ndim == 0
    return [value.item() for value in values] if is_scalar else values
