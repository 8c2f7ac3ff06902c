"""How well scores rank a rare event, how true they are, and how well decisions find it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from imbtrain.checks import TensorLike, as_labels, as_probabilities, check_count
from imbtrain.costs import CostMatrix
from imbtrain.docstrings import fill_args
from imbtrain.functional import metrics
from imbtrain.functional.decisions.cost_tables import cost_table
from imbtrain.functional.decisions.expected_cost import expected_costs
from imbtrain.functional.tensors.weights import check_range
from imbtrain.metrics import plots
from imbtrain.metrics.base import HasCosts, RowsMetric, TotalsMetric


@fill_args(HasCosts)
class GMean(TotalsMetric):
    """The geometric mean of the recalls of the classes present.

    Args:
        num_classes: The number of classes.

    Example:
        >>> GMean(2)([0, 1, 1, 1, 1], [0, 0, 0, 0, 1]).item()
        0.5
    """

    higher_is_better = True

    def __init__(
        self,
        num_classes: int = 2,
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
        self.num_classes = check_count(num_classes, "num_classes", 2)

    @fill_args(metrics.gmean)
    def update(
        self, actions: TensorLike, target: TensorLike, weights: TensorLike | None = None
    ) -> None:
        """Add a batch.

        Args:
            target: The actual classes, ``(N,)``.
        """
        self._add(metrics.class_totals(actions, target, weights, self.num_classes))

    def _from_totals(self, totals: Tensor) -> Tensor:
        return metrics.gmean_of(totals)


@fill_args(metrics.recall_at_precision, HasCosts)
class RecallAtPrecision(RowsMetric):
    """The highest recall of any threshold with at least this ``precision``.

    Example:
        >>> RecallAtPrecision(0.9)([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0]).item()
        0.5
    """

    higher_is_better = True

    def __init__(
        self,
        precision: float,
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
        self.precision = check_range(precision, "precision", 1)

    def compute(self) -> Tensor:
        return metrics.recall_at_precision(**self._rows(), precision=self.precision)

    def _draw(self, ax: Any) -> Any:
        return plots.plot_precision_recall(**self._rows(), precision=self.precision, ax=ax)


@fill_args(metrics.recall_at_fpr, HasCosts)
class RecallAtFPR(RowsMetric):
    """The highest recall of any threshold that flags at most the share ``fpr`` of the negatives.

    Example:
        >>> RecallAtFPR(0.1)([0.9, 0.8, 0.3, 0.1], [1, 0, 1, 0]).item()
        0.5
    """

    higher_is_better = True

    def __init__(
        self,
        fpr: float,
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
        self.fpr = check_range(fpr, "fpr", 1)

    def compute(self) -> Tensor:
        return metrics.recall_at_fpr(**self._rows(), fpr=self.fpr)

    def _draw(self, ax: Any) -> Any:
        return plots.plot_roc(**self._rows(), fpr=self.fpr, ax=ax)


@fill_args(HasCosts)
class RareEventMetrics(HasCosts, RowsMetric):
    """The figures of :func:`imbtrain.functional.metrics.summary`, from one copy of the rows.

    ``plot()`` draws precision-recall, ROC and reliability side by side; ``ax`` is three axes.

    Args:
        costs: Where a batch brings no actions, assign each row the class with the least expected
            cost, not the likeliest one.

    Example:
        >>> figures = RareEventMetrics()([0.9, 0.4, 0.3, 0.1], [1, 0, 1, 0])
        >>> figures["roc_auc"].item(), figures["recall_1"].item()
        (0.75, 0.5)
    """

    _states = (*RowsMetric._states, "actions")

    def _checked(self, costs: CostMatrix) -> CostMatrix:
        if super()._checked(costs).num_actions != costs.num_classes:
            raise ValueError(
                f"costs has {costs.num_actions} actions for {costs.num_classes} classes, but "
                "precision and recall need a class for each row. Pass those as actions= instead."
            )
        return costs

    @fill_args(metrics.summary, GMean.update)
    def update(  # type: ignore[override]
        self,
        probs: TensorLike,
        target: TensorLike,
        actions: TensorLike | None = None,
        weights: TensorLike | None = None,
    ) -> None:
        """Add a batch.

        Args:
            actions: The class that each row was assigned, ``(N,)``. By default the likeliest or,
                with ``costs``, the cheapest.
        """
        values = as_probabilities(probs).detach()
        if actions is None and self.costs is not None:
            actions = expected_costs(values, cost_table(self.costs)).argmin(1)
        chosen = values.argmax(1) if actions is None else actions
        chosen = as_labels(chosen, "actions", rows=len(values), num_classes=values.shape[1])
        self._keep(values, target, weights, actions=chosen.to(values.device))

    def compute(self) -> dict[str, Tensor]:
        return metrics.summary(**self._rows())

    def _draw(self, ax: Any) -> Any:
        return plots.plot_summary(**self._rows(), axes=ax)
