"""The one place that builds and runs a Trainer, for a network and for an ensemble's members."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from imbtrain.seeding import forked_generators, seed_generators

_DEFAULTS: dict[str, Any] = {
    "devices": 1,
    "max_epochs": -1,
    "num_sanity_val_steps": 0,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
# All of Lightning logs through whichever of its packages was imported last.
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_ADVICE = (
    "does not have many workers",
    "the logging interval",
    "LeafSpec",
    "in eval mode at the start",
    "exists and is not empty",
    "resuming from a checkpoint that ended before the epoch ended",
)


def fit(module: LightningModule, options: Mapping[str, Any], **data: Any) -> Trainer:
    """``Trainer(**options).fit(module, **data)``. By default it prints and writes nothing."""
    given = options.get("callbacks") or []
    callbacks = list(given) if isinstance(given, list) else [given]  # Trainer adds to its list
    saves: Any = {"enable_checkpointing": any(isinstance(each, Checkpoint) for each in callbacks)}
    with _quietly():
        trainer = Trainer(**_DEFAULTS | saves | dict(options) | {"callbacks": callbacks})
        with forked_generators(device := trainer.strategy.root_device):
            if device.type != "cpu":  # so that the CPU's seed fixes the dropout there too
                seed_generators(torch.initial_seed(), device)
            trainer.fit(module, **data)
    return trainer


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back Lightning's banners, and its advice about a set-up that is ours."""
    with warnings.catch_warnings(), ExitStack() as levels:
        for logger in map(logging.getLogger, _LOGGERS):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for text in _ADVICE:
            warnings.filterwarnings("ignore", f".*{text}")
        yield


def is_intact(checkpoint: Path) -> bool:
    """Whether it is there and whole. A full disk leaves one that is cut short."""
    try:
        with ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except (BadZipFile, OSError):
        return False
