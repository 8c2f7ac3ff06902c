"""The class mix that the real loss trains for, and the one that it should."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from imbtrain.embedding.bank import class_sizes

COUNT_MEMORY = 5000  # steps; a very rare class takes long to count
_FORCE_MEMORY = 64  # rows; what the loss does to a row shows at once
_LARGEST_MOVE, _SLOWEST, _FASTEST = 4.0, 0.2, 50.0
_TINY = 1e-20


class ClassMix(nn.Module):
    """Finds the logits that the loss would give to a row that tells nothing of its class.

    For plain cross-entropy they are the log class shares. For any loss they are where its pull on
    a logit, towards the targets, equals its push back down. Class weights, offsets, smoothing and
    focal factors all move that point, so none needs to be known by its formula.

    Attributes:
        shift: How far that point lies from the log class shares, ``(C,)``.
        blend_bias: What the head's biases have been given to make up for blended rows, ``(C,)``.
        one_vs_rest: Whether each logit has a sigmoid of its own, so that their level counts too.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        zeros = torch.zeros(classes, dtype=torch.float32)
        self.counts, self.shift, self.error = (nn.Buffer(zeros.clone()) for _ in range(3))
        self.pace = nn.Buffer(zeros + 1)
        # For each logit, over its own class's rows and over the others: rows, pull and push.
        self.forces = nn.Buffer(zeros.new_zeros(2, 3, classes))
        self.unshared = nn.Buffer(torch.zeros_like(self.forces))
        self.blend_bias, self.blends = nn.Buffer(zeros.clone()), nn.Buffer(zeros.new_zeros(()))
        self.one_vs_rest = False

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.one_vs_rest)

    def set_extra_state(self, state: Tensor) -> None:
        self.one_vs_rest = bool(state)

    @property
    def neutral_logits(self) -> Tensor:
        return self.counts.clamp(min=1).log().log_softmax(0) + self.shift

    @property
    def scale(self) -> Tensor:
        """The real loss's size against a mean cross-entropy."""
        return (self._totals()[0].sum() / self.counts.clamp(min=1).sum()).nan_to_num(1.0)

    def note_plain(self, labels: Tensor) -> None:
        """Count rows that plain cross-entropy trained on. A label of ``C`` is none."""
        own = class_sizes(labels, len(self.counts))[:-1]
        others, probs = own.sum() - own, self.neutral_logits.softmax(0)
        parts = own, own, own * probs, others, torch.zeros_like(own), others * probs
        self.unshared.add_(torch.stack(parts).view_as(self.unshared))

    def note(self, labels: Tensor, is_blend: Tensor, pull: Tensor, push: Tensor) -> None:
        """Count rows, with the loss's forces on their logits, ``(N, C)``, at the neutral point."""
        classes = len(self.counts)
        is_real = labels < classes
        self.blends.add_((is_real & is_blend).sum())
        forces = torch.stack([torch.ones_like(pull), pull, push]) * is_real[:, None]
        labels = labels.clamp(max=classes - 1)
        on_label = forces.gather(2, labels.expand(3, -1)[..., None])[..., 0]
        own = forces.new_zeros(3, classes).index_add_(1, labels, on_label)
        self.unshared.add_(torch.stack([own, forces.sum(1) - own]))

    def share(self, steps: int, sum_ranks: Callable[[Tensor], Tensor]) -> None:
        """Take in what every rank has noted in the last ``steps`` steps."""
        before, noted = self.neutral_logits, sum_ranks(self.unshared)
        self.counts.mul_((1 - 1 / COUNT_MEMORY) ** steps).add_(noted[0, 0])
        self.forces.mul_(_FORCE_MEMORY / (_FORCE_MEMORY + noted[:, :1])).add_(noted)
        self.unshared.zero_()

        pull, push = self._totals()
        counted = self.neutral_logits
        # The push was measured before the new counts moved the point.
        error = (pull / push).log().nan_to_num(0, 0, 0) + before - counted
        error = error.where((self.counts > 0) & noted[:, 0].any(), 0)
        # Cross-entropy needs one whole step, a focal loss smaller ones, and a sigmoid larger ones.
        progress = (error / self.error).nan_to_num(0, 0, 0).clamp(-2, 0.6)
        self.pace.div_(1 - progress.where(self.error.abs() > 1e-3, 0)).clamp_(_SLOWEST, _FASTEST)
        self.shift.add_((self.pace * error).clamp(-_LARGEST_MOVE, _LARGEST_MOVE))
        self.error.copy_(error)
        self.forces[:, 2].mul_(self._growth(before))

    def _growth(self, before: Tensor) -> Tensor:
        """How the push on each logit grows with the point's move, under cross-entropy."""
        ends = torch.stack([before, self.neutral_logits])
        probs = (ends.sigmoid() if self.one_vs_rest else ends.softmax(1)).clamp(min=_TINY)
        return probs[1] / probs[0]

    def _totals(self) -> Tensor:
        """The pull and the push on each logit over all rows, ``(2, C)``."""
        counts, (own, others) = self.counts.clamp(min=1), self.forces
        usual = torch.stack([own[1].sum() / own[0].sum(), own.new_zeros(())])[:, None]
        on_own = (own[1:] / own[0]).where(own[0] > 0, usual)
        on_others = (others[1:] / others[0]).where(others[0] > 0, 0)
        return counts * on_own + (counts.sum() - counts) * on_others

    def balance(self, ratio: float | None) -> tuple[Tensor, Tensor]:
        """The offset for the real logits, and the log of the mix that the head then scores for.

        With no ``ratio``, the mix stays as the loss sets it.
        """
        neutral = self.neutral_logits
        seen = neutral - neutral.max()
        target = seen if ratio is None else seen.exp().clamp(min=ratio).log()
        if len(seen) > 2:  # an output that no row uses must not be lifted
            target = target.where(self.counts > 0, seen)
        return (neutral if self.one_vs_rest else seen) - target - self.blend_bias, target
