"""The little that a run keeps of its training rows. It holds none of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imbtrain.data.encoding import Encoder
from imbtrain.data.leaks.seen import SeenRows
from imbtrain.training.rows import Rows

_HELD_OUT_ROWS = 30_000  # of each class
_BACKGROUND_ROWS, _SAMPLE_ROWS = 16, 2000
_PREFIX = "memory."


class HeldOutScores(NamedTuple):
    """A weighted sample of the rows that calibrated a run of two classes, to fit a new rule on."""

    logits: Tensor
    labels: Tensor
    weights: Tensor
    groups: Tensor

    @classmethod
    def of(cls, logits: Tensor, rows: Rows) -> "HeldOutScores":
        kept, weights = rows.thinned(np.arange(len(rows)), _HELD_OUT_ROWS, 0)
        groups = (
            kept if rows.groups is None else np.unique(rows.groups[kept], return_inverse=True)[1]
        )
        return cls(
            logits[kept].float(), rows.y[kept].byte(), weights.float(), torch.tensor(groups).int()
        )


@dataclass
class Memory:
    """Each part is missing from a run of format 1.

    Attributes:
        calibration_rows: How many rows the calibrator was fitted on.
        background: Made-up encoded rows, with each column's usual values.
    """

    seen: SeenRows = field(default_factory=lambda: SeenRows(np.zeros(0, np.uint64), 1))
    held_out: HeldOutScores | None = None
    calibration_rows: float = np.inf
    background: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        parts = {
            "seen": torch.from_numpy(self.seen.hashes.view(np.int64)),
            "figures": torch.tensor([self.seen.chance, self.calibration_rows]),
            "background": self.background,
            **(self.held_out._asdict() if self.held_out else {}),
        }
        return {_PREFIX + name: part for name, part in parts.items() if part is not None}

    @classmethod
    def taken_from(cls, tensors: dict[str, Tensor]) -> "Memory":
        """Removes its parts from ``tensors``."""
        names = [name for name in tensors if name.startswith(_PREFIX)]
        parts = {name.removeprefix(_PREFIX): tensors.pop(name).clone() for name in names}
        if not parts:
            return cls()
        chance, rows = parts.pop("figures").tolist()
        seen = SeenRows(parts.pop("seen").numpy().view(np.uint64), chance)
        background = parts.pop("background", None)
        return cls(seen, HeldOutScores(**parts) if parts else None, rows, background)


def background_of(rows: Rows, encoder: Encoder) -> Tensor | None:
    """Evenly spaced values of each column, paired at random so that no row is a real one."""
    if not isinstance(rows.x, Tensor):
        return None
    rng, shares = np.random.default_rng(0), (rows.masses / rows.masses.sum()).numpy()
    sample = rows.x[rng.choice(len(rows), _SAMPLE_ROWS, p=shares)]
    steps = ((np.arange(_BACKGROUND_ROWS) + 0.5) * _SAMPLE_ROWS / _BACKGROUND_ROWS).astype(int)
    background = sample.new_empty(_BACKGROUND_ROWS, sample.shape[1])
    for name, places in encoder.places().items():
        values = sample[:, places]
        if name in encoder.contents.kinds:  # a real embedding would tell of its text or image
            values = values.mean(0).expand_as(values)
        background[:, places] = values[np.lexsort(values.numpy().T[::-1])[rng.permutation(steps)]]
    return background
