"""Sort the rows that a sampler may draw by their labels."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_tensor
from imbtrain.functional.resampling.resampled import Resampled
from imbtrain.samplers.draws import Groups


class Strata(Groups):
    """One group for each class.

    With several labels a row there is a group for each label, holding the rows whose rarest
    label it is, and a last group for the rows with none.

    Args:
        labels: Class indices ``(N,)``, or 0 and 1 in a column for each label ``(N, L)``.
        rows: The rows to draw from, as row numbers, a mask or a ``Resampled``. By default, all.
    """

    def __init__(self, labels: TensorLike, rows: TensorLike | None = None) -> None:
        values = as_tensor(labels, "labels").detach().cpu()
        self.multilabel = values.ndim == 2 and values.shape[1] > 1
        values = _as_flags(values) if self.multilabel else as_labels(values, widen=False)
        if not len(values):
            raise ValueError("labels is empty. Pass one label for each row of the dataset.")
        self.num_rows = len(values)
        kept = None if rows is None else _as_rows(rows, len(values))
        self.narrowed = kept is not None and len(kept) < len(values)
        held = values.numpy() if kept is None else values.numpy()[kept]
        if not self.multilabel:
            super().__init__(held, int(values.max()) + 1, kept)
            return
        positives = held.sum(0)
        by_rarity = positives.argsort(kind="stable")
        group = np.where(held.any(1), by_rarity[held[:, by_rarity].argmax(1)], len(positives))
        super().__init__(group, len(positives) + 1, kept)
        flags = values.numpy()
        self._label_counts = np.stack([flags[self[g]].sum(0) for g in range(len(self.sizes))])

    def frequencies(self, sizes: np.ndarray) -> np.ndarray:
        """How common each group's class or label is, in a draw of ``sizes`` rows of each group."""
        if not self.multilabel:
            return sizes
        positives = self.class_counts(sizes).round().long().numpy()
        # Having no label is never the rare event, however few such rows there are.
        return np.append(positives, max(sizes[-1], positives.max()))

    def members(self, chosen: np.ndarray) -> np.ndarray:
        """The rows of the groups that the mask ``chosen`` marks, group by group."""
        return self.rows if chosen.all() else self.rows[chosen.repeat(self.sizes)]

    def quotas(
        self,
        rule: Callable[..., Tensor],
        ratio: float | None,
        counts: Mapping[int, int] | None,
        percent: float | None = None,
        start: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rows to draw from each group, by a rule of :mod:`imbtrain.quotas`.

        The rule applies to ``start`` rows of each group; by default, to all that there are.
        """
        if self.multilabel and counts is not None:
            raise ValueError(
                f"counts={counts!r} cannot be met exactly when rows have several labels. "
                "Pass ratio."
            )
        sizes = self.sizes if start is None else start
        frequencies = self.frequencies(sizes)
        targets = rule(torch.from_numpy(frequencies), ratio, counts, percent).numpy()
        # Rounded up, so that no group of rows is left out for good.
        return -(-targets * sizes // frequencies.clip(min=1))

    def class_counts(self, quotas: np.ndarray) -> Tensor:
        """Rows of each class in a draw; with several labels a row, each one's mean positives."""
        if self.multilabel:
            return torch.from_numpy(quotas / self.sizes.clip(min=1) @ self._label_counts)
        return torch.tensor(quotas)


def _as_flags(labels: Tensor) -> Tensor:
    flags = labels.bool()
    if (wrong := labels != flags).any():
        row, column = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"labels[{row}, {column}] is {labels[row, column].item()}. With a column for each "
            "label, pass only 0 and 1."
        )
    return flags


def _as_rows(rows: TensorLike, num_rows: int) -> np.ndarray:
    if isinstance(rows, Resampled):
        rows = rows.source[rows.partner < 0]
    chosen = as_tensor(rows, "rows").cpu().numpy()
    if chosen.dtype == bool and chosen.shape == (num_rows,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or not len(chosen):
        raise ValueError(
            f"rows has shape {chosen.shape} and type {chosen.dtype}. Pass some row numbers, such "
            f"as enn(x, y).source, or a boolean mask of length {num_rows}."
        )
    chosen = np.sort(chosen)
    if chosen[0] < 0 or chosen[-1] >= num_rows:
        raise ValueError(
            f"rows runs from {chosen[0]} to {chosen[-1]}, but labels has {num_rows} rows. Pass "
            "the labels of the whole dataset, and row numbers within it."
        )
    if len(repeats := chosen[1:][chosen[1:] == chosen[:-1]]):
        raise ValueError(
            f"rows names row {repeats[0]} more than once. Name each once, or pass a boolean mask."
        )
    return chosen
