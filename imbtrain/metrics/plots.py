"""Curves on matplotlib axes.

Each function draws on ``ax``, or on new axes, and returns the figure and the axes. With more than
two classes there is a line for each of the ten rarest present.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import TensorLike, as_probabilities, as_tensor
from imbtrain.costs import CostMatrix
from imbtrain.devices import moved
from imbtrain.docstrings import fill_args
from imbtrain.functional.decisions.cost_tables import cost_table
from imbtrain.functional.decisions.expected_cost import expected_costs
from imbtrain.functional.metrics import area_under_precision, area_under_roc, mean_cost
from imbtrain.functional.metrics.curves import class_curve, cost_curve, reliability_curve
from imbtrain.functional.metrics.scores import one_against_rest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Keys = dict[str, dict[str, Any]]

_MOST_LINES = 10  # matplotlib's colours repeat after that
_GUIDE: dict[str, Any] = {"linestyle": ":", "linewidth": 1}


def plot_precision_recall(
    probs: TensorLike,
    labels: TensorLike,
    *,
    actions: TensorLike | None = None,
    precision: float | None = None,
    weights: TensorLike | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> tuple[Any, Axes]:
    """Precision against recall, with the chance level dotted.

    Args:
        probs: Probabilities, ``(N, C)`` or ``(N,)``.
        labels: Class indices, ``(N,)``.
        actions: Mark where these assigned classes, ``(N,)``, operate.
        precision: Mark the best threshold with at least this precision.
        weights: How many real-life rows each row stands for, ``(N,)``.
        names: A name for each class.
        ax: Where to draw. By default, on a new figure.

    Returns:
        The figure and its axes.

    Example:
        >>> figure, ax = plot_precision_recall([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
        >>> ax.get_legend_handles_labels()[1]
        ['Class 1: AP 0.833']
    """
    ax = _axes(ax, "Recall", "Precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    keys: Keys = {"Chance": _GUIDE}
    for index, name, scores, positive, w in _lines(probs, labels, weights, names):
        curve = class_curve(scores, positive, w)
        x, y = curve.recall, curve.precision
        label = f"{name}: AP {area_under_precision(curve):#.3g}"
        (line,) = ax.step(torch.cat([x[:1] * 0, x]), torch.cat([y[:1], y]), label=label)
        ax.axhline(float(curve.total_gain / w.sum()), color=line.get_color(), **_GUIDE)
        if actions is not None:
            flagged = _flagged(actions, index) * w
            found = flagged[positive].sum()
            _mark(ax, found / curve.total_gain, found / flagged.sum(), line, keys)
        if precision is not None:
            _mark(
                ax,
                x[y >= precision][-1:],
                y[y >= precision][-1:],
                line,
                keys,
                f"Best at precision {precision:g}",
            )
    return _finish(ax, keys)


@fill_args(plot_precision_recall)
def plot_roc(
    probs: TensorLike,
    labels: TensorLike,
    *,
    actions: TensorLike | None = None,
    fpr: float | None = None,
    weights: TensorLike | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> tuple[Any, Axes]:
    """Recall against the false-positive rate.

    Args:
        fpr: Mark the best threshold with at most this false-positive rate.

    Returns:
        The figure and its axes.

    Example:
        >>> figure, ax = plot_roc([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
        >>> ax.get_legend_handles_labels()[1]
        ['Class 1: AUC 0.750']
    """
    ax = _axes(ax, "False-positive rate", "Recall", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    keys: Keys = {"Chance": _GUIDE}
    for index, name, scores, positive, w in _lines(probs, labels, weights, names):
        curve = class_curve(scores, positive, w)
        x = torch.stack([curve.lost_above, curve.lost], 1).flatten() / curve.total_loss
        y = torch.stack([curve.gained - curve.steps, curve.gained], 1).flatten() / curve.total_gain
        label = f"{name}: AUC {area_under_roc(curve):.3f}"
        (line,) = ax.plot([0, *x.tolist(), 1], [0, *y.tolist(), 1], label=label)
        if actions is not None:
            flagged = _flagged(actions, index) * w
            alarms, found = flagged[~positive].sum(), flagged[positive].sum()
            _mark(ax, alarms / curve.total_loss, found / curve.total_gain, line, keys)
        if fpr is not None:
            allowed = curve.false_positive_rate <= fpr
            _mark(
                ax,
                curve.false_positive_rate[allowed][-1:],
                curve.recall[allowed][-1:],
                line,
                keys,
                f"Best at a rate of {fpr:g}",
            )
    ax.plot([0, 1], [0, 1], color="grey", **_GUIDE)
    return _finish(ax, keys)


@fill_args(plot_precision_recall)
def plot_cost_curve(
    probs: TensorLike,
    labels: TensorLike,
    costs: CostMatrix,
    *,
    actions: TensorLike | None = None,
    weights: TensorLike | None = None,
    ax: Axes | None = None,
) -> tuple[Any, Axes]:
    """Mean cost against the threshold, for two classes, beside the cost of ``actions``.

    Args:
        probs: Probabilities, ``(N, 2)`` or ``(N,)``.
        costs: One matrix for all rows, or one for each.
        actions: The action taken on each row, ``(N,)``; by default that of least expected cost.
            With per-example costs those follow no single threshold, and can cost less than any.

    Returns:
        The figure and its axes.

    Example:
        >>> costs = CostMatrix.binary(fp=1, fn=9)
        >>> figure, ax = plot_cost_curve([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0], costs)
        >>> ax.get_legend_handles_labels()[1][0]
        'One threshold: 0.25 at best'
    """
    values = as_probabilities(probs).detach()
    thresholds, means = (part.cpu() for part in cost_curve(values, labels, costs, weights))
    if actions is None:
        actions = expected_costs(values, cost_table(costs)).argmin(1)
    paid = float(mean_cost(actions, labels, costs, weights))
    thresholds[0] = 1
    best, idle = float(means.min()), float(means[0])
    ax = _axes(ax, "Threshold", "Mean cost", xscale="log")
    ax.step(thresholds, means, where="post", label=f"One threshold: {_short(best)} at best")
    ax.axhline(paid, color="black", linestyle="--", linewidth=1, label=f"Decisions: {_short(paid)}")
    ax.axhline(idle, color="grey", label=f"No row flagged: {_short(idle)}", **_GUIDE)
    # Flagging every row of a rare event can cost a hundred times more, and would hide the valley.
    bottom = min(best, paid)
    reach = max(idle, paid) - bottom or float(means.max()) - bottom or 1
    shown = thresholds[(means <= bottom + 2 * reach) & (thresholds > 0)]
    valley = max(float(thresholds[means.argmin()]), 1e-9)
    ax.set(xlim=(max(float(shown.min()) / 2, valley / 1000), 1))
    ax.set(ylim=(bottom - 0.1 * reach, bottom + 2 * reach))
    return _finish(ax, {}, "upper right")  # finding the best place would scan every row's point


@fill_args(plot_precision_recall)
def plot_reliability(
    probs: TensorLike,
    labels: TensorLike,
    *,
    weights: TensorLike | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> tuple[Any, Axes]:
    """The actual rate against the predicted one on log axes, with 95% intervals.

    A triangle is the upper bound of a bin with no positives.

    Returns:
        The figure and its axes.

    Example:
        >>> figure, ax = plot_reliability([0.01] * 200, [1] * 10 + [0] * 190)
        >>> ax.get_xlabel(), ax.get_xscale()
        ('Predicted probability', 'log')
    """
    ax = _axes(ax, "Predicted probability", "Actual rate", xscale="log", yscale="log")
    lowest, keys = 0.1, {"Perfect": _GUIDE, "95% interval": {"marker": "|", "linestyle": ""}}
    for _, name, scores, positive, w in _lines(probs, labels, weights, names):
        predicted, actual, low, high = reliability_curve(scores, positive, w)
        seen = actual > 0
        bars = torch.stack([actual - low, high - actual]).clamp_min(0)[:, seen]
        line = ax.errorbar(predicted[seen], actual[seen], bars.numpy(), fmt="o-", label=name)[0]
        ax.plot(predicted[~seen], high[~seen], "v", color=line.get_color(), fillstyle="none")
        if not seen.all():
            keys["No case seen: at most"] = {"marker": "v", "linestyle": "", "fillstyle": "none"}
        lowest = min(lowest, float(predicted.min()), float(actual[seen].min()))
    ax.plot([lowest / 2, 1], [lowest / 2, 1], color="grey", **_GUIDE)
    ax.set(xlim=(lowest / 2, 1.2), ylim=(lowest / 2, 1.2))
    return _finish(ax, keys)


@fill_args(plot_precision_recall)
def plot_summary(
    probs: TensorLike,
    labels: TensorLike,
    *,
    actions: TensorLike | None = None,
    weights: TensorLike | None = None,
    axes: Sequence[Axes] | None = None,
) -> tuple[Any, Sequence[Axes]]:
    """Precision-recall, ROC and reliability side by side.

    Args:
        axes: Three axes to draw on. By default, those of a new figure.

    Returns:
        The figure and its three axes.

    Example:
        >>> figure, axes = plot_summary([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
        >>> [ax.get_ylabel() for ax in axes]
        ['Precision', 'Recall', 'Actual rate']
    """
    left, middle, right = _new_axes(3) if axes is None else axes
    plot_precision_recall(probs, labels, actions=actions, weights=weights, ax=left)
    plot_roc(probs, labels, actions=actions, weights=weights, ax=middle)
    plot_reliability(probs, labels, weights=weights, ax=right)
    return left.figure, (left, middle, right)


def _lines(
    probs: TensorLike, labels: TensorLike, weights: TensorLike | None, names: Sequence[str] | None
) -> Iterator[tuple[int, str, Tensor, Tensor, Tensor]]:
    sized = (
        (size, index, scores, positive, w)
        for index, scores, positive, w in one_against_rest(probs, labels, weights)
        if (size := float(w[positive].sum()))
    )
    for _, index, scores, positive, w in heapq.nsmallest(_MOST_LINES, sized):
        # matplotlib reads text between dollar signs as maths, and hides labels that start with _.
        name = f"Class {index if names is None else names[index]}".replace("$", r"\$")
        yield index, name, scores.cpu(), positive.cpu(), moved(w, "cpu", torch.float64)


def _short(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def _flagged(actions: TensorLike, index: int) -> Tensor:
    chosen = as_tensor(actions, "actions").cpu()
    return chosen[:, index] == 1 if chosen.shape[1:] > (1,) else chosen.flatten() == index


def _mark(ax: Axes, x: Tensor, y: Tensor, line: Any, keys: Keys, name: str = "Decisions") -> None:
    shape = "s" if name != "Decisions" and "Decisions" in keys else "o"
    keys[name] = {"marker": shape, "linestyle": "", "markeredgecolor": "black"}
    ax.plot(x.flatten(), y.flatten(), color=line.get_color(), zorder=3, **keys[name])


def _new_axes(count: int) -> Any:
    from matplotlib import pyplot

    return pyplot.subplots(1, count, figsize=(4.5 * count, 4), layout="constrained")[1]


def _axes(ax: Axes | None, xlabel: str, ylabel: str, **settings: Any) -> Axes:
    ax = _new_axes(1) if ax is None else ax
    ax.set(xlabel=xlabel, ylabel=ylabel, **settings)
    return ax


def _finish(
    ax: Axes, keys: Keys, place: Literal["best", "upper right"] = "best"
) -> tuple[Any, Axes]:
    """The legend has each line, then in grey the ``keys`` to marks that every class has."""
    from matplotlib.lines import Line2D

    if lines := ax.get_legend_handles_labels()[0]:
        marks = [Line2D([], [], color="grey", label=name, **style) for name, style in keys.items()]
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18), "ncols": 2}
        where = below if len(lines) > 3 else {"loc": place}  # or it would hide the lines
        ax.legend(handles=[*lines, *marks], fontsize="small", **where)
    return ax.figure, ax
