"""The latest embeddings of each class."""

import torch
from torch import Tensor, nn

from imbtrain.functional.rules import uniform

MAX_VALUES = 2**29


def class_sizes(labels: Tensor, classes: int) -> Tensor:
    """Rows in each class and, last, those to pass over. Unlike ``bincount``, it does not wait."""
    ones = torch.ones_like(labels, dtype=torch.float32)
    return ones.new_zeros(classes + 1).index_add_(0, labels, ones)


class Bank(nn.Module):
    """A ring of ``size`` embeddings for each class. Slot ``c * size + i`` belongs to class ``c``.

    One spare slot at the end takes the rows that are not kept, so that every shape is known ahead
    and no method waits on the host.
    """

    def __init__(self, classes: int, size: int, width: int) -> None:
        super().__init__()
        if classes * size * width > MAX_VALUES:
            raise ValueError(
                f"bank_size={size} would keep {classes * size * width * 4 / 2**30:.1f} GiB for "
                f"{classes} classes of width {width}. Pass a smaller bank_size."
            )
        self.classes, self.size, self.width = classes, size, width
        self.rows = nn.Buffer(torch.zeros(classes * size + 1, width, dtype=torch.float32))
        self.weights = nn.Buffer(torch.zeros(classes * size + 1, dtype=torch.float32))
        self.steps = nn.Buffer(torch.zeros(classes * size + 1, dtype=torch.long))
        self.written = nn.Buffer(torch.zeros(classes, dtype=torch.long))

    @property
    def rings(self) -> Tensor:
        """The embeddings by class, ``(C, size, D)``."""
        return self.rows[:-1].view(self.classes, self.size, -1)

    @property
    def fill(self) -> Tensor:
        """How many rows each class holds."""
        return self.written.clamp(max=self.size)

    @property
    def occupied(self) -> Tensor:
        """Which slots hold a row, ``(C, size)``."""
        return torch.arange(self.size, device=self.rows.device) < self.written[:, None]

    def ages(self, step: int) -> Tensor:
        """Steps since each slot was written, ``(C, size)``."""
        return step - self.steps[:-1].view(self.classes, self.size)

    def contents(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, their labels and their weights. Unlike the other methods, this waits."""
        slots = self.occupied.flatten().nonzero()[:, 0]
        return self.rows[slots], slots // self.size, self.weights[slots]

    def add(self, rows: Tensor, labels: Tensor, weights: Tensor, *, step: int) -> None:
        """Keep the last rows of each class, but none of no weight or that is not finite."""
        rows = rows.float()
        labels = labels.where((weights > 0) & (rows.sum(1) + weights).isfinite(), self.classes)
        counts = class_sizes(labels, self.classes).long()
        ordered, order = labels.sort(stable=True)
        from_end = counts.cumsum(0)[ordered] - torch.arange(len(labels), device=labels.device)
        self.written.add_(counts[:-1])
        position = (self.written[ordered.clamp(max=self.classes - 1)] - from_end) % self.size
        slots = (ordered * self.size + position).where(
            (from_end <= self.size) & (ordered < self.classes), len(self.rows) - 1
        )
        # The spare slot sorts last, so a batch far larger than the bank is not copied whole.
        slots, kept = slots.topk(min(len(slots), len(self.rows) - 1), largest=False, sorted=False)
        self.rows.index_copy_(0, slots, rows.index_select(0, order[kept]))
        self.weights.index_copy_(0, slots, weights.index_select(0, order[kept]))
        self.rows[-1] = 0
        self.steps.index_fill_(0, slots, step)

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Up to ``count`` rows of any class in random order, and their labels; -1 marks padding."""
        occupied = self.occupied.flatten()
        lots = uniform(occupied.shape, generator, occupied.device) + occupied
        slots = lots.topk(min(count, len(lots))).indices
        return self.rows[slots], (slots // self.size).where(occupied[slots], -1)
