"""Train on a user's own LightningDataModule, in place of a table."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from imbtrain.batches import batch_labels
from imbtrain.callbacks import Calibrate
from imbtrain.callbacks.held_out import HeldOutPass, Scores
from imbtrain.callbacks.logit_tap import LogitTap
from imbtrain.checks import IGNORE_INDEX, as_labels
from imbtrain.data.classes import Classes
from imbtrain.data.encoding import Encoder
from imbtrain.data.pricing import Pricing
from imbtrain.data.schema import Schema
from imbtrain.experiment.components import build
from imbtrain.experiment.config import FitConfig
from imbtrain.experiment.outcome import Outcome
from imbtrain.experiment.run import Run
from imbtrain.experiment.training import as_module, finish, fit_module, head_name, new_run


def train_on_datamodule(config: FitConfig, workspace: Path) -> tuple[Run, Outcome | None]:
    """The trained run, and its outcome on the test loader if there is one."""
    if extra := config.named("sampler", "resampler", "bias_variance") + ["data.path"] * bool(
        config.data.path
    ):
        raise ValueError(f"A datamodule brings its own loaders, so leave out {extra[0]}.")
    data = build(config.datamodule or "", "datamodule")
    if not isinstance(data, LightningDataModule):
        raise ValueError(f"datamodule gave a {type(data).__name__}. Name a LightningDataModule.")
    data.prepare_data()
    data.setup("fit")
    schema = _schema(config, data)
    run, costs = new_run(config, schema), schema.pricing.matrix()
    counts = getattr(getattr(data.train_dataloader(), "sampler", None), "class_counts", None)
    module, head = as_module(config, run, counts, costs), head_name(config)
    trainer = fit_module(
        config, run, module, Calibrate(head, costs), workspace, {}, False, datamodule=data
    )
    module.to(trainer.strategy.root_device)  # Lightning has moved it back to the CPU
    tap = LogitTap(module, head)

    def scores(loader: Any) -> Scores:
        held_out = HeldOutPass(loader)
        tap.replay(trainer, held_out)
        return held_out.gather(world_size=1)

    val = scores(data.val_dataloader())
    finish(run, val.logits.double(), val.labels, None, costs)
    outcome = None
    if is_overridden("test_dataloader", data):
        data.setup("test")
        test = scores(data.test_dataloader())
        outcome = run.outcome(test.logits.double(), test.labels, costs)
    module.cpu()
    return run, outcome


def _schema(config: FitConfig, data: LightningDataModule) -> Schema:
    """Classes named by their indices, with the shares that the validation data has."""
    parts = [batch_labels(batch).flatten() for batch in data.val_dataloader()]
    labels = torch.cat(parts).double()
    width = getattr(data, "num_classes", 2)
    shares = as_labels(labels[labels != IGNORE_INDEX]).bincount(minlength=width)
    classes = Classes([str(label) for label in range(len(shares))])
    pricing = Pricing.fit(config.costs, classes, shares)
    plain_actions = pricing.plain_actions(classes, pricing.matrix())
    return Schema(
        config.data,
        classes,
        (shares / shares.sum()).tolist(),
        pricing,
        plain_actions,
        Encoder(),
        [],
        [],
    )
