"""Fit a head's last layer to the bank, whatever the learning rate that the user gave it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from imbtrain.devices import cpu_fallback
from imbtrain.embedding.scoring import SetLoss
from imbtrain.functional.rules import uniform

STEPS, _REAL_ROWS = 80, 128
# Of the weights' squared distance from where they began, against the summed loss of the bank.
_RIDGE = 150.0
_LR, _BIAS_LR = 0.12, 0.1
# The mean of the trained head and the fitted one does better than either.
_SHARE = 0.5
_LEAST_COSINE, _BALANCING_STEPS = 0.05, 20
_TEMPERATURES = (0.35, 0.5, 0.7, 1.0, 1.4, 2.0)


class Scored(NamedTuple):
    """Inputs of the last layer, ``(S, D)``, and their loss."""

    features: Tensor
    loss: SetLoss


def weights_of(layer: nn.Linear) -> Tensor:
    """The weights in float32, with the bias or zeros as a last column."""
    bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
    return torch.cat([layer.weight, bias[:, None]], 1).detach().float()


def write_weights(layer: nn.Linear, weights: Tensor) -> None:
    # Through .data, so that a graph that still awaits its backward pass stays usable.
    layer.weight.data.copy_(weights[:, :-1])
    if layer.bias is not None:
        layer.bias.data.copy_(weights[:, -1])


def refitted(
    layer: nn.Linear,
    start: Tensor,
    real: Scored,
    synthetic: Scored | None,
    synthetic_rows: int,
    generator: torch.Generator,
) -> Tensor:
    """New weights for ``layer``, from a logistic regression with a ridge.

    The ridge draws them towards ``start`` if that was pretrained, and else towards 0.

    Args:
        layer: Its weights are where the search begins.
        start: The weights that it had before training, as :func:`weights_of` gives them.
        real: The banked rows.
        synthetic: Rows made from them, with the synthetic loss's weight in their own.
        synthetic_rows: How many of those each step takes.
        generator: Picks the rows of each step.
    """
    basis = _Basis(real, layer.bias is not None)
    current, sets = weights_of(layer), [(real, _REAL_ROWS)]
    sets += [] if synthetic is None else [(synthetic, synthetic_rows)]
    batches = []
    for (features, loss), size in sets:
        rows = (uniform((STEPS, size), generator, features.device) * len(features)).long()
        batches.append((basis.inputs(features), loss, rows.clamp_(max=len(features) - 1)))

    ridge = torch.full_like(current[0], _RIDGE / len(real.features))
    ridge[-1:] *= batches[0][0][:, -1].var()  # 0 for a true bias, and not for its stand-in
    point, home = basis.into(current), basis.into(start) * _knows_classes(start, real)
    optimizer = torch.optim.Adam([point.requires_grad_()], fused=True)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = basis.lr * (1 - step / STEPS)
        losses = [loss(x[rows[step]] @ point.T, rows[step]).mean() for x, loss, rows in batches]
        (gradient,) = torch.autograd.grad(losses, point)
        point.grad = gradient.addcmul_(point.detach() - home, ridge)
        optimizer.step()
    return current.lerp(basis.out_of(point.detach()), _SHARE)


def balancing_bias(logits: Tensor, labels: Tensor, log_target: Tensor) -> Tensor:
    """What to add to each class's logit so that rows at the target mix are scored at that mix."""
    counts = labels.bincount(minlength=len(log_target))
    wanted = log_target.where(counts > 0, -torch.inf).softmax(0)
    weights, bias = (wanted / counts)[labels], torch.zeros_like(wanted)
    for _ in range(_BALANCING_STEPS):
        scored = weights @ (logits + bias).softmax(1)
        bias += (wanted / scored).log().where(counts > 0, 0).nan_to_num().clamp(-1, 1)
    return bias - bias.mean()


def _knows_classes(start: Tensor, real: Scored) -> Tensor:
    """Whether each class's weights in ``start`` point to its rows, as random ones would not."""
    rows, labels = real.features - real.features.mean(0), real.loss.labels[:, 0]
    weights = start[:, :-1] if len(start) > 1 else torch.cat([-start, start])[:, :-1]
    sums = torch.zeros_like(weights).index_add_(0, labels, rows)
    chance = 3 * weights.square().mean().sqrt() * sums.norm()
    # An encoder leans a little towards even a random head.
    slight = _LEAST_COSINE * weights[labels].norm() * rows.norm()
    return (weights * sums).sum() > chance.maximum(slight)


def is_worse(new: Tensor, old: Tensor, fresh: Scored) -> bool:
    """Whether rows that the fit never saw favour the ``old`` weights by over a standard error.

    Each is judged at its best temperature, since a ridge lowers confidence and that does no harm.
    """
    if not new.isfinite().all():
        return True
    losses = []
    for weights in (new, old):
        logits = torch.addmm(weights[:, -1], fresh.features, weights[:, :-1].T)
        by_temperature = torch.stack([fresh.loss(logits / value) for value in _TEMPERATURES])
        losses.append(by_temperature[by_temperature.sum(1).argmin()])
    gaps = losses[0] - losses[1]
    return bool(gaps.sum() > (gaps - gaps.mean()).norm() + 1e-3 * len(gaps))


class _Basis:
    """Coordinates in which one learning rate and one ridge suit any embedding.

    Rows are centred, and scaled by their usual distance from their class's mean: the distance
    between classes can be far larger.
    """

    def __init__(self, real: Scored, has_bias: bool) -> None:
        rows, labels = real.features, real.loss.labels[:, 0]
        sums = rows.new_zeros(len(real.loss.offset), rows.shape[1]).index_add_(0, labels, rows)
        means = sums / labels.bincount(minlength=len(sums)).clamp(min=1)[:, None]
        self.centre, self.lr = rows.mean(0), _LR / rows.shape[1] ** 0.5
        within, overall = ((rows - at).square().mean(1) for at in (means[labels], self.centre))
        self.scale = within.quantile(0.5).maximum(1e-3 * overall.quantile(0.5)).sqrt() + 1e-12
        self.level = _BIAS_LR / self.lr
        # With no bias, a direction in which all rows lie about equally far stands in for one.
        self.stand_in = None if has_bias else _constant_direction(rows)

    def inputs(self, rows: Tensor) -> Tensor:
        ones = rows.new_ones(len(rows)) if self.stand_in is None else rows @ self.stand_in
        centred = (rows - ones[:, None] * self.centre) / self.scale
        return torch.cat([centred, self.level * ones[:, None]], 1)

    def into(self, weights: Tensor) -> Tensor:
        bias = weights[:, :-1] @ self.centre + weights[:, -1]
        return torch.cat([weights[:, :-1] * self.scale, bias[:, None] / self.level], 1)

    def out_of(self, point: Tensor) -> Tensor:
        weights = point[:, :-1] / self.scale
        bias = (point[:, -1] * self.level - weights @ self.centre)[:, None]
        if self.stand_in is not None:
            weights, bias = weights + bias * self.stand_in, torch.zeros_like(bias)
        return torch.cat([weights, bias], 1)


@cpu_fallback()
def _constant_direction(rows: Tensor) -> Tensor:
    """The ``u`` for which ``rows @ u`` is nearest to 1, by ridge regression."""
    moments = rows.double().T @ rows.double() / len(rows)
    moments.diagonal().add_(1e-2 * rows.var(0).mean() + 1e-12)
    return torch.linalg.solve(moments, rows.double().mean(0)).float()
