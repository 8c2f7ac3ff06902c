"""What embedding oversampling computes and remembers, apart from when Lightning calls it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from imbtrain.callbacks.embedding.bank import Bank
from imbtrain.callbacks.embedding.loss_form import declared_form, read_form
from imbtrain.callbacks.embedding.mix import ClassMix
from imbtrain.callbacks.embedding.plans import Plan, Recipe, Synthetic
from imbtrain.callbacks.embedding.tap import Observed
from imbtrain.checks import as_logits
from imbtrain.losses import Loss
from imbtrain.seeding import derive_seed

# Steps between updates of the bank and the mix, which cost as much for many batches as for one.
PERIOD = 16
MAX_PENDING_VALUES = 2**22
# The loss is easiest to read while no offset skews the logits, so the offset waits a little.
OFFSET_WAIT = 8
READING_STEPS = 256


class Oversampler(nn.Module):
    """One rank's bank, class mix and place in the run.

    Draws depend only on those and the seed, so a resumed run repeats them.

    Args:
        recipe: How synthetic rows are made.
        ratio: The least share of the largest class that each class is lifted to.
        shape: The bank's classes, rows a class, and width.
        seed: Of all ranks.
        rank: Which stream of the seed to use.
        head: The head's name, for errors.
        real_loss: The module's loss, if it is one of this package's.
        device: That of the embeddings.
    """

    real_loss: Loss | None

    def __init__(
        self,
        recipe: Recipe,
        ratio: float,
        shape: tuple[int, int, int],
        seed: int,
        rank: int,
        head: str,
        real_loss: Loss | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.recipe, self.ratio, self.seed, self.rank, self.head = recipe, ratio, seed, rank, head
        vars(self)["real_loss"] = real_loss  # the user's, so not a submodule to move or save
        self.bank = Bank(*shape)
        self.mix = ClassMix(self.bank.classes)
        # For each class: the synthetic rows trained on, and those cleaned away.
        self.tally = nn.Buffer(torch.zeros(2, self.bank.classes, dtype=torch.long))
        self.step = self.planned_at = self.shared_at = 0
        self.loss_is_read = False
        self._pending: list[Observed] = []
        self._drawn: list[tuple[Tensor, ...]] = []
        self.to(device).replan()

    @property
    def device(self) -> torch.device:
        return self.tally.device

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "counters": [self.seed, self.step, self.planned_at, self.shared_at, self.loss_is_read],
            "pending": [list(parts) for parts in self._pending],
            "drawn": [list(parts) for parts in self._drawn],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.seed, self.step, self.planned_at, self.shared_at, self.loss_is_read = state["counters"]
        self._pending = [Observed(*(p.to(self.device) for p in ps)) for ps in state["pending"]]
        self._drawn = [tuple(p.to(self.device) for p in ps) for ps in state["drawn"]]

    def resume(self, state: dict[str, Any]) -> None:
        if state["bank.rows"].shape != self.bank.rows.shape:
            raise ValueError(
                f"The checkpoint's bank does not have bank_size={self.bank.size} rows for each of "
                f"{self.bank.classes} classes. Resume with the settings that it was saved with."
            )
        self.load_state_dict(state)
        self.replan()

    def replan(self) -> None:
        """Work out the offset and the target mix anew from the saved state."""
        self._plan: Plan | None = None
        self.target, self.offset, self._log_prior, scale = self.mix.balance(self.ratio)
        if not self.loss_is_read and self.planned_at < OFFSET_WAIT:
            self.offset = torch.zeros_like(self.offset)
        self._factor = scale / -self.recipe.rows
        self._no_mass = torch.full_like(self.target, 1e-20)

    def offset_for(self, rows: Tensor) -> Tensor:
        if rows.shape[1] != self.bank.width:
            raise ValueError(
                f"The head {self.head!r} gets {rows.shape[1]} values for each label, after "
                f"{self.bank.width} before. Pass head= with a submodule that comes after pooling."
            )
        return self.offset

    def generator(self) -> torch.Generator:
        seed = derive_seed(self.seed, self.rank, self.planned_at)
        return torch.Generator(self.device).manual_seed(seed)

    def draw(self, rows: Tensor, labels: Tensor) -> Synthetic:
        if self._plan is None:
            self._plan = self.recipe.plan(self.bank, self.target, PERIOD, self.generator())
        return self._plan.draw(self.step - self.planned_at, rows, labels)

    def loss(
        self, batch: Synthetic, logits: Tensor, row_loss: Callable[..., Tensor] | None
    ) -> Tensor:
        """The synthetic loss, on the scale of the real one."""
        # The batch's own mix is offset as the real one is, which masks a class that has no rows.
        mass = self._no_mass.index_add(0, batch.labels.flatten(), batch.weights.flatten())
        logits = as_logits(logits) + mass.log_().sub_(self._log_prior)
        factors = batch.weights * self._factor
        if row_loss is None:
            return (logits.log_softmax(1).gather(1, batch.labels) * factors).sum()
        losses = torch.stack([row_loss(logits, labels) for labels in batch.labels.T], -1)
        if losses.shape != factors.shape:
            raise ValueError("loss must give one value for each row. Use reduction='none' in it.")
        return -(losses * factors).sum()

    def finish_step(
        self,
        observed: Observed | None,
        drawn: Synthetic | None,
        sum_ranks: Callable[[Tensor], Tensor],
    ) -> None:
        """Note what the step showed and, when it is due, update the bank and the mix."""
        # Ranks must share at the same steps, so nothing but the step may decide that.
        step = self.step + 1
        due = shares = step % PERIOD == 0 or PERIOD % step == 0
        vars(self)["step"] = step  # nn.Module's __setattr__ is slow
        if drawn is not None:
            self._drawn.append(drawn[1:])
        if observed is not None:
            self._pending.append(observed)
            values = observed.rows.numel() + 2 * observed.logits.numel()
            due |= len(self._pending) * values > MAX_PENDING_VALUES
            if not self.loss_is_read and step <= READING_STEPS:
                due |= self._read_loss(observed)
        if due:
            self._absorb()
            if shares:
                self.mix.share(step - self.shared_at, sum_ranks)
                self.shared_at = step
            self.planned_at = step
            self.replan()

    def stats(self) -> dict[str, Tensor]:
        self._count_drawn()
        bank = self.bank
        ages = (bank.ages(self.step) * bank.occupied).sum(1) / bank.fill.clamp(min=1)
        return {
            "synthetic_rows": self.tally[0].clone(),
            "cleaned_rows": self.tally[1].clone(),
            "bank_fill": bank.fill / bank.size,
            "bank_age": ages,
            "offset": self.offset.clone(),
        }

    def _read_loss(self, observed: Observed) -> bool:
        form = declared_form(self.real_loss, self.bank.classes)
        if form is None:
            real = observed.labels < self.bank.classes
            logits, grads = _by_class(observed.logits[real], observed.grads[real])
            form = read_form(logits, grads, observed.labels[real], self.head)
        if form is not None:
            self.mix.restart_weighing(form)
            self.loss_is_read = True
        return self.loss_is_read

    def _absorb(self) -> None:
        self._count_drawn()
        # What a loss declares can change in a run, as under deferred re-weighting.
        if form := declared_form(self.real_loss, self.bank.classes):
            self.mix.assume(form)
        if self.real_loss is not None:
            self.mix.lifts.fill_(self.real_loss.calibratable)
            if not self.real_loss.scores_classes:
                raise ValueError(
                    f"Under {type(self.real_loss).__name__} with these costs, {self.head!r} scores "
                    "actions, not classes. Train on cross-entropy, and give Calibrate the costs."
                )
        if self._pending:
            rows, labels, logits, grads = map(torch.cat, zip(*self._pending, strict=True))
            self.bank.add(rows, labels, self.step)
            self.mix.observe(*_by_class(logits, grads), labels, len(self._pending))
            self._pending.clear()

    def _count_drawn(self) -> None:
        if self._drawn:
            labels, weights, cleaned = map(torch.cat, zip(*self._drawn, strict=True))
            marks = torch.stack([weights.any(1), cleaned]).float()  # MPS cannot add int64 by index
            counts = marks.new_zeros(self.tally.shape).index_add_(1, labels[:, 0], marks)
            self.tally.add_(counts.long())
            self._drawn.clear()


def _by_class(logits: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and their gradients as ``(N, C)``, for a single logit too."""
    return as_logits(logits), torch.cat([-grads, grads], 1) if grads.shape[1] == 1 else grads
