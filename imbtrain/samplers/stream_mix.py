"""Notice a stream whose order keeps a bounded buffer from giving the mix that was asked for."""

import numpy as np
from scipy.special import kl_div

# Twice this is a Poisson deviance that chance exceeds about once in 10**12 counts.
_SURPRISE = 25


class MixCheck:
    """Stops a stream that is plainly not shuffled, once too many of its rows are out of place.

    A shuffled stream is never stopped, and one with bursts only if they spoil much of the pass.

    Attributes:
        is_unsettled: Whether the latest window was unlike the earlier ones, so that only the next
            can tell if it began a run.
    """

    def __init__(self, buffer_size: int) -> None:
        self.buffer_size = buffer_size
        self.is_clumped = self.is_unsettled = False
        self.lopsided = self.owed = self.wanted = 0

    def note(
        self, read: np.ndarray, seen: np.ndarray, sent: np.ndarray, given: np.ndarray, owed: int
    ) -> None:
        """Take in one window.

        Args:
            read: Its rows of each class, and ``seen`` those of all windows so far.
            sent: The rows of each class that it passed on, and ``given`` all so far.
            owed: The rows that are due but were dropped, or have not come.
        """
        self.is_unsettled = bool(_is_surprising(read, seen, factor=1).any())
        self.is_clumped |= bool(_is_surprising(read, seen).any())
        if sent.any() and _is_surprising(sent, given).any():
            self.lopsided += sent.sum()
        self.owed, self.wanted = owed, given.sum() + owed
        # A burst may yet be made up for, but not one class taking over from another.
        leader, before = read.argmax(), seen - read
        if read[leader] > 0.9 * read.sum() and 2 * before[leader] < before.sum():
            self.finish(tolerated=0)
        elif self.owed + self.lopsided > max(4 * self.buffer_size, self.wanted / 2):
            self._stop_if_clumped()

    def finish(self, tolerated: float = 1 / 3) -> None:
        if self.owed > self.wanted / 10 or self.lopsided > tolerated * self.wanted:
            self._stop_if_clumped()

    def _stop_if_clumped(self) -> None:
        if self.is_clumped:
            raise ValueError(
                f"The stream's classes come in long runs, as when it is sorted by class, so "
                f"buffer_size={self.buffer_size} cannot give the mix: of {self.wanted:,} rows due, "
                f"{self.owed:,} are missing and {self.lopsided:,} came with too few of the other "
                "classes. Shuffle or interleave the source, or raise buffer_size to span the runs."
            )


def _is_surprising(counts: np.ndarray, totals: np.ndarray, factor: float = 2) -> np.ndarray:
    """For each class, whether ``counts`` are off its share of ``totals`` by this ``factor``."""
    expected = totals * (counts.sum() / totals.sum())
    is_far = (counts < expected / factor) | (counts > factor * expected)
    return is_far & (kl_div(counts, expected) > _SURPRISE)
