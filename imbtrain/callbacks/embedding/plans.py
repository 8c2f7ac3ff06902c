"""What a method of making synthetic embeddings must provide."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from imbtrain.callbacks.embedding.bank import Bank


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


class Recipe(Protocol):
    def plan(
        self, bank: Bank, target: Tensor, step: int, steps: int, generator: torch.Generator
    ) -> Plan:
        """Make the random draws for ``steps`` steps at once. The bank stays as it is meanwhile."""


def pick(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Indices along the last axis in proportion to ``weights``, and the weights' totals.

    ``draws`` are uniform in (0, 1]. Where every weight is 0, the index is 0.
    """
    edges = weights.cumsum(-1, dtype=torch.float32)
    totals = edges[..., -1:]
    return torch.searchsorted(edges, totals * draws), totals
