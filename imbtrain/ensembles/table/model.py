"""The default model for tables."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from imbtrain.checks import check_count
from imbtrain.ensembles.base import Ensemble
from imbtrain.ensembles.blend import LogitBlend
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.schedule import MAX_STEPS, Schedule
from imbtrain.ensembles.table.forest import Forest
from imbtrain.ensembles.table.networks import TableNetworks
from imbtrain.samplers import BalancedSampler
from imbtrain.training.rows import chunk_rows

_POWER = 0.5  # classes are drawn by the square roots of their sizes
_SAMPLE_ROWS = 4096
_MOST_LOGITS = 3 * 10**8  # that one network computes in training
_LOGITS_AT_ONCE = 2**17
_LARGE, _PLENTY = 50_000, 1000  # rows in all, and of one class


class TableModel(Ensemble):
    """Small networks stacked with extremely randomised trees, for any imbalanced table.

    The networks learn smooth trends and interactions, and the trees sharp rules and which columns
    matter. Both are trained once for each fold. The held-out folds then stop the training, weigh
    the two and calibrate the result, so no row is set aside for good.

    Args:
        in_features: The width of a row. Categories must be one-hot, and gaps filled in.
        num_classes: The number of classes.
        folds: How many networks, and groves of trees.
        steps: The networks' training steps. None stops once the held-out rows gain no more.
        batch_size: Rows a step for each network. By default 128, or 256 from 50,000 rows.
        seed: By default a new one from torch's global generator.

    Attributes:
        blend: Its ``weights`` are those of the networks and of the trees.

    Example:
        >>> model = TableModel(4, 2, folds=2, steps=20).fit(torch.randn(60, 4), [1, 0, 0] * 20)
        >>> model.predict_proba(torch.randn(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        folds: int = 8,
        steps: int | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, folds, seed)
        self.in_features = check_count(in_features, "in_features")
        self.steps = None if steps is None else check_count(steps, "steps")
        self.batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
        self.forest, self.blend = Forest(folds, num_classes), LogitBlend(2)
        self._add(TableNetworks(folds, in_features, num_classes))

    def _fit(self, fit: CrossFit) -> Tensor:
        rows, networks = fit.rows, self.stages[0]
        self._check_width(rows.x, self.in_features)
        tree_logits, importances = self.forest.fit(fit)

        sampler = BalancedSampler(rows.y, _POWER, _SAMPLE_ROWS, seed=self.seed, num_replicas=1)
        networks.members.prepare(
            rows.x[sampler.next_entries()],
            importances,
            noise=0.1 * min(5000 / len(rows), 1) ** 0.5,
            seed=fit.next_seed(),
        )
        batch_size = self.batch_size or (256 if len(rows) >= _LARGE else 128)
        # Gains can trickle on for very long, so a table gets steps in proportion to its size.
        drawn = min(16 * len(rows), _MOST_LOGITS // rows.num_classes)
        max_steps = min(max(drawn // batch_size, 1000), MAX_STEPS)
        schedule = Schedule(self.steps, batch_size, lr=0.03, weight_decay=0.02, max_steps=max_steps)
        draws = [fit.balanced_draws(pool, _POWER) for pool in fit.pools]
        network_logits = networks.fit(fit, draws, schedule)[0]
        return self.blend.fit(torch.stack([network_logits, tree_logits]), fit)

    def _in_parts(self, x: Tensor) -> list[Tensor]:
        size = chunk_rows(x, min(_LOGITS_AT_ONCE // self.num_classes + 1, 2048))
        if len(x) <= size or not x.is_cpu or torch.is_grad_enabled() or torch.get_num_threads() < 2:
            return super()._in_parts(x)
        # The trees are walked on one core, so two parts take turns at them and at the networks.
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(torch.no_grad()(self._log_probabilities), x.split(size)))

    def _fold_logits(self, x: Tensor) -> Tensor:
        self._check_width(x, self.in_features)
        return self.blend(torch.stack([self.stages[0](x)[0], self.forest(x)]))


def enough_folds(counts: Sequence[int]) -> int:
    """For classes of these sizes. With plenty of every class, four score as well as eight."""
    return 4 if sum(counts) >= 2 * _LARGE and min(counts) >= _PLENTY else 8
