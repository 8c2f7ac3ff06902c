"""Say what a run is doing, on standard error."""

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from imbtrain.experiment.folder import is_first_process

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    if is_first_process():
        console.print(message)


def spinner(*, transient: bool = False) -> Progress:
    """A line of progress for work whose length is not known."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=transient)
    progress.add_task("", total=None)
    return progress
