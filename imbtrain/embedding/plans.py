"""What a method of making synthetic embeddings must provide."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from imbtrain.embedding.bank import Bank
from imbtrain.functional.rules import uniform


class Synthetic(NamedTuple):
    """A batch of fixed size, so that no shape depends on the data. Unused rows have weight 0.

    Attributes:
        rows: The embeddings, ``(S, D)``.
        labels: The classes that each row is scored on, ``(S, L)``; its anchor's comes first.
        weights: How much each of those counts, ``(S, L)``.
        cleaned: Which rows the guard or a cleaning rule removed, ``(S,)``.
    """

    rows: Tensor
    labels: Tensor
    weights: Tensor
    cleaned: Tensor


class Plan(Protocol):
    def draw(self, index: int, live: Tensor, labels: Tensor) -> Synthetic:
        """The batch of the plan's ``index``-th step. Gradients flow to its parents in ``live``.

        A label of ``C`` marks a live row to pass over.
        """


class Planner(Protocol):
    @property
    def rows(self) -> int:
        """The size of a synthetic batch."""

    def plan(self, bank: Bank, target: Tensor, steps: int, generator: torch.Generator) -> Plan:
        """Make the random draws for ``steps`` steps at once. The bank stays as it is meanwhile."""


def stratified_draws(
    shape: tuple[int, int], generator: torch.Generator, device: torch.device
) -> Tensor:
    """For each step, one draw from each of ``shape[1]`` equal parts of (0, 1]."""
    ends = torch.arange(1, shape[1] + 1, device=device)
    return (ends - uniform(shape, generator, device)) / shape[1]


def pick(odds: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """An index by ``odds`` for each of ``draws`` in (0, 1], and whether any odds are over 0."""
    # Deterministic CUDA has running sums only of whole numbers.
    edges = (odds * (2**20 / odds.max())).nan_to_num_().ceil_().long().cumsum(0).float()
    total = edges[-1]
    return torch.searchsorted(edges, total * draws), total.bool()
