"""Samplers that draw a fixed number of rows from each class."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import TensorLike, check_count
from imbtrain.docstrings import fill_args
from imbtrain.quotas import oversampled_counts, undersampled_counts
from imbtrain.samplers.base import EpochSampler
from imbtrain.samplers.draws import apportion
from imbtrain.samplers.strata import Strata
from imbtrain.seeding import derive_seed


class ClassSampler(EpochSampler):
    """Draws ``quotas[c]`` rows of each class an epoch, spread evenly through it."""

    class_counts: Tensor

    def __init__(
        self,
        strata: Strata,
        quotas: np.ndarray,
        seed: int | None,
        num_replicas: int | None,
        rank: int | None,
        replacement: bool = False,
    ) -> None:
        if not quotas.any():
            raise ValueError("counts leaves no rows to draw. Ask for at least one.")
        super().__init__(strata.num_rows, int(quotas.sum()), seed, num_replicas, rank)
        self.strata = strata
        self.quotas = quotas
        self.replacement = replacement
        self.class_counts = strata.class_counts(quotas)

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(derive_seed(seed, epoch))
        if self.replacement:
            return self.strata.choose(self.quotas, rng), self.quotas
        return self.strata.cycle(self.quotas, epoch, seed, rng), self.quotas

    def logit_offset(self) -> Tensor:
        if self.strata.multilabel:
            raise self._needs_calibration("draws a label's rows by their other labels too")
        if self.strata.narrowed:
            raise self._needs_calibration("draws from only some of the rows")
        sizes, drawn = torch.from_numpy(self.strata.sizes), self.class_counts
        if (drawn[sizes > 0] == 0).any():
            raise self._needs_calibration("leaves out a whole class")
        return (sizes / sizes.sum()).log() - (drawn.clamp(min=1) / drawn.sum()).log()


class UnderSampler(ClassSampler):
    """Every rare row and a fresh share of the common rows, each epoch.

    Successive epochs work through all of a class's rows before they repeat one.

    Args:
        labels: Class indices ``(N,)``, or 0 and 1 in a column for each label ``(N, L)``.
        ratio: Cut each class to at most the smallest divided by this. The default is 1.
        counts: Instead of ``ratio``, the exact rows an epoch for each class named.
        rows: Draw only from these rows: row numbers, ``(M,)``; a mask, ``(N,)``; or a result such
            as ``enn(x, y)``.
        seed: By default a new one from torch's global generator; under DDP, rank 0's.
        num_replicas: How many processes share each epoch. Found by itself under DDP.
        rank: Which of them this is. Found by itself under DDP.

    Example:
        >>> sampler = UnderSampler([0] * 1000 + [1] * 5, ratio=0.1)
        >>> len(sampler), sampler.class_counts.tolist()
        (55, [50, 5])
    """

    def __init__(
        self,
        labels: TensorLike,
        ratio: float | None = None,
        *,
        counts: Mapping[int, int] | None = None,
        rows: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        strata = Strata(labels, rows)
        quotas = strata.quotas(undersampled_counts, ratio, counts)
        super().__init__(strata, quotas, seed, num_replicas, rank)


@fill_args(UnderSampler)
class OverSampler(ClassSampler):
    """Every row each epoch, and the rare ones several times, all equally often.

    Args:
        ratio: Lift each class to at least this share of the largest. The default is 1.
        counts: Instead of ``ratio``, the exact rows an epoch for each class named.
        percent: Instead of ``ratio``, add this percentage to each class but the largest.

    Example:
        >>> OverSampler([0] * 1000 + [1] * 5, ratio=0.1).class_counts.tolist()
        [1000, 100]
    """

    def __init__(
        self,
        labels: TensorLike,
        ratio: float | None = None,
        *,
        counts: Mapping[int, int] | None = None,
        percent: float | None = None,
        rows: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        strata = Strata(labels, rows)
        quotas = strata.quotas(oversampled_counts, ratio, counts, percent)
        super().__init__(strata, quotas, seed, num_replicas, rank)


@fill_args(UnderSampler)
class BalancedSampler(ClassSampler):
    """Draws each class in proportion to its size to the power of ``1 - power``.

    Args:
        power: 0 keeps the natural shares, 1 makes them equal, and 0.5 is square-root sampling.
        num_samples: Rows an epoch, over all ranks. By default as many as there are. Every class
            gets at least one.
        replacement: Draw rows independently. By default all of a class's rows are used before
            one is repeated.

    Example:
        >>> BalancedSampler([0] * 900 + [1] * 100, power=0.5).class_counts.tolist()
        [750, 250]
    """

    def __init__(
        self,
        labels: TensorLike,
        power: float = 1.0,
        num_samples: int | None = None,
        *,
        replacement: bool = False,
        rows: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if not 0 <= power <= 1:
            raise ValueError(
                f"power={power!r} is out of range. Pass from 0 (natural shares) to 1 (equal ones)."
            )
        strata = Strata(labels, rows)
        frequencies = strata.frequencies(strata.sizes)
        strata.quotas(oversampled_counts, None, None)  # refuses a single class
        total = len(strata.rows) if num_samples is None else check_count(num_samples, "num_samples")
        quotas = apportion(strata.sizes / frequencies.clip(min=1) ** float(power), total)
        super().__init__(strata, quotas, seed, num_replicas, rank, replacement)
