"""The class mix that the real loss trains for, and the one that it should."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from imbtrain.callbacks.embedding.loss_form import LossForm
from imbtrain.devices import moved_like

# Steps over which the past fades. A very rare class takes long to count; its weight shows at once.
COUNT_MEMORY = 5000
WEIGHT_MEMORY = 100


class ClassMix(nn.Module):
    """Running class counts, times whatever the loss does to each class.

    A row's weight is its gradient over that of plain cross-entropy. Reading weights all through the
    run covers those that change, and those that the loss divides by each batch's total.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        # For each class: batches (the same for all), rows, rows weighed, and their total weight.
        self.totals = nn.Buffer(torch.zeros(4, classes, dtype=torch.float32))
        self.unshared = nn.Buffer(torch.zeros_like(self.totals))
        self.added = nn.Buffer(torch.zeros_like(self.totals[0]))
        self.smoothing = nn.Buffer(self.added.new_zeros(()))
        self.weighs = nn.Buffer(torch.tensor(True))
        # A loss that cannot be calibrated decides by argmax, so the mix must stay as it set it.
        self.lifts = nn.Buffer(torch.tensor(True))

    def assume(self, form: LossForm) -> None:
        self.added.copy_(moved_like(form.added, self.added))
        self.smoothing.fill_(form.smoothing)
        self.weighs.fill_(form.weighs)

    def restart_weighing(self, form: LossForm) -> None:
        """Assume a newly read form. Weights that were measured without its offsets are void."""
        self.assume(form)
        if form.added.any():
            self.totals[2:] = self.unshared[2:] = 0

    def observe(self, logits: Tensor, grads: Tensor, labels: Tensor, batches: int) -> None:
        """Count rows and weigh them by the gradients at their logits. A label of ``C`` is none."""
        classes = len(self.added)
        real, labels = labels < classes, labels.clamp(max=classes - 1)
        error = 1 - (logits + self.added).softmax(1).gather(1, labels[:, None])[:, 0]
        weights = -grads.gather(1, labels[:, None])[:, 0] / error
        # The gradient of a row that is already learned is rounding error.
        weighed = real & (error > (torch.finfo(grads.dtype).eps) ** 0.5) & weights.isfinite()
        tallies = torch.stack([real, weighed, weights.where(weighed, 0).clamp(min=0)])
        self.unshared[1:].index_add_(1, labels, tallies.float())
        self.unshared[0] += batches

    def share(self, steps: int, sum_ranks: Callable[[Tensor], Tensor]) -> None:
        """Add what every rank has observed in the last ``steps`` steps."""
        self.totals[:2] *= (1 - 1 / COUNT_MEMORY) ** steps
        self.totals[2:] *= (1 - 1 / WEIGHT_MEMORY) ** steps
        self.totals.add_(sum_ranks(self.unshared))
        self.unshared.zero_()

    def balance(self, ratio: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What the losses need to agree.

        Returns:
            The target mix; the offset for the real logits; the log of the mix that the head then
            scores for, up to a constant; and the real loss's size against a mean cross-entropy.
        """
        batches, counts, weighed, total = self.totals
        tiny = torch.finfo(counts.dtype).tiny ** 0.5
        mean = (total.sum() / weighed.sum()).nan_to_num(1.0)
        weights = (total / weighed).where(weighed > tiny, mean)
        scale = (counts * weights / batches).sum().where(self.weighs, 1.0)
        smoothed = counts.clamp(min=1).lerp(counts.mean(), self.smoothing)
        seen = smoothed * weights.where(self.weighs, 1.0) * (-self.added).softmax(0)
        seen = (seen / seen.max()).nan_to_num(1.0).clamp(min=tiny)
        target = seen.clamp(min=ratio)
        if len(counts) > 2:  # an output that no row uses must not be lifted
            target = target.where(counts > 0, seen)
        prior = target.where(self.lifts, seen)
        return target / target.sum(), (seen / prior).log(), prior.log(), scale
