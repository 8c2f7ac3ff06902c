"""The rules of each resampling method, apart from the search for neighbours.

Each is a pure tensor function with no Python loop and no wait on the host, so a training step can
call it. For the same reason none checks the values that it is given.
"""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from imbtrain.devices import moved

Vote: TypeAlias = Literal["majority", "all"]


def count_others(labels: Tensor, neighbour_labels: Tensor) -> Tensor:
    """How many of each row's neighbours, ``(..., k)``, are of another class.

    A negative label marks a missing neighbour, which is not counted.

    Example:
        >>> count_others(torch.tensor([1, 0]), torch.tensor([[0, 1, 2], [0, 1, -1]]))
        tensor([2, 1])
    """
    return ((neighbour_labels != labels[..., None]) & (neighbour_labels >= 0)).sum(-1)


def adasyn_weights(others: Tensor, neighbours: Tensor | int) -> Tensor:
    """ADASYN's weight for each row: the share of other classes among its ``neighbours``."""
    return (others / neighbours).nan_to_num(0.0)


def borderline_weights(others: Tensor, neighbours: Tensor | int) -> Tensor:
    """1 for a row in danger, with half or more but not all of its ``neighbours`` against it.

    Example:
        >>> borderline_weights(torch.tensor([0, 4, 5, 9, 10]), 10)
        tensor([0., 0., 1., 1., 0.])
    """
    return ((2 * others >= neighbours) & (others < neighbours)).float()


def is_outlier(others: Tensor, neighbours: Tensor | int) -> Tensor:
    """Whether a row's label is in doubt, with 4 in 5 or more of its ``neighbours`` against it.

    Count ``others`` among the row's class and an equally large sample of the other classes. At the
    natural mix of a very rare class, nearly every row would look like an outlier.
    """
    return (5 * others >= 4 * neighbours) & (others > 0)


def outvoted(labels: Tensor, neighbour_labels: Tensor, vote: Vote = "majority") -> Tensor:
    """The vote of edited nearest neighbours: whether a row's neighbours reject its label.

    Args:
        labels: Each row's class, ``(...)``.
        neighbour_labels: Its neighbours' classes, ``(..., k)``; negative for a missing one.
        vote: ``"majority"`` rejects a row if another class is the most frequent, with ties going
            to the lowest class index. ``"all"`` rejects it if any neighbour differs.

    Example:
        >>> outvoted(torch.tensor([0, 0]), torch.tensor([[1, 0, 1], [1, 0, 0]]))
        tensor([ True, False])
    """
    own = labels[..., None]
    against = (neighbour_labels != own) & (neighbour_labels >= 0)
    if vote == "majority":
        support = (neighbour_labels == own).sum(-1, keepdim=True)
        votes = (neighbour_labels[..., None] == neighbour_labels[..., None, :]).sum(-1)
        against &= votes + (neighbour_labels < own) > support
    return against.any(-1)


def in_tomek_link(labels: Tensor, nearest: Tensor) -> Tensor:
    """Whether a row and its ``nearest`` row differ in class and are each other's nearest.

    Example:
        >>> in_tomek_link(torch.tensor([0, 1, 0]), torch.tensor([1, 0, 1]))
        tensor([ True,  True, False])
    """
    rows = torch.arange(len(labels), device=labels.device)
    return (nearest[nearest] == rows) & (labels[nearest] != labels)


def draw_anchors(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """``count`` indices into ``weights``, which must not all be zero. Equal indices are adjacent.

    The draw is systematic: each index comes up its expected number of times, rounded up or down.
    """
    order = torch.randperm(len(weights), generator=generator, device=generator.device)
    order = moved(order, weights.device)
    # Whole numbers add up exactly, and on devices without float64.
    unit = min(2**24, 2**62 // (len(weights) * (count + 1)))
    edges = (weights[order] / weights.max() * unit).ceil().long().cumsum(0)
    start = torch.randint(2**62, (), generator=generator, device=generator.device)
    drawn = (edges * count + moved(start, edges.device) % edges[-1]) // edges[-1]
    return order.repeat_interleave(drawn.diff(prepend=drawn.new_zeros(1)), output_size=count)


def draw_partners(
    neighbours: Tensor, generator: torch.Generator, available: Tensor | None = None
) -> Tensor:
    """One entry from each list of ``neighbours``, ``(..., k)``.

    Args:
        neighbours: A list for each anchor.
        generator: The source of randomness.
        available: How many leading entries of each list are valid, ``(...)``. The default is all.
    """
    choices = neighbours.shape[-1] if available is None else available
    column = (uniform(neighbours.shape[:-1], generator, neighbours.device) * choices).long()
    return neighbours.gather(-1, column[..., None])[..., 0]


def blend(anchors: Tensor, partners: Tensor, gap: Tensor) -> Tensor:
    """Rows that lie ``gap`` of the way from ``anchors`` to ``partners``, both ``(N, ...)``.

    ``gap`` is ``(N,)``, or has the rows' shape for one gap a feature.
    """
    gap = gap.reshape(gap.shape + (1,) * (anchors.ndim - gap.ndim))
    return anchors.lerp(partners, gap.to(anchors.dtype))


def uniform(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    """Float32 draws from [0, 1) on ``device``, wherever ``generator`` lives."""
    draws = torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32)
    return moved(draws, device)
