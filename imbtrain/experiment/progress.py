"""Say what a run is doing, on standard error."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from imbtrain.callbacks.base import Callback

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


@rank_zero_only
def say(message: str) -> None:
    console.print(message)


def spinner(*, transient: bool = False) -> Progress:
    """A line of progress for work whose length is not known."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=transient)
    progress.add_task("", total=None)
    return progress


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
