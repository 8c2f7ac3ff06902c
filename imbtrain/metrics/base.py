"""The base of every imbtrain metric."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from imbtrain.checks import TensorLike
from imbtrain.costs import CostMatrix, check_costs, check_shared_costs
from imbtrain.devices import moved_like
from imbtrain.docstrings import fill_args
from imbtrain.functional.decisions.cost_tables import missing_costs
from imbtrain.functional.metrics import average_precision
from imbtrain.functional.metrics.scores import read_scored_rows
from imbtrain.functional.tensors.weights import as_weights

_OPTIONS = (
    "compute_on_cpu", "compute_with_cache", "sync_on_compute", "dist_sync_on_step",
    "process_group", "dist_sync_fn", "distributed_available_fn",
)  # fmt: skip


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    # torchmetrics' own gather needs one type and rank of tensor, which an idle process lacks.
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, state.cpu(), group)
    return [torch.cat([part for part in parts if part.numel()] or parts).to(state.device)]


class Metric(torchmetrics.Metric):
    """A metric whose states are lists of tensors, which keep their precision in a half model."""

    is_differentiable = False
    full_state_update = False
    _states: tuple[str, ...]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Takes torchmetrics' options from the ``arguments`` of a subclass's constructor."""
        super().__init__(**{name: arguments[name] for name in _OPTIONS})
        self.dist_sync_fn = self.dist_sync_fn or _gather
        for name in self._states:
            self.add_state(name, [], dist_reduce_fx="cat")

    def _copy_state_dict(self) -> dict[str, Any]:
        # forward() would clone every stored batch at every call, though none is ever changed.
        return {name: copy.copy(state) for name, state in self.metric_state.items()}


class HasCosts(Metric):
    """A metric with costs to use where a batch brings none.

    Args:
        costs: The costs to use where a batch brings none.
        compute_on_cpu: Keep what has been added on the CPU, to spare a GPU's memory.
        compute_with_cache: Remember the result of ``compute`` until the next ``update``.
        sync_on_compute: Gather all ranks' rows in ``compute``.
        dist_sync_on_step: Also gather them for the value that each call returns.
        process_group: The ranks to gather from. By default all.
        dist_sync_fn: Gathers a state from the ranks. The default allows for ranks with no rows.
        distributed_available_fn: Tells whether there are ranks to gather from.
    """

    def __init__(
        self,
        costs: CostMatrix | None = None,
        *,
        compute_on_cpu: bool = False,
        compute_with_cache: bool = True,
        sync_on_compute: bool = True,
        dist_sync_on_step: bool = False,
        process_group: Any = None,
        dist_sync_fn: Callable[..., Any] | None = None,
        distributed_available_fn: Callable[[], bool] | None = None,
    ) -> None:
        super().__init__(locals())
        self.costs = None if costs is None else self._checked(costs)
        # A MetricCollection merges metrics whose states agree after one batch. Those of
        # different costs do agree if that batch has no positives, so this keeps them apart.
        digest = hashlib.sha256(b"" if costs is None else costs.by_action.cpu().numpy().tobytes())
        self.add_state("costs_digest", torch.tensor(list(digest.digest())), dist_reduce_fx="max")

    def _checked(self, costs: CostMatrix) -> CostMatrix:
        return check_shared_costs(costs, type(self).__name__)

    def _costs(self, given: CostMatrix | None) -> CostMatrix:
        costs = self.costs if given is None else given
        if costs is None:
            raise missing_costs(self)
        return check_costs(costs)


class TotalsMetric(Metric):
    """A metric of sums over the rows."""

    totals: list[Tensor]
    _states = ("totals",)

    def compute(self) -> Tensor:
        if not len(self.totals):
            return torch.tensor(torch.nan)
        return self._from_totals(dim_zero_cat(self.totals).sum(0))

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw the value, or several over time.

        Args:
            val: A result of ``compute``, or a list of them. By default the present one.
            ax: Where to draw. By default, on a new figure.

        Returns:
            The figure and its axes.

        Example:
            >>> from imbtrain import GMean
            >>> figure, ax = GMean().plot([torch.tensor(0.5), torch.tensor(0.7)])
        """
        return self._plot(val, ax)

    def _add(self, totals: Tensor) -> None:
        # With compute_on_cpu, the sum so far has left the device.
        self.totals = [sum((moved_like(part, totals) for part in self.totals), totals[None])]

    def _from_totals(self, totals: Tensor) -> Tensor:
        raise NotImplementedError


class RowsMetric(Metric):
    """A metric that keeps every row, since bins blur the scores of a rare event."""

    probs: list[Tensor]
    _states: tuple[str, ...] = ("probs", "labels", "weights")

    @fill_args(average_precision)
    def update(
        self, probs: TensorLike, target: TensorLike, weights: TensorLike | None = None
    ) -> None:
        """Add a batch.

        Args:
            target: Class indices, ``(N,)``, or 0 and 1 for each label, ``(N, L)``.
        """
        self._keep(probs, target, weights)

    @fill_args(TotalsMetric.plot)
    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw this metric's curve or, given ``val``, one value or several over time.

        Args:
            val: A result of ``compute``, or a list of them. By default the curve is drawn.

        Returns:
            The figure and its axes.

        Example:
            >>> from imbtrain import RecallAtFPR
            >>> metric = RecallAtFPR(0.1)
            >>> metric.update([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0])
            >>> figure, ax = metric.plot()
        """
        if val is not None:
            return self._plot(val, ax)
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._draw(ax)

    def _draw(self, ax: Any) -> Any:
        raise NotImplementedError

    def _keep(
        self, probs: TensorLike, target: TensorLike, weights: TensorLike | None, **extra: Tensor
    ) -> None:
        scores, labels = read_scored_rows(probs, target)
        rows = {"probs": scores, "labels": labels, "weights": as_weights(weights, scores)} | extra
        for name, values in rows.items():
            getattr(self, name).append(values.clone())  # the caller may reuse its tensors

    def _rows(self) -> dict[str, Any]:
        if not len(self.probs):
            raise ValueError(f"{type(self).__name__} has no rows yet. Call update first.")
        return {name: dim_zero_cat(getattr(self, name)) for name in self._states}
