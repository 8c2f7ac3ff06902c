"""A piecewise-linear encoding of numbers, which lets a small network bend sharply."""

import numpy as np
import torch
from torch import Tensor

from imbtrain.ensembles.table.resizable import Resizable

COUNT = 10  # ramps for each column
_JITTER = 0.8  # how far the members' edges differ, as a share of a bin


class PiecewiseLinear(Resizable):
    """Each member's chosen columns as ramps, which rise by 1 across one quantile bin each.

    Reference:
        Gorishniy, Rubachev and Babenko (2022), On Embeddings for Numerical Features in Tabular
        Deep Learning.
    """

    columns: Tensor
    slopes: Tensor
    shifts: Tensor
    means: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.zeros(size, 0, 1, dtype=torch.long))
        for name in ("slopes", "shifts", "means"):
            self.register_buffer(name, torch.zeros(size, 0, COUNT, 1))

    def fit(self, sample: Tensor, columns: Tensor, generator: torch.Generator) -> None:
        """Place the bins of each member's ``columns``, ``(M, J)``, by standardised rows."""
        jitter = torch.rand(*columns.shape, COUNT + 1, generator=generator) - 0.5
        edges = (torch.arange(COUNT + 1) + _JITTER * jitter) / COUNT
        edges[..., 0], edges[..., -1] = 0, 1
        for column in columns.unique():
            where = columns == column
            edges[where] = _quantiles(sample[:, column], edges[where])
        slopes = 1 / edges.diff().clamp_min(1e-4)[..., None]
        shifts = -edges[..., :-1, None] * slopes
        means = (sample.T[columns][:, :, None] * slopes + shifts).clamp(0, 1).mean(3, keepdim=True)
        self.assign(columns=columns[..., None], slopes=slopes, shifts=shifts, means=means)

    def forward(self, x: Tensor) -> Tensor:
        """From ``(M, B, D)`` to centred ramps, ``(M, B, J * COUNT)``."""
        # With rows last, each of these passes runs along memory. addcmul would not be vectorised.
        values = x.mT.gather(1, self.columns.expand(-1, -1, x.shape[1]))[:, :, None]
        ramps = (values * self.slopes).add_(self.shifts).clamp_(0, 1).sub_(self.means)
        return ramps.flatten(1, 2).mT


def _quantiles(values: Tensor, levels: Tensor) -> Tensor:
    """Quantiles in which no value counts for more than a bin, so a mostly-zero column gets bins."""
    distinct, ties = np.unique(values.numpy(), return_counts=True)
    mass = np.minimum(ties, len(values) / COUNT)
    places = np.r_[0, (mass[1:] + mass[:-1]).cumsum()]
    return torch.from_numpy(np.interp(levels.numpy(), places / places[-1], distinct)).float()
