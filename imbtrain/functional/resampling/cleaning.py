"""Methods that remove the rows on which classes overlap."""

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, check_choice, check_count
from imbtrain.devices import cpu_fallback
from imbtrain.docstrings import fill_args
from imbtrain.functional import rules
from imbtrain.functional.neighbours.exact import nearest_others
from imbtrain.functional.neighbours.knn import usable_k
from imbtrain.functional.neighbours.suspects import find_suspects
from imbtrain.functional.resampling.columns import ColumnList
from imbtrain.functional.resampling.interpolation import Gap, SyntheticRows
from imbtrain.functional.resampling.oversampling import smote
from imbtrain.functional.resampling.resampled import Resampled, keep_rows
from imbtrain.functional.rules import Vote
from imbtrain.functional.tensors.tables import (
    as_labelled,
    as_points,
    rarest_class,
    rows_where,
    take,
)
from imbtrain.quotas import undersampled_counts

Classes: TypeAlias = Iterable[int] | Literal["all"] | None


@cpu_fallback()
def enn(
    x: TensorLike,
    y: TensorLike,
    *,
    k: int = 3,
    vote: Vote = "majority",
    classes: Classes = None,
    max_removed: float = 0.5,
    drop_neighbours: bool = False,
    repeat: bool = False,
    ratio: float | None = None,
) -> Resampled:
    """Edited nearest neighbours: remove the rows that their ``k`` nearest rows outvote.

    Args:
        x: Rows, ``(N, ...)``, or a sparse matrix.
        y: Class indices, ``(N,)``.
        k: Neighbours that vote.
        vote: ``"majority"`` removes a row if another class is the most frequent among them, with
            ties going to the lowest class index. ``"all"`` removes it if any of them differs.
        classes: The classes to clean, or ``"all"``. The default is all but the smallest.
        max_removed: The largest share of a class to remove. The most outvoted rows go first.
        drop_neighbours: Also remove an outvoted row's neighbours, if they are of those classes.
        repeat: Vote again among the rows left, until nothing changes.
        ratio: Repeat, but cut no class below the smallest divided by this.

    Reference:
        Wilson (1972), Asymptotic Properties of Nearest Neighbor Rules Using Edited Data, IEEE
        Transactions on Systems, Man, and Cybernetics 2.

    Example:
        >>> x = torch.tensor([0.0, 1.0, 2.0, 3.0, 10.0, 11.0, 12.0, 13.0])
        >>> enn(x, [0, 0, 0, 0, 1, 0, 1, 1]).source
        tensor([0, 1, 2, 3, 4, 6, 7])
    """
    check_choice(vote, "vote", ("majority", "all"))
    if not isinstance(max_removed, Real) or not 0 <= float(max_removed) <= 1:
        raise ValueError(f"max_removed={max_removed!r} is out of range. Pass a share from 0 to 1.")
    x, y = as_labelled(x, y)
    sizes = y.bincount()
    floors = undersampled_counts(sizes, ratio)
    # The nudge keeps 0.29 * 100 from rounding down to 28.
    allowance = (sizes.double() * max_removed + 1e-6).long() * _to_clean(y, classes)
    if ratio is not None:
        allowance = allowance.minimum(sizes - floors)
    k = usable_k(k, len(y) - 1)

    keep = torch.ones_like(y, dtype=torch.bool)
    points, rows = as_points(x), torch.arange(len(y), device=y.device)
    while allowance.any() and len(rows) > k:
        labels = y.index_select(0, rows)
        open_classes = rows_where(allowance > 0).tolist()
        rejected = _rejected(points, labels, open_classes, k, vote, drop_neighbours)
        removed = torch.cat(
            [rejected[labels[rejected] == label][: allowance[label]] for label in open_classes]
        )
        keep[rows[removed]] = False
        if not len(removed) or not (repeat or ratio):
            break
        allowance -= labels[removed].bincount(minlength=len(sizes))
        points, rows = take(points, rows_where(keep[rows])), rows_where(keep)
    return keep_rows(x, y, keep)


@fill_args(enn)
@cpu_fallback()
def tomek_links(x: TensorLike, y: TensorLike, *, classes: Classes = None) -> Resampled:
    """Remove the rows whose nearest row is of another class and has them as its nearest too.

    Reference:
        Tomek (1976), Two Modifications of CNN, IEEE Transactions on Systems, Man, and
        Cybernetics 6.

    Example:
        >>> tomek_links(torch.tensor([0.0, 1.0, 5.0, 6.0]), [0, 0, 0, 1]).source
        tensor([0, 1, 3])
    """
    x, y = as_labelled(x, y)
    cleaned = _to_clean(y, classes)
    points = as_points(x)
    # Each link has an end outside the largest class. A row that is not searched points to itself.
    largest = y.bincount().argmax()
    nearest = torch.arange(len(y), device=y.device)
    rows = rows_where(y != largest)
    nearest[rows] = nearest_others(points, rows, 1)[1][:, 0]
    ends = nearest[rows].unique()
    ends = ends[y[ends] == largest]
    nearest[ends] = nearest_others(points, ends, 1)[1][:, 0]
    return keep_rows(x, y, ~(rules.in_tomek_link(y, nearest) & cleaned.index_select(0, y)))


