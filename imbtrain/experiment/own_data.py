"""Train on a user's own LightningDataModule, in place of a table."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from imbtrain.batches import batch_labels
from imbtrain.callbacks import Calibrate
from imbtrain.callbacks.held_out import HeldOutPass
from imbtrain.callbacks.logit_tap import LogitTap
from imbtrain.checks import IGNORE_INDEX, as_labels
from imbtrain.data.classes import Classes
from imbtrain.data.cost_spec import CostSpec
from imbtrain.data.encoding import Encoder
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.schema import Schema
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.own_loaders import (
    class_names,
    drawn_counts,
    listed_labels,
    read_labels,
    with_sampler,
)
from imbtrain.experiment.run import Run
from imbtrain.seeding import seeded_globally
from imbtrain.training.rows import Rows


def fit_on_datamodule(
    fit: Fit, data: Any, cost_options: CostOptions
) -> tuple[Run, Evaluation | None]:
    """The trained run, and its evaluation on the test loader if there is one."""
    if fit.method.resampler:
        raise ValueError("A resampler needs a table, not a datamodule. Use a sampler.")
    if not isinstance(data, LightningDataModule):
        raise ValueError(f"datamodule gave a {type(data).__name__}. Name a LightningDataModule.")
    # setup runs for each stage, and a random split in it must fall the same way each time.
    data.setup = seeded_globally(fit.seed)(data.setup)  # type: ignore[method-assign]
    data.prepare_data()
    data.setup("fit")
    loader = data.train_dataloader()
    labels, names = listed_labels(loader)
    if labels is None and fit.method.named("sampler", "loss"):
        labels = read_labels(loader)
    schema = _schema(data, labels, names, cost_options)
    costs = schema.costs.matrix()
    with fit.new_run(schema) as run:
        if fit.method.sampler:
            loader = with_sampler(loader, labels, fit.method.sampler, schema.classes, fit.seed)
            data.train_dataloader = lambda: loader  # type: ignore[method-assign]
        counts = drawn_counts(loader, labels, len(schema.classes))
        module = fit.module(run, counts, costs)
        trainer = fit.train(run, module, Calibrate(fit.head, costs), None, datamodule=data)
    module.to(trainer.strategy.root_device)  # Lightning has moved it back to the CPU
    tap = LogitTap(module, fit.head)

    def scored(loader: Any) -> tuple[Tensor, Rows]:
        held_out = HeldOutPass(loader)
        tap.replay(trainer, held_out)
        logits, labels, *_ = held_out.gather(world_size=1)
        return logits.double(), Rows(logits, labels, len(schema.classes), costs=costs)

    run.calibrate(*scored(data.val_dataloader()))
    evaluation = None
    if is_overridden("test_dataloader", data):
        data.setup("test")
        logits, rows = scored(data.test_dataloader())
        scores, actions = run.decide(logits, costs)
        evaluation = Evaluation(schema, rows.y, costs, None, scores, actions, run.spec.calibrated)
        evaluation.scarce = run.scarce_action(len(rows))
    module.cpu()
    return run, evaluation


def _schema(
    data: LightningDataModule, train: Tensor | None, names: list[str], costs: CostOptions
) -> Schema:
    """Classes with the shares that the validation data has, and their names if those fit."""
    parts = [batch_labels(batch).flatten() for batch in data.val_dataloader()]
    labels, names = torch.cat(parts).double(), class_names(data) or names
    width = max(getattr(data, "num_classes", 2), 0 if train is None else int(train.max()) + 1)
    shares = as_labels(labels[labels != IGNORE_INDEX]).bincount(minlength=width)
    are_fitting = len(names) == len(set(names)) == len(shares)
    classes = Classes(names if are_fitting else [str(label) for label in range(len(shares))])
    spec = CostSpec.fit(costs, classes, shares)
    plain_actions, rates = (
        spec.plain_actions(classes, spec.matrix()),
        (shares / shares.sum()).tolist(),
    )
    sizes = [] if train is None else train.bincount(minlength=len(classes)).tolist()
    return Schema(
        DataOptions(), classes, rates, spec, plain_actions, Encoder(), [], [], counts=sizes
    )
