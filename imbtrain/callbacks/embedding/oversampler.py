"""What embedding oversampling computes and remembers, apart from when Lightning calls it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imbtrain.callbacks.embedding.bank import Bank
from imbtrain.callbacks.embedding.loss_form import read_loss
from imbtrain.callbacks.embedding.mix import ClassMix
from imbtrain.callbacks.embedding.synthesis import Plan, Recipe, Synthetic
from imbtrain.checks import as_logits
from imbtrain.seeding import derive_seed

# Steps between updates of the bank and the mix, which cost as much for many batches as for one.
PERIOD = 16
MAX_PENDING_VALUES = 2**22
# The loss is easiest to read while no offset skews the logits, so that waits a little.
OFFSET_WAIT = 8
READING_STEPS = 256


class Observed(NamedTuple):
    """One step's real rows: ``(N, D)``, ``(N,)``, and the head's output and its gradient."""

    rows: Tensor
    labels: Tensor
    logits: Tensor
    grads: Tensor


class Oversampler(nn.Module):
    """One rank's bank, class mix and place in the run. Draws depend only on these and the seed."""

    def __init__(
        self, recipe: Recipe, ratio: float, seed: int, classes: int, bank_size: int, width: int
    ) -> None:
        super().__init__()
        self.recipe, self.ratio, self.seed = recipe, ratio, seed
        self.bank = Bank(classes, bank_size, width)
        self.mix = ClassMix(classes)
        # For each class: synthetic rows that were made, and those that counted.
        self.tally = nn.Buffer(torch.zeros(2, classes, dtype=torch.long))
        self.step = self.planned_at = self.shared_at = 0
        self.loss_is_read = False
        self.pending: list[Observed] = []
        self.drawn: list[Synthetic] = []
        self.plan: Plan | None = None

    def get_extra_state(self) -> dict[str, Any]:
        self.count_drawn()
        return {
            "counters": [self.seed, self.step, self.planned_at, self.shared_at, self.loss_is_read],
            "pending": [list(observed) for observed in self.pending],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.seed, self.step, self.planned_at, self.shared_at, self.loss_is_read = state["counters"]
        device = self.tally.device
        self.pending = [
            Observed(*(part.to(device) for part in parts)) for parts in state["pending"]
        ]

    def prepare(self, rank: int) -> None:
        """Bring the offset, the target mix and the plan up to date."""
        if self.plan is not None:
            return
        self.target, self.offset, self.scale = self.mix.balance(self.ratio)
        if not self.loss_is_read and self.planned_at < OFFSET_WAIT:
            self.offset = torch.zeros_like(self.offset)
        generator = torch.Generator(self.tally.device)
        generator.manual_seed(derive_seed(self.seed, rank, self.planned_at))
        self.plan = Plan(self.recipe, self.bank, self.target, self.planned_at, PERIOD, generator)

    def draw(self, rows: Tensor, labels: Tensor) -> Synthetic:
        assert self.plan
        return self.plan.draw(self.step - self.planned_at, rows, labels)

    def loss(
        self, batch: Synthetic, logits: Tensor, row_loss: Callable[..., Tensor] | None
    ) -> Tensor:
        """The synthetic loss, on the scale of the real one."""
        # The batch's own mix is offset like the real one. That masks a class with no rows.
        mass = torch.zeros_like(self.target).index_add_(0, batch.labels, batch.weights)
        offset = (mass / self.target).clamp_(min=1e-12).log_()
        logits = as_logits(logits) + offset
        if row_loss is None:
            losses = F.cross_entropy(logits, batch.labels, reduction="none")
        else:
            losses = row_loss(logits, batch.labels)
        return losses @ (batch.weights * (self.scale / len(losses)))

    def finish_step(
        self,
        observed: Observed | None,
        drawn: Synthetic | None,
        head: str,
        sum_ranks: Callable[[Tensor], Tensor],
    ) -> None:
        self.step += 1
        if drawn is not None:
            self.drawn.append(drawn)
        held = 0
        if observed is not None:
            self.pending.append(observed)
            held = len(self.pending) * (observed.rows.numel() + 2 * observed.logits.numel())
            if not self.loss_is_read and self.step <= READING_STEPS:
                self._read_loss(observed, head)
        # Ranks must share at the same steps, so only the step may decide that.
        shares = self.step % PERIOD == 0 or PERIOD % self.step == 0
        if shares or held > MAX_PENDING_VALUES:
            self._absorb()
        if shares:
            self.mix.share(self.step - self.shared_at, sum_ranks)
            self.shared_at = self.step

    def count_drawn(self) -> None:
        if self.drawn:
            _, *columns = zip(*self.drawn, strict=True)
            labels, weights, made = map(torch.cat, columns)
            self.tally.index_add_(1, labels, torch.stack([made, weights > 0]).long())
            self.drawn = []

    def _as_loss_saw(self, logits: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        return as_logits(logits), torch.cat([-grads, grads], 1) if grads.shape[1] == 1 else grads

    def _read_loss(self, observed: Observed, head: str) -> None:
        real = observed.labels < self.bank.classes
        logits, grads = self._as_loss_saw(observed.logits[real], observed.grads[real])
        form = read_loss(logits, grads, observed.labels[real], head)
        if form is not None:
            self.loss_is_read = True
            self.mix.added.copy_(form.added)
            self.mix.spill.copy_(form.spill)
            self.mix.weighs.fill_(not form.spill.any())
            if form.added.any():  # the weights so far were read without these offsets
                self.mix.totals[2:] = self.mix.unshared[2:] = 0

    def _absorb(self) -> None:
        if self.pending:
            rows, labels, logits, grads = map(torch.cat, zip(*self.pending, strict=True))
            self.bank.add(rows, labels, self.step)
            self.mix.observe(*self._as_loss_saw(logits, grads), labels, len(self.pending))
        self.count_drawn()
        self.pending, self.plan, self.planned_at = [], None, self.step