@fill_args(smote, enn)
@cpu_fallback()
def smote_enn(
    x: TensorLike,
    y: TensorLike,
    *,
    enn_k: int = 3,
    vote: Vote = "majority",
    classes: Classes = "all",
    max_removed: float = 0.5,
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
    """SMOTE, and then remove the rows, real or new, that their nearest rows outvote.

    Both steps measure ``categorical`` columns as SMOTE-NC does: two codes are equal or not.

    Args:
        enn_k: Neighbours that vote.
        classes: The classes to clean, or ``"all"``. None means all but the smallest after SMOTE.

    Reference:
        Batista, Prati and Monard (2004), A Study of the Behavior of Several Methods for Balancing
        Machine Learning Training Data, SIGKDD Explorations 6.

    Example:
        >>> x, y = torch.tensor([0.0, 1, 2, 3, 4, 5, 10.5, 10, 11, 12]), [0] * 7 + [1] * 3
        >>> result = smote_enn(x, y, k=2)
        >>> result.x[result.y == 0]  # without 10.5, which lay among the rare rows
        tensor([0., 1., 2., 3., 4., 5.])
    """
    clean = partial(
        enn, k=check_count(enn_k, "enn_k"), vote=vote, classes=classes, max_removed=max_removed
    )
    synthetic = SyntheticRows(x, y, ratio, counts, percent, categorical, count_columns, generator)
    return synthetic.cleaned(synthetic.blend(k, guard, gap), clean)


@fill_args(smote)
@cpu_fallback()
def smote_tomek(
    x: TensorLike,
    y: TensorLike,
    *,
    classes: Classes = "all",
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
    """SMOTE, and then remove the pairs of rows that differ in class and are each other's nearest.

    Both steps measure ``categorical`` columns as SMOTE-NC does: two codes are equal or not.

    Args:
        classes: The classes to clean, or ``"all"``. None means all but the smallest after SMOTE.

    Reference:
        Batista, Prati and Monard (2004), A Study of the Behavior of Several Methods for Balancing
        Machine Learning Training Data, SIGKDD Explorations 6.

    Example:
        >>> x, y = torch.tensor([0.0, 1, 2, 3, 9.9, 10, 20]), [0] * 5 + [1] * 2
        >>> smote_tomek(x, y, k=1, generator=torch.Generator().manual_seed(0)).x[:5]  # no 9.9 or 10
        tensor([ 0.,  1.,  2.,  3., 20.])
    """
    synthetic = SyntheticRows(x, y, ratio, counts, percent, categorical, count_columns, generator)
    return synthetic.cleaned(synthetic.blend(k, guard, gap), partial(tomek_links, classes=classes))


def _to_clean(y: Tensor, classes: Classes) -> Tensor:
    """For each class index, whether its rows may be removed."""
    present = undersampled_counts(y.bincount()) > 0  # which also refuses a single class
    if classes is None:
        present[rarest_class(y)] = False
        return present
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        if classes != "all":
            raise ValueError(f"classes={classes!r} is not known. Pass a list of classes, or 'all'.")
        return present
    cleaned = torch.zeros_like(present)
    for label in (check_count(label, "an entry of classes", 0) for label in classes):
        if label >= len(present) or not present[label]:
            raise ValueError(f"classes names class {label}, which has no rows. Leave it out.")
        cleaned[label] = True
    return cleaned


def _rejected(
    points: Tensor, y: Tensor, classes: list[int], k: int, vote: Vote, drop_neighbours: bool
) -> Tensor:
    """The outvoted rows of ``classes``, the most outvoted first, and then their neighbours."""
    suspects = find_suspects(points, y, classes, k, vote).sort().values
    neighbours = nearest_others(points, None if len(suspects) == len(y) else suspects, k)[1]
    lost = rules.outvoted(y[suspects], y[neighbours], vote)
    rows, neighbours = suspects[lost], neighbours[lost]
    rows = rows[rules.count_others(y[rows], y[neighbours]).argsort(descending=True, stable=True)]
    if not drop_neighbours:
        return rows
    neighbours = neighbours.unique()
    return torch.cat([rows, neighbours[~torch.isin(neighbours, rows)]])
