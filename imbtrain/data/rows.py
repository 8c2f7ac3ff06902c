"""Encoded rows, with all that belongs to each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from imbtrain.costs import CostMatrix

_SCORING_CELLS = 2**21


@dataclass
class Rows:
    """Features ``x``, class indices ``y`` and ``costs``.

    Attributes:
        weights: How many real-life rows each row stands for.
        groups: Equal for rows that must stay on one side of a split.
        times: The rows' order in time.
    """

    x: Tensor | csr_array
    y: Tensor
    costs: CostMatrix
    weights: Tensor | None = None
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: NDArray[np.intp]) -> "Rows":
        fields: dict[str, Any] = {k: v[index] for k, v in vars(self).items() if v is not None}
        return Rows(**fields)

    def dataset(self, *, training: bool = False, costs: bool = False) -> Dataset[Any]:
        """Items of ``x``, ``y``, the row's weight if it has one, and if asked for its costs.

        Training weights average 1 in each class. They then correct the mix within a class, and
        leave the mix between classes to rebalancing and calibration.
        """
        fields = [self.y]
        if self.weights is not None:
            means = (self.y.bincount(self.weights) / self.y.bincount())[self.y]
            fields.append((self.weights / means if training else self.weights).float())
        if costs:
            fields.append(self.costs.expand(len(self)).by_action.float())  # MPS has no float64
        if isinstance(self.x, Tensor):
            return TensorDataset(self.x, *fields)
        return SparseDataset(self.x, *fields)


class SparseDataset(Dataset[Any]):
    """A ``TensorDataset`` whose first field is sparse, and made dense a batch at a time."""

    def __init__(self, x: csr_array, *fields: Tensor) -> None:
        self.x, self.fields = x, fields

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return tuple(field[0] for field in self.fetch_batch(np.array([row])))

    def fetch_batch(self, rows: NDArray[np.intp]) -> list[Tensor]:
        return [torch.from_numpy(self.x[rows].toarray()), *(field[rows] for field in self.fields)]


def batch_costs(batch: Any) -> CostMatrix:
    """The costs in a batch of :meth:`Rows.dataset`."""
    return CostMatrix(next(item for item in batch if item.ndim == 3), rows="predicted")


def scoring_batch_size(width: int) -> int:
    return max(64, min(8192, _SCORING_CELLS // width))
