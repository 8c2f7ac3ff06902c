"""The base of every imbtrain callback."""

import lightning.pytorch
import pytorch_lightning


class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """A callback for Trainers of both import paths, each of which accepts only its own class."""
