"""How members are trained, and when they stop."""

import math
from dataclasses import dataclass

from imbtrain.checks import check_count

MIN_STEPS, MAX_STEPS = 200, 20_000
_PATIENCE = 1.9  # stop once training has run this many times as long as at its last gain
_MIN_GAIN = 0.003
# An average of members gains from training on after each member alone has stopped gaining.
_SLACK = 0.005


@dataclass(frozen=True)
class Schedule:
    """How members are trained. With no ``steps``, they stop once held-out rows gain no more."""

    steps: int | None
    batch_size: int
    lr: float
    weight_decay: float
    max_steps: int = MAX_STEPS

    def __post_init__(self) -> None:
        check_count(self.batch_size, "batch_size")
        if self.steps is not None:
            check_count(self.steps, "steps")
        if not (self.lr > 0 and self.weight_decay >= 0):
            raise ValueError(
                f"lr={self.lr!r} or weight_decay={self.weight_decay!r} is out of range. Pass an "
                "lr above 0 and a weight_decay of 0 or more."
            )


@dataclass
class LossHistory:
    """How the held-out loss has gone."""

    checked_step: int = 0
    least_loss: float = math.inf
    gain_step: int = 0
    gain_loss: float = math.inf
    finished: bool = False

    def record(self, step: int, loss: float) -> bool:
        """Note a loss. Returns whether these are the weights to keep."""
        self.least_loss = min(self.least_loss, loss)
        if loss < self.gain_loss * (1 - _MIN_GAIN):
            self.gain_step, self.gain_loss = step, loss
        self.finished = step >= max(_PATIENCE * self.gain_step, MIN_STEPS)
        return loss <= self.least_loss * (1 + _SLACK)
