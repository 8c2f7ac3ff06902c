"""Samplers that name new blends of rare rows each epoch, for ``Interpolated`` to make."""

from collections.abc import Mapping
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from imbtrain.checks import TensorLike, check_count
from imbtrain.devices import precise_device
from imbtrain.docstrings import fill_args
from imbtrain.functional import rules
from imbtrain.functional.anchors import Anchors, Weigh, find_anchors, weigh_by_others
from imbtrain.functional.tensors.tables import as_points, as_table
from imbtrain.quotas import oversampled_counts
from imbtrain.samplers.adaptive import AdaptiveSampler
from imbtrain.samplers.by_class import ClassSampler, OverSampler
from imbtrain.samplers.datasets import Interpolated
from imbtrain.samplers.draws import bounds, shuffle_runs
from imbtrain.samplers.indices import (
    NEEDS_INTERPOLATED,
    has_field,
    records,
    row_weights,
    source_rows,
)
from imbtrain.samplers.strata import Strata
from imbtrain.samplers.wiring import layers
from imbtrain.seeding import derive_seed


@fill_args(OverSampler)
class SMOTESampler(AdaptiveSampler):
    """Real rows, and blends of each rare row with its near neighbours. No blend is stored.

    Give the loader ``Interpolated(dataset)``.

    Args:
        features: What neighbours are judged by, ``(N, ...)``: the inputs, or their embeddings.
        k: A partner is one of a row's ``k`` nearest in its class.
        guard: Whether to make no blends from rows that look mislabelled. By default only for
            ADASYN, which would favour them.
        undersampler: Chooses the real rows, by this sampler's seed and epoch. ``ratio``,
            ``counts`` and ``percent`` then apply to its mix. By default every row is used.

    Example:
        >>> x, y = torch.randn(100, 4), torch.tensor([0] * 90 + [1] * 10)
        >>> dataset = Interpolated(torch.utils.data.TensorDataset(x, y))
        >>> sum(int(dataset[index][1]) for index in SMOTESampler(x, y, ratio=0.5))
        45
    """

    _guards_by_default: ClassVar[bool] = False

    def __init__(
        self,
        features: TensorLike,
        labels: TensorLike,
        ratio: float | None = None,
        *,
        counts: Mapping[int, int] | None = None,
        percent: float | None = None,
        k: int = 5,
        guard: bool | None = None,
        undersampler: ClassSampler | None = None,
        rows: TensorLike | None = None,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if undersampler is None:
            strata = Strata(labels, rows)
            undersampler = ClassSampler(strata, strata.sizes, 0, None, None)
        else:
            strata = _shared_strata(undersampler, labels, rows)
        quotas = strata.quotas(oversampled_counts, ratio, counts, percent, undersampler.quotas)
        super().__init__(strata, quotas, seed, num_replicas, rank)
        self.k = check_count(k, "k")
        self.guard = self._guards_by_default if guard is None else guard
        self.undersampler = undersampler
        self._new = quotas - undersampler.quotas
        self._needed_groups = (self._new > 0) | (self.guard or self._weigh() is not None)
        self.needed_rows = strata.members(self._needed_groups)
        self.update(features)

    def _weigh(self) -> Weigh | None:
        """How to favour rows by the other classes around them; None to treat all alike."""
        return None

    def learn(self, values: Tensor) -> None:
        points = as_points(as_table(values.to(precise_device(values.device)), "features"))
        groups = np.flatnonzero(self._needed_groups)
        y = torch.from_numpy(groups.repeat(self.strata.sizes[groups])).to(points.device)
        growing = np.flatnonzero(self._new).tolist()
        found = find_anchors(points, y, growing, self.k, self.guard, self._weigh())
        self._adopt({label: [part.cpu() for part in found[label]] for label in growing})

    def learners(self) -> list[AdaptiveSampler]:
        inner = self.undersampler
        return [self, inner] if isinstance(inner, AdaptiveSampler) else [self]

    def draw(self, epoch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        real, real_sizes = self.undersampler.draw(epoch, seed)
        source = np.empty(self.num_drawn, self.needed_rows.dtype)
        is_real = np.tile([True, False], len(self._new))
        is_real = is_real.repeat(np.stack([real_sizes, self._new], 1).ravel())
        source[is_real] = source_rows(real)
        fields = {"source": source, "partner": source.copy(), "gap": np.zeros(len(source), "f4")}
        if has_field(real, "weight"):
            fields["weight"] = np.ones(len(source), np.float32)
            fields["weight"][is_real] = row_weights(real)

        blend_seed = derive_seed(seed, epoch, 0, 1)
        generator, ends = torch.Generator().manual_seed(blend_seed), bounds(self.quotas)[1:]
        for label, parts in self._learnt.items():
            anchors = Anchors(*(part.cpu() for part in parts))
            anchor, partner, gap = anchors.draw(int(self._new[label]), generator)
            run = slice(ends[label] - len(gap), ends[label])
            source[run] = self.needed_rows[anchor.numpy()]
            fields["partner"][run] = self.needed_rows[partner.numpy()]
            fields["gap"][run] = gap.numpy()
        rng = np.random.default_rng(blend_seed)
        return shuffle_runs(records(**fields), self.quotas, rng), self.quotas

    def check_wiring(self, dataset: Any) -> None:
        super().check_wiring(dataset)
        self.undersampler.check_wiring(dataset)

    def check_dataset(self, dataset: Any) -> None:
        super().check_dataset(dataset)
        # A Subset renumbers its indices, which a blend does not survive.
        reached = takewhile(lambda layer: not isinstance(layer, Subset), layers(dataset))
        if not any(isinstance(layer, Interpolated) for layer in reached):
            raise TypeError(NEEDS_INTERPOLATED)


@fill_args(SMOTESampler)
class ADASYNSampler(SMOTESampler):
    """Real rows, and blends of rare rows: more from those with other classes around them.

    Give the loader ``Interpolated(dataset)``. No blend is stored.

    Example:
        >>> x, y = torch.arange(100.0), [0] * 80 + [1] * 20  # the classes meet at row 80
        >>> sampler = ADASYNSampler(x, y, k=4)
        >>> sorted({index.source for index in sampler if hasattr(index, "gap")})
        [80, 81]
    """

    _guards_by_default = True

    def _weigh(self) -> Weigh:
        return partial(weigh_by_others, k=self.k)


@fill_args(SMOTESampler)
class BorderlineSMOTESampler(SMOTESampler):
    """Real rows, and blends of the rare rows that lie on a border with another class.

    Those have five to nine rows of other classes among their ten nearest. Give the loader
    ``Interpolated(dataset)``. No blend is stored.

    Example:
        >>> x, y = torch.arange(100.0), [0] * 80 + [1] * 20  # the classes meet at row 80
        >>> {index.source for index in BorderlineSMOTESampler(x, y) if hasattr(index, "gap")}
        {80}
    """

    def _weigh(self) -> Weigh:
        return partial(weigh_by_others, k=10, rule=rules.borderline_weights)


def _shared_strata(undersampler: object, labels: TensorLike, rows: TensorLike | None) -> Strata:
    if not isinstance(undersampler, ClassSampler) or isinstance(undersampler, SMOTESampler):
        raise TypeError(
            f"undersampler is a {type(undersampler).__name__}. Pass an UnderSampler, "
            "BalancedSampler, ClusterSampler or HardNegativeSampler."
        )
    if rows is not None:
        raise ValueError("rows and undersampler are both given. Pass rows to the undersampler.")
    theirs = undersampler.strata
    ours = Strata(labels, theirs.rows if theirs.narrowed else None)
    if not all(np.array_equal(vars(ours)[key], vars(theirs)[key]) for key in ("sizes", "rows")):
        raise ValueError("undersampler was built on other labels. Give both samplers the same.")
    return theirs
