"""Recognise the rows that a model was trained on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

_MOST_ROWS = 2**16
_SURPRISE = 1e-4


class SeenRows(NamedTuple):
    """A sample of the hashes of the training rows that occur once.

    Attributes:
        hashes: The lowest ones, sorted.
        chance: Generously, that a fresh row equals one of them.
    """

    hashes: NDArray[np.uint64]
    chance: float

    @classmethod
    def of(cls, hashes: NDArray[np.uint64], labels: NDArray[np.int64], copied: bool) -> "SeenRows":
        """From all training rows. If some are ``copied``, a class's usual count stands for one."""
        distinct, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
        if copied:
            for label in np.unique(labels[firsts]):
                own = labels[firsts] == label
                counts[own] = np.maximum(counts[own] // np.median(counts[own]), 1)
        lone = distinct[counts == 1][:_MOST_ROWS]
        # Good and Turing: fresh rows meet the lone ones as often as rows now come in pairs.
        pairs = np.count_nonzero((counts == 2) & (distinct <= lone.max(initial=0)))
        return cls(lone, min(1.5 * 2 * (pairs + 2 * pairs**0.5 + 0.5) / counts.sum(), 1))

    def occur_in(self, hashes: NDArray[np.uint64]) -> bool:
        """Whether more of these rows are among them than chance would explain."""
        found, size = np.count_nonzero(np.isin(self.hashes, hashes)), len(self.hashes)
        if not found:
            return False
        return bool(
            bdtrc(found - 1, size, -np.expm1(-self.chance * len(hashes) / size)) < _SURPRISE
        )
