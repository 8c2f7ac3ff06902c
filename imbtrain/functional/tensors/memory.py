"""Allocate large results, and work through them in blocks that suit the caches."""

from collections.abc import Iterable

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

# Elements in a block of rows that stays in the cache from one operation to the next.
BLOCK = 2**18
# Elements in one matrix of distances, which should stay in the last-level cache.
TILE = 2**22
# Multiplications that take some seconds on a CPU.
_LONG_JOB = 10**12


def join(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Concatenate the first members of some pairs, and the second."""
    first, second = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (torch.cat(first), torch.cat(second))


def allocate(shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on the device of ``like``, by default of its type too."""
    dtype = dtype or like.dtype
    size = torch.Size(shape).numel() * dtype.itemsize
    if not like.is_cpu or size < 2**22:
        return like.new_empty(shape, dtype=dtype)
    # NumPy asks Linux for huge pages and torch does not, so this fills several times faster.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def blocks(rows: int, size: int, work: int = 0) -> Iterable[slice]:
    """Slices of ``size`` rows, with a progress bar if ``work`` multiplications will take long."""
    size = max(size, 1)
    slices = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    console = Console(stderr=True) if work >= _LONG_JOB else None
    if console and console.is_terminal:
        return track(slices, "Finding neighbours", console=console, transient=True)
    return slices
