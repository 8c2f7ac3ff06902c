"""95% intervals for an evaluation's figures, from drawing its rows' weights again.

This is the Bayesian bootstrap, with one imagined row of each class that goes wrong for one end of
an interval and right for the other. For a plain share that gives Clopper and Pearson's interval.
So a recall of 12 in 12 does not get the interval 1 to 1, as it would from resampled rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

from imbtrain.experiment.evaluation.decided import DecidedRows
from imbtrain.functional.metrics import area_under_precision, area_under_roc
from imbtrain.functional.metrics.curves import Curve
from imbtrain.training.splits import stretches

_UNITS, _DRAWS = 500, 800
_STRETCHES = 30  # of time, within which rows may be alike
_THRESHOLDS = 200
_IMAGINED_UNITS = 4
_VARIANTS = [[0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]]


class Draws:
    """The rows with the imagined ones, dealt to a few hundred units, and weights for the units.

    Every figure is a function of sums over rows, so all draws take one matrix product.
    """

    def __init__(self, evaluation: DecidedRows) -> None:
        self.rows, imagined = _with_imagined_rows(evaluation)
        units = _units(evaluation)
        self.count = int(units.max()) + 1 + _IMAGINED_UNITS
        self.units = torch.cat([torch.from_numpy(units), self.count - _IMAGINED_UNITS + imagined])
        # Few units show their own spread only roughly, which Student's t allows for.
        real = max(self.count - _IMAGINED_UNITS, 3)
        variances = np.ones(self.count)
        variances[:-_IMAGINED_UNITS] = (
            (stdtrit(real - 1, 0.975) / 1.96) ** 2 * (real + 1) / (real - 1)
        )
        drawn = np.random.default_rng(0).gamma(1 / variances, variances, (_DRAWS, self.count))
        drawn /= drawn[:, :-_IMAGINED_UNITS].mean(1, keepdims=True)
        # With no imagined rows, with those that go wrong, and with those that go right.
        self.weights = torch.from_numpy(drawn).repeat(3, 1, 1)
        self.weights[..., -_IMAGINED_UNITS:] *= torch.tensor(_VARIANTS)[:, None]
        # For a figure over many classes, whose imagined rows would not all go one way.
        self._scale = torch.ones(self.count, 1)
        self._scale[-_IMAGINED_UNITS:] = (2 / len(evaluation.schema.classes)) ** 0.5

    def sums(self, places: Tensor, values: Tensor, size: int, *, by_class: bool = False) -> Tensor:
        """In each draw, the sum of the rows' ``values`` at each of ``size`` places."""
        by_unit = (self.units * size + places).bincount(values, self.count * size).view(-1, size)
        return self.weights @ (by_unit if by_class else by_unit * self._scale)

    def ranking(self, classes: list[int]) -> dict[str, Tensor]:
        """Average precision and ROC AUC in each draw, less their value on the rows as they are."""
        changes = torch.stack([self._ranking(label) for label in classes]).mean(0)
        return {"ap": changes[0], "roc_auc": changes[1]}

    def _ranking(self, label: int) -> Tensor:
        scores, masses = self.rows.scores[:, label].contiguous(), self.rows.masses
        is_own = self.rows.labels == label
        own = scores[is_own].unique()
        edges = own[torch.linspace(0, len(own) - 1, min(len(own), _THRESHOLDS)).round().long()]
        places = len(edges) - torch.searchsorted(edges, scores, right=True)
        size, is_real = len(edges) + 1, self.units < self.count - _IMAGINED_UNITS
        places += size * ~is_own
        as_is = places.bincount(masses * is_real, 2 * size)
        sums = torch.cat([as_is[None], self.sums(places, masses, 2 * size).flatten(0, 1)])
        gained, lost = sums.unflatten(1, (2, size)).cumsum(2).unbind(1)
        curve = Curve(gained, gained, lost + 1e-300, lost, gained[:, -1], lost[:, -1])
        measures: list[Callable[[Curve], Tensor]] = [area_under_precision, area_under_roc]
        areas = torch.stack([torch.vmap(measure)(curve) for measure in measures])
        changes = (areas[:, 1:] - areas[:, :1]).unflatten(1, (3, -1))
        # Each row counts itself in its precision, which flatters a class of few rows. A whole
        # imagined row makes up for that, and a share of one does not.
        own_share = masses[is_own & is_real].mean() / (gained[0] + lost[0]).clamp_min(1e-300)
        flattery = (
            gained[0].diff(prepend=gained.new_zeros(1)) @ own_share.clamp_max(1) / gained[0, -1]
        )
        changes[0, 1] -= (1 - self._scale[-1, 0]) * flattery
        return changes


def interval(draws: Tensor) -> Tensor:
    """The lower and upper ends ``(2, ...)``, from a figure's draws ``(3, D, ...)``."""
    ends = draws.nanquantile(draws.new_tensor([0.025, 0.975]), 1)
    low, high = ends[0].nan_to_num(torch.inf).amin(0), ends[1].nan_to_num(-torch.inf).amax(0)
    return torch.stack([low, high]).nan_to_num(torch.nan, torch.nan, torch.nan)


def _units(evaluation: DecidedRows) -> NDArray[np.intp]:
    """Rows that are not independent share a unit. The rare rows are spread evenly."""
    labels, groups = evaluation.labels.numpy(), evaluation.groups
    if evaluation.times is not None and len(np.unique(evaluation.times)) >= _STRETCHES // 2:
        groups = stretches(evaluation.times, _STRETCHES, groups)
    member = np.unique(np.arange(len(labels)) if groups is None else groups, return_inverse=True)[1]
    has_rare = np.bincount(member, labels != np.bincount(labels).argmax()) > 0
    order = np.lexsort((np.random.default_rng(0).random(len(has_rare)), has_rare))
    return order.argsort()[member] % _UNITS


def _with_imagined_rows(evaluation: DecidedRows) -> tuple[DecidedRows, Tensor]:
    """Two more rows of each class, as heavy as a group and as costly as any, and their units."""
    labels, masses = evaluation.labels, evaluation.masses
    classes, options = labels.unique(), evaluation.costs.given(labels)
    stakes = options.amax(1) - options.amin(1)
    groups = np.arange(len(labels)) if evaluation.groups is None else evaluation.groups
    models, weights = [], []
    for label in classes:
        rows = (labels == label).nonzero()[:, 0]
        models.append(rows[stakes[rows].argmax()])
        totals = np.bincount(np.unique(groups[rows.numpy()], return_inverse=True)[1], masses[rows])
        weights.append(totals @ totals / totals.sum())
    count = len(evaluation.schema.classes)
    taken_for = torch.cat([(classes + 1) % count, classes])
    rows = torch.cat([torch.arange(len(labels)), torch.stack(models).repeat(2)])
    more = replace(
        evaluation,
        labels=labels[rows],
        costs=evaluation.costs[rows],
        weights=torch.cat([masses, torch.tensor(weights).repeat(2)]),
        scores=torch.cat([evaluation.scores, 3 * torch.eye(count)[taken_for] - 1]),
        actions=torch.cat(
            [evaluation.actions, torch.tensor(evaluation.schema.plain_actions)[taken_for]]
        ),
    )
    return more, torch.cat([classes % 2, 2 + classes % 2])
