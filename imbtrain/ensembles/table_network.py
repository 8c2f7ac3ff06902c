"""The networks of the default table model."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.ensembles.resizable import Resizable

K = dict(
    width=64,
    depth=2,
    noise=0.15,
    ramps=12,
    budget=256,
    gain=1.0,
    gate=3.0,
    act="silu",
    init=1.0,
    drop=0.0,
)


class TableNetworks(Resizable):
    """``size`` perceptrons, run together: from ``(M, B, D)`` to logits ``(M, B, C)``."""

    def __init__(self, size: int, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.size = size
        self.k = dict(K)
        width = K["width"]
        self.direct = nn.Parameter(torch.zeros(size, in_features, width))
        self.ramped = nn.Parameter(torch.zeros(size, 0, width))
        self.gates = nn.Parameter(torch.zeros(size, in_features, 1))
        outputs = [width] * (K["depth"] - 1) + [num_classes]
        self.weights = nn.ParameterList(torch.zeros(size, width, n) for n in outputs)
        self.biases = nn.ParameterList(torch.zeros(size, 1, n) for n in [width, *outputs])
        self.register_buffer("columns", torch.zeros(0, dtype=torch.long))
        self.register_buffer("ramps", torch.zeros(5, size, 0, 1))
        self.register_buffer("noise", torch.zeros(in_features))
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("scale", torch.ones(in_features))

    @torch.no_grad()
    def prepare(self, sample: Tensor | None, active: float, generator: torch.Generator) -> None:
        k = self.k
        for parameter in self.parameters():
            parameter.zero_()
        for weight in [self.direct, *self.weights[:-1]]:
            weight.normal_(generator=generator)
        self.direct.mul_(k["init"])
        self.biases[0].normal_(0, 0.3, generator=generator)
        if sample is None:
            self.scale.fill_(active**-0.5)
            self.direct.mul_(0.1)
            return
        ordered = sample.sort(0).values
        distinct = 1 + ordered.diff(dim=0).count_nonzero(0)
        numeric = distinct > 2
        spread = torch.where(numeric, sample.std(0), ordered[-1] - ordered[0])
        spread = spread.where(spread > 0, 1)
        norm = (sample.var(0) / spread**2).sum().clamp_min(1).rsqrt()
        self.centre.copy_(sample.mean(0))
        self.scale.copy_(norm / spread)
        self.noise.copy_(k["noise"] * spread * numeric)
        count = min(k["ramps"], k["budget"] // max(int(numeric.sum()), 1))
        columns, ramps = [], []
        for column in numeric.nonzero()[:, 0].tolist() if count > 1 else []:
            values, ties = np.unique(ordered[:, column].numpy(), return_counts=True)
            n = min(count, len(values) - 1)
            mass = np.minimum(ties, len(sample) / count)
            place = np.r_[0, (mass[1:] + mass[:-1]).cumsum()]
            levels = (
                np.arange(n + 1)
                + 0.8 * (torch.rand(self.size, n + 1, generator=generator).numpy() - 0.5)
            ) / n
            levels[:, 0], levels[:, -1] = 0, 1
            edges = torch.from_numpy(np.interp(levels, place / place[-1], values)).float()
            slope = 1 / edges.diff().clamp_min(1e-6 * spread[column])
            shift = -edges[:, :-1] * slope
            mean = (sample[:512, column] * slope[..., None] + shift[..., None]).clamp(0, 1).mean(2)
            gain = k["gain"] * norm * 2 / n**0.5
            ramps.append(gain * torch.stack([slope, shift - mean, -mean, 1 - mean]))
            columns += [column] * n
        self.columns = torch.tensor(columns, dtype=torch.long)
        if columns:
            self.ramps = torch.cat(ramps, 2)[..., None]
        self.ramped.data = self.ramped.new_zeros(self.size, len(columns), self.ramped.shape[2])

    def forward(self, x: Tensor) -> Tensor:
        k = self.k
        gates = 1 + k["gate"] * self.gates
        direct = self.direct * (gates * self.scale[:, None])
        if x.is_sparse:
            member, row, column = x._indices()
            starts = torch.searchsorted(
                member * x.shape[1] + row, torch.arange(x.shape[0] * x.shape[1], device=x.device)
            )
            hidden = (
                F.embedding_bag(
                    member * x.shape[2] + column,
                    direct.flatten(0, 1),
                    starts,
                    mode="sum",
                    per_sample_weights=x._values(),
                ).unflatten(0, x.shape[:2])
                + self.biases[0]
            )
        else:
            if self.training and k["noise"]:
                x = torch.addcmul(x, torch.randn_like(x[:1]), self.noise)
            hidden = torch.baddbmm(self.biases[0], x - self.centre, direct)
            if len(self.columns):
                slope, shift, low, high = self.ramps
                ramps = (
                    x.mT.contiguous()
                    .index_select(1, self.columns)
                    .mul_(slope)
                    .add_(shift)
                    .clamp_min_(low)
                    .clamp_max_(high)
                )
                hidden = torch.baddbmm(hidden, ramps.mT, self.ramped * gates[:, self.columns])
        for weight, bias in zip(self.weights, list(self.biases)[1:], strict=True):
            hidden = getattr(F, k["act"])(hidden)
            if self.training and k["drop"]:
                hidden = hidden * F.dropout(torch.ones_like(hidden[:1]), k["drop"])
            hidden = torch.baddbmm(bias, hidden, weight, alpha=weight.shape[1] ** -0.5)
        return hidden
