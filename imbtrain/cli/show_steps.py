"""Show a training's progress."""

from typing import Any

from rich.progress import Progress

from imbtrain.callbacks.base import Callback
from imbtrain.cli.progress import spinner


class ShowSteps(Callback):
    """One line for the whole fit. Lightning's bar starts anew with each short epoch."""

    _line: Progress | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self._line = spinner()
            self._line.start()

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if trainer.global_step % 10 == 0:
            self._show(trainer)

    def on_train_end(self, trainer: Any, *args: Any) -> None:
        self._show(trainer)
        if self._line:
            self._line.stop()
            self._line = None

    def on_exception(self, trainer: Any, *args: Any) -> None:
        self.on_train_end(trainer)

    def _show(self, trainer: Any) -> None:
        if self._line:
            text, ap = (
                f"Training: step {trainer.global_step:,}",
                trainer.callback_metrics.get("val/ap"),
            )
            text += "" if ap is None else f", validation AP {ap:.3f}"
            self._line.update(self._line.task_ids[0], description=text)
