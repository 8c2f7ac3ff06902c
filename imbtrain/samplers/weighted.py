"""Draw rows by weights of the user's own."""

import numpy as np
import torch

from imbtrain.checks import TensorLike, as_labels, as_tensor, check_count, check_finite
from imbtrain.docstrings import fill_args
from imbtrain.samplers.base import EpochSampler
from imbtrain.samplers.by_class import UnderSampler
from imbtrain.samplers.draws import Groups, apportion, by_weight
from imbtrain.seeding import derive_seed


@fill_args(UnderSampler)
class WeightedSampler(EpochSampler):
    """Draws each row in proportion to its weight, for any number of rows.

    A heavy row repeats. The draw is stratified, so its counts stray less from their expected
    values than those of independent draws.

    Args:
        weights: A number of 0 or more for each row, in any unit, ``(N,)``.
        num_samples: Rows an epoch, over all ranks. By default as many as there are.
        labels: Class indices, ``(N,)``. With them each class has a fixed number of rows an epoch,
            spread evenly through it; without them ``class_counts`` is None.

    Example:
        >>> sorted(WeightedSampler([1, 0, 3], num_samples=8))
        [0, 0, 2, 2, 2, 2, 2, 2]
    """

    def __init__(
        self,
        weights: TensorLike,
        num_samples: int | None = None,
        *,
        labels: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        values = as_weights(weights, "weights")
        if not values.any():
            raise ValueError("weights has no value above 0. Give some row a positive weight.")
        total = len(values) if num_samples is None else check_count(num_samples, "num_samples")
        super().__init__(len(values), total, seed, num_replicas, rank)
        self._classes = None
        parts = [values]
        if labels is not None:
            group = as_labels(labels, rows=len(values), widen=False).cpu().numpy()
            self._classes = Groups(group, int(group.max()) + 1)
            parts = np.split(values[self._classes.rows], self._classes.bounds[1:-1])
        self._cumulative = [part.cumsum(dtype=np.float64) for part in parts]
        self._quotas = apportion(np.array([sums[-1:].sum() for sums in self._cumulative]), total)
        self.class_counts = None if labels is None else torch.tensor(self._quotas)

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(derive_seed(seed, epoch))
        parts = []
        for label in np.flatnonzero(self._quotas):
            chosen = by_weight(self._cumulative[label], self._quotas[label], rng)
            parts.append(chosen if self._classes is None else self._classes[label][chosen])
        return np.concatenate(parts), self._quotas

    def _remedy(self, rows: int) -> str:
        if self.num_rows > rows / 10:
            return "Pass one weight for each row of this dataset."
        return (
            "The weights look like class weights. Pass one for each row, class_weights[labels], "
            "or use BalancedSampler(labels)."
        )


def as_weights(weights: TensorLike, name: str) -> np.ndarray:
    """One finite number of 0 or more for each row."""
    values = as_tensor(weights, name).detach().cpu()
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(values.shape)}. Pass one number a row, (N,).")
    check_finite(values, name)
    array = values.to(torch.promote_types(values.dtype, torch.float32)).numpy()
    if array.min(initial=0) < 0:
        row = array.argmin()
        raise ValueError(f"{name}[{row}] is {array[row]}. Pass numbers of 0 or more.")
    return array
