"""The base of every imbtrain callback."""

from typing import Any

import lightning.pytorch
import pytorch_lightning


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback for Trainers of both import paths, each of which accepts only its own class."""

    # What does the callback's work in a loop of one's own.
    without_trainer: str

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric calls this hook, and none of those that do the work."""
        raise TypeError(
            f"{type(self).__name__} needs a Lightning Trainer, and would do nothing in Fabric. "
            f"In your own loop, {self.without_trainer}."
        )
