"""The networks of the default table model."""

from functools import partial

import torch
from torch import Tensor, nn

from imbtrain.ensembles.table.piecewise import COUNT, PiecewiseLinear
from imbtrain.ensembles.table.resizable import Resizable
from imbtrain.training.rows import Features

_WIDTH = 64
_BINNED_COLUMNS = 20
# Bins and gates learn this many times as fast as the other weights.
_BIN_PACE, _GATE_PACE = 3 / COUNT**0.5, 2.0
# A column starts with a scale of (importance over the mean + floor) ** power.
_IMPORTANCE_FLOOR, _IMPORTANCE_POWER = 0.05, 0.75
# A rare sparse column is seldom corrected, so it must not start out with a strong opinion.
_SPARSE_START = 0.1
_BROAD = 8  # columns in use, from which on the noise is at its full strength


class TableNetworks(Resizable):
    """``size`` perceptrons that run together: from ``(M, B, D)``, dense or sparse, to logits.

    Each column passes through a learnt gate, and the most important numbers through bins too.
    Weights start at unit variance and are scaled down where they are used, so that one learning
    rate suits layers of any width.

    Reference:
        Holzmüller, Grinsztajn and Steinwart (2024), Better by Default: Strong Pre-Tuned MLPs and
        Boosted Trees on Tabular Data.
    """

    centre: Tensor
    spread: Tensor
    noise: Tensor
    scales: Tensor

    def __init__(self, size: int, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.size, self.bins = size, PiecewiseLinear(size)
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("spread", torch.ones(in_features))
        self.register_buffer("noise", torch.zeros(in_features))
        self.register_buffer("scales", torch.ones(size, in_features, 1))
        self.gates = nn.Parameter(torch.zeros(size, in_features, 1))
        self.direct = nn.Parameter(torch.zeros(size, in_features, _WIDTH))
        self.binned = nn.Parameter(torch.zeros(size, 0, COUNT, _WIDTH))
        self.hidden = nn.Parameter(torch.zeros(size, _WIDTH, _WIDTH))
        self.output = nn.Parameter(torch.zeros(size, _WIDTH, num_classes))
        self.first_bias, self.hidden_bias, self.output_bias = (
            nn.Parameter(torch.zeros(size, 1, width)) for width in (_WIDTH, _WIDTH, num_classes)
        )

    def prepare(self, sample: Features, importances: Tensor, noise: float, seed: int) -> None:
        """Fit the inputs' scales to a sample of the training rows, and draw the first weights.

        Args:
            sample: Rows with the class mix of the batches.
            importances: Of each column for each member, ``(M, D)``.
            noise: What training adds to each number, in standard deviations.
            seed: Of the weights and the bins.
        """
        generator = torch.Generator().manual_seed(seed)
        normal = partial(torch.randn, generator=generator)
        shares = importances / importances.mean(1, keepdim=True).clamp_min(1e-30)
        scales = (shares + _IMPORTANCE_FLOOR) ** _IMPORTANCE_POWER
        direct = normal(self.direct.shape)
        if isinstance(sample, Tensor):
            sample, numeric = self._standardise(sample)
            self.assign(noise=noise * numeric)
            chosen = (scales * numeric).topk(min(int(numeric.sum()), _BINNED_COLUMNS)).indices
            self.bins.fit(sample, chosen, generator)
            squares = sample.square().mean(0)
        else:
            direct *= _SPARSE_START
            squares = torch.from_numpy(sample.power(2).mean(0)).float()
        variance = scales.square() @ squares
        self.assign(
            scales=(scales * variance.where(variance > 0, 1).rsqrt()[:, None])[..., None],
            direct=direct,
            binned=torch.zeros(*self.bins.slopes.shape[:3], _WIDTH),
            first_bias=0.3 * normal(self.first_bias.shape),
            hidden=normal(self.hidden.shape),
        )

    def forward(self, x: Tensor) -> Tensor:
        gates = (1 + _GATE_PACE * self.gates) * self.scales
        hidden = self._read_sparse(x, gates) if x.is_sparse else self._read(x, gates)
        for weight, bias in ((self.hidden, self.hidden_bias), (self.output, self.output_bias)):
            hidden = torch.baddbmm(bias, hidden.relu(), weight, alpha=_WIDTH**-0.5)
        return hidden

    def _standardise(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised sample, and which columns have more than two values."""
        ordered = sample.sort(0).values
        numeric = ordered.diff(dim=0).count_nonzero(0) > 1
        # Scaled by its deviation, a rare category would drown out the other columns.
        spread = torch.where(numeric, sample.std(0), ordered[-1] - ordered[0])
        centre, spread = sample.mean(0), spread.where(spread > 0, 1)
        self.assign(centre=centre, spread=spread)
        return (sample - centre) / spread, numeric

    def _read(self, x: Tensor, gates: Tensor) -> Tensor:
        x = (x - self.centre).div_(self.spread)
        if self.training:  # members hold different rows, so one draw serves them all
            x.addcmul_(torch.randn_like(x[0]) * self.noise, _breadth(gates.detach()))
        hidden = torch.baddbmm(self.first_bias, x, self.direct * gates)
        binned = self.binned * gates.gather(1, self.bins.columns)[..., None]
        return torch.baddbmm(hidden, self.bins(x), binned.flatten(1, 2), alpha=_BIN_PACE)

    def _read_sparse(self, x: Tensor, gates: Tensor) -> Tensor:
        (size, rows, width), (member, row, column) = x.shape, x.indices()
        cells = member * width + column
        starts = torch.searchsorted(member * rows + row, torch.arange(size * rows, device=x.device))
        values = x.values() * gates.flatten().index_select(0, cells)
        sums = nn.functional.embedding_bag(
            cells, self.direct.flatten(0, 1), starts, mode="sum", per_sample_weights=values
        )
        return sums.unflatten(0, (size, rows)) + self.first_bias


def _breadth(gates: Tensor) -> Tensor:
    """From 0 to 1, how many columns each member relies on, ``(M, 1, 1)``.

    Noise keeps a network from memorising rows by many columns. Where a few columns decide, it would
    only blur their rule.
    """
    squares = gates.float().square()
    used = squares.sum(1, keepdim=True).square() / squares.square().sum(1, keepdim=True).clamp_min(
        1e-30
    )
    return (used / _BROAD).clamp_max(1).to(gates)
