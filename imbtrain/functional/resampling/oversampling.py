"""Methods that add rows."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Literal

import torch

from imbtrain.checks import TensorLike, check_choice, check_count
from imbtrain.devices import cpu_fallback
from imbtrain.docstrings import fill_args
from imbtrain.functional import rules
from imbtrain.functional.anchors import weigh_by_distance, weigh_by_others
from imbtrain.functional.resampling.columns import ColumnList
from imbtrain.functional.resampling.interpolation import Gap, SyntheticRows
from imbtrain.functional.resampling.resampled import Resampled


@cpu_fallback()
def smote(
    x: TensorLike,
    y: TensorLike,
    *,
    k: int = 5,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    percent: float | None = None,
    guard: bool = False,
    gap: Gap = "row",
    categorical: ColumnList = None,
    count_columns: ColumnList = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    r"""Add rows between each rare row and its nearest neighbours of the same class.

    .. math:: x_\text{new} = x_i + g \, (x_j - x_i), \quad g \sim U(0, 1)

    Args:
        x: Rows, ``(N, ...)``, or a sparse matrix. Integer rows are rounded after blending.
        y: Class indices, ``(N,)``.
        k: Neighbours from which a partner is drawn.
        ratio: Lift each class to at least this share of the largest. The default is 1.
        counts: Instead of ``ratio``, the exact size of each class named.
        percent: Instead of ``ratio``, add this percentage of its own size to each class but the
            largest.
        guard: Make no new rows from those that lie deep among other classes.
        gap: Draw one gap for each ``"row"``, or one for each ``"feature"``.
        categorical: Columns of category codes. A new row takes the most frequent code among its
            source's ``k`` neighbours (SMOTE-NC). A list within the list names the one-hot
            columns of one category.
        count_columns: Columns that stay whole and non-negative.
        generator: The source of randomness.

    Reference:
        Chawla, Bowyer, Hall and Kegelmeyer (2002), SMOTE: Synthetic Minority Over-sampling
        Technique, JAIR 16.

    Example:
        >>> x = torch.tensor([0.0, 1.0, 2.0, 3.0, 10.0, 11.0])
        >>> result = smote(x, [0, 0, 0, 0, 1, 1], k=1)
        >>> result.y.tolist(), result.x[6:].floor().tolist()
        ([0, 0, 0, 0, 1, 1, 1, 1], [10.0, 10.0])
    """
    synthetic = SyntheticRows(x, y, ratio, counts, percent, categorical, count_columns, generator)
    return synthetic.blend(k, guard, gap)


@fill_args(smote)
@cpu_fallback()
def borderline_smote(
    x: TensorLike,
    y: TensorLike,
    *,
    k: int = 5,
    m: int = 10,
    kind: Literal[1, 2] = 1,
    max_distance: float | None = None,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    percent: float | None = None,
    guard: bool = False,
    gap: Gap = "row",
    categorical: ColumnList = None,
    count_columns: ColumnList = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    """SMOTE from the rare rows on a border with another class. With none, it warns and uses all.

    Args:
        m: A row is on the border if half or more, but not all, of its ``m`` nearest rows are of
            other classes.
        kind: 2 makes the nearest row of another class one more partner, with gaps under 0.5.
        max_distance: Use another rule: a row is on the border if its mean distance to its ``k``
            nearest rows of other classes is below this.

    Reference:
        Han, Wang and Mao (2005), Borderline-SMOTE: A New Over-Sampling Method in Imbalanced Data
        Sets Learning, ICIC.

    Example:
        >>> x, y = torch.tensor([0.0, 1, 2, 3, 4, 5, 6.5, 7, 8]), [0] * 5 + [1] * 4
        >>> borderline_smote(x, y, k=1, m=2).source[9:]  # only 5.0 lies next to class 0
        tensor([5])
    """
    check_choice(kind, "kind", (1, 2))
    weigh = partial(weigh_by_others, k=check_count(m, "m"), rule=rules.borderline_weights)
    if max_distance is not None:
        if not max_distance > 0:
            raise ValueError(f"max_distance={max_distance!r} is out of range. Pass more than 0.")
        weigh = partial(weigh_by_distance, k=k, max_distance=max_distance)
    synthetic = SyntheticRows(x, y, ratio, counts, percent, categorical, count_columns, generator)
    return synthetic.blend(k, guard, gap, weigh, across_classes=kind == 2)


@fill_args(smote)
@cpu_fallback()
def adasyn(
    x: TensorLike,
    y: TensorLike,
    *,
    k: int = 5,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    percent: float | None = None,
    guard: bool = True,
    gap: Gap = "row",
    categorical: ColumnList = None,
    count_columns: ColumnList = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    """SMOTE that draws on a row in proportion to the other classes among its ``k`` nearest rows.

    If no row of a class has such a neighbour, it warns and uses all.

    Reference:
        He, Bai, Garcia and Li (2008), ADASYN: Adaptive Synthetic Sampling Approach for Imbalanced
        Learning, IJCNN.

    Example:
        >>> x, y = torch.tensor([0.0, 1, 2, 3, 4, 5, 9, 10]), [0] * 5 + [1] * 3
        >>> adasyn(x, y, k=1).source[8:]  # only 5.0 lies next to class 0
        tensor([5, 5])
    """
    synthetic = SyntheticRows(x, y, ratio, counts, percent, categorical, count_columns, generator)
    return synthetic.blend(k, guard, gap, partial(weigh_by_others, k=k))


@fill_args(smote)
@cpu_fallback()
def random_oversample(
    x: TensorLike,
    y: TensorLike,
    *,
    noise: float = 0.0,
    ratio: float | None = None,
    counts: Mapping[int, int] | None = None,
    percent: float | None = None,
    categorical: ColumnList = None,
    count_columns: ColumnList = None,
    generator: torch.Generator | None = None,
) -> Resampled:
    """Copy the rows of rare classes, each as often as the next, give or take one.

    Args:
        x: Rows, ``(N, ...)``, or without ``noise`` a sparse matrix.
        noise: Add Gaussian noise to the copies, this many times each feature's standard deviation
            within the class.
        categorical: Columns of category codes, or lists of one-hot columns, to copy without noise.

    Example:
        >>> random_oversample(torch.arange(4.0), [0, 0, 0, 1]).x
        tensor([0., 1., 2., 3., 3., 3.])
    """
    if not isinstance(noise, Real) or not 0 <= float(noise) < torch.inf:
        raise ValueError(f"noise={noise!r} is out of range. Pass 0 or more.")
    return SyntheticRows(x, y, ratio, counts, percent, categorical, count_columns, generator).copy(
        noise
    )
