"""Train the method that a config describes on given rows."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from imbtrain.callbacks import Calibrate, RefreshSampler
from imbtrain.callbacks.checkpoints import read_checkpoint
from imbtrain.costs import CostMatrix
from imbtrain.data.datamodule import scoring_loader
from imbtrain.data.rows import batch_costs
from imbtrain.data.schema import Schema
from imbtrain.data.source import Splits
from imbtrain.data.table import suggest
from imbtrain.ensembles import Ensemble
from imbtrain.experiment.components import build, build_nested, find, parameters, prepare
from imbtrain.experiment.config import Experiment, as_spec, as_specs
from imbtrain.experiment.feeding import training_feed
from imbtrain.experiment.progress import say
from imbtrain.experiment.run import Blueprint, Run
from imbtrain.experiment.show_steps import ShowSteps
from imbtrain.functional.losses import regrets
from imbtrain.losses import CostLoss, ExpectedCostLoss
from imbtrain.models import Classifier
from imbtrain.samplers import HardNegativeSampler

ConfigT = TypeVar("ConfigT", bound=Experiment)

MAX_STEPS = 30_000
_LEAST_GAIN = 1e-3  # of the log loss that the class shares alone would give
_ONE_NETWORK = ("loss", "sampler", "resampler", "optimizer", "module", "callbacks")
_DEFAULT_PARTS = {"network": "MLP", "optimizer": "AdamW", "loss": "Loss", "ensemble": "TableModel"}
METHOD_PARTS = ("loss", "sampler", "resampler", "callbacks", "module", "ensemble")


def resolved(config: ConfigT, *, tabular: bool = True) -> ConfigT:
    """``config`` with its default model named, if its parts fit together."""
    for part, name in _DEFAULT_PARTS.items():
        if isinstance(spec := getattr(config, part), dict):
            config = replace(config, **{part: {"use": name} | spec})  # type: ignore[arg-type]
    if tabular and not config.named("network", "ensemble", *_ONE_NETWORK):
        config = replace(config, ensemble="TableModel")
    elif not config.named("network", "ensemble", "module"):
        config = replace(config, network="MLP")
    for whole, parts in (("ensemble", _ONE_NETWORK), ("module", ("network", "loss", "optimizer"))):
        if config.named(whole) and (extra := config.named(*parts)):
            raise ValueError(f"{whole} brings its own way to train, so leave out {extra[0]}.")
    if config.ensemble:
        spec = as_spec(config.ensemble)
        if not tabular:
            raise ValueError("An ensemble needs a table that fits in memory. Use a network.")
        if config.network and "network" not in parameters(find(spec, "ensemble")):
            raise ValueError(f"{spec['use']} has a network of its own, so leave out network.")
    return config


def check_one_device(config: Experiment, task: str) -> None:
    """DDP starts the whole command again in each process, which suits a single training only."""
    options = config.trainer or {}
    devices = options.get("devices", 1)
    if (len(devices) if isinstance(devices, list) else devices) != 1 or "num_nodes" in options:
        raise ValueError(f"{task} trains many times, on one device. Set trainer.devices to 1.")


def new_run(config: Experiment, schema: Schema) -> Run:
    """An untrained run."""
    seed_everything(config.seed, verbose=False)
    by_action = _loss_is(config, ExpectedCostLoss)
    specs = {
        part: as_spec(component) if (component := getattr(config, part)) else None
        for part in ("network", "module", "ensemble")
    }
    blueprint = Blueprint(
        in_features=schema.encoder.width or None,
        outputs=len(schema.pricing.actions if by_action else schema.classes),
        calibrated=not (by_action or (_loss_is(config, CostLoss) and schema.pricing.columns)),
        seed=config.seed,
        decision=as_spec(config.decision or "MinExpectedCost"),
        **specs,
    )
    return Run(schema, blueprint)


def train(config: Experiment, splits: Splits, workspace: Path, *, quiet: bool = False) -> Run:
    """Train, calibrate and fit the decision rule. A second call continues from ``workspace``."""
    run, rows, val = new_run(config, splits.schema), splits.train, splits.val
    if run.budget_column is not None and splits.test_table is not None:
        splits.test_table.find(run.budget_column, "decision.per")  # before any time is spent
    if isinstance(run.model, Ensemble):
        options = trainer_options(config, [], quiet)
        order = {"groups": rows.groups, "times": rows.times}
        run.model.fit(
            rows.x, rows.y, weights=rows.weights, trainer=options, checkpoints=workspace, **order
        ).cpu()
        if val is None:
            held = rows[run.model.held_out.rows.numpy()]
            run.fit_rule(run.model.held_out.probs, held.y, held.weights, held.costs)
            return run
    else:
        assert val
        priced = not run.blueprint.calibrated and rows.costs.per_example
        feed = training_feed(config, splits, costs=priced)
        weighted = rows.weights is not None and not splits.stream
        val_costs = val.costs.per_example and not config.module
        calibrate = Calibrate(
            costs=batch_costs if val_costs else None if val.costs.per_example else val.costs,
            weights=None if val.weights is None else 2,
            head=head_name(config),
        )
        fit_module(
            config,
            run,
            as_module(config, run, feed.counts, rows.costs, weighted),
            calibrate,
            workspace,
            {"val_check_interval": feed.interval, "check_val_every_n_epoch": None},
            quiet,
            train_dataloaders=feed.loader,
            val_dataloaders=scoring_loader(val, costs=val_costs),
        )
    finish(run, run.logits(val.x), val.y, val.weights, val.costs)
    return run


def finish(run: Run, logits: Tensor, y: Tensor, weights: Tensor | None, costs: CostMatrix) -> None:
    """Fit the calibrator and the rule on validation rows."""
    if run.blueprint.calibrated:
        run.calibrator.fit(logits, y, weights)
        run.fit_rule(run.calibrator(logits), y, weights, costs)


def head_name(config: Experiment) -> str | None:
    """The submodule that gives the logits. Whatever a network returns is its logits."""
    return config.head if config.module else "network"


def as_module(
    config: Experiment, run: Run, counts: Tensor | None, costs: CostMatrix, weighted: bool = False
) -> Any:
    """The LightningModule that trains the run's model."""
    if config.module:
        return run.model
    supplied: dict[str, Any] = {} if counts is None else {"counts": counts.clamp_min(1)}
    if costs.per_example:
        supplied["unit"] = float(regrets(costs.by_action).mean())
    else:
        supplied["costs"] = costs
    spec = as_spec(config.loss or "Loss")
    spec |= {key: torch.tensor(spec[key]).float() for key in spec.keys() & {"weight", "pos_weight"}}
    loss = build(spec, "loss", supplied)
    return Classifier(
        run.model,
        loss,
        optimizer=prepare(config.optimizer, "optimizer") if config.optimizer else None,
        costs=batch_costs if costs.per_example and isinstance(loss, CostLoss) else None,
        weights=2 if weighted else None,
    )


def fit_module(
    config: Experiment,
    run: Run,
    module: LightningModule,
    calibrate: Calibrate,
    workspace: Path,
    schedule: Mapping[str, Any],
    quiet: bool,
    **data: Any,
) -> Trainer:
    """Train until validation stops improving, and leave the best weights in ``module``."""
    monitor = "val/log_loss" if run.blueprint.calibrated else "val/loss"
    saving: dict[str, Any] = {"save_on_train_epoch_end": False, "enable_version_counter": False}
    saver = ModelCheckpoint(workspace, "best", monitor, **saving)
    latest = ModelCheckpoint(workspace, "latest", **saving)
    callbacks = [
        build(spec, "callbacks", {"seed": config.seed}) for spec in as_specs(config.callbacks)
    ]
    sampler = getattr(data.get("train_dataloaders"), "sampler", None)
    if isinstance(sampler, HardNegativeSampler) and not any(
        isinstance(callback, RefreshSampler) for callback in callbacks
    ):
        callbacks.append(RefreshSampler())
    if run.blueprint.calibrated:
        callbacks.append(calibrate)
    if config.patience is not None:
        # Without a least gain, classes that separate would train for ever.
        gain = _LEAST_GAIN * float(torch.special.entr(torch.tensor(run.schema.shares)).sum())
        stopper = EarlyStopping(monitor, gain, config.patience, check_on_train_epoch_end=False)
        callbacks.append(stopper)
    options = trainer_options(config, [*callbacks, saver, latest], quiet)
    if options.keys().isdisjoint(("max_steps", "max_epochs")):
        options["max_steps"] = MAX_STEPS
    if options.keys().isdisjoint(schedule):
        options |= schedule
    elif type(options.get("val_check_interval")) is int:  # steps, which may span short epochs
        options.setdefault("check_val_every_n_epoch", None)
    options.setdefault("num_sanity_val_steps", 0)
    trainer = Trainer(**options)
    resume = workspace / "latest.ckpt"
    if resume.exists():
        say("Resuming the interrupted training.")
    trainer.fit(module, **data, ckpt_path=resume if resume.exists() else None)
    if saver.best_model_path and trainer.is_global_zero:
        module.load_state_dict(read_checkpoint(saver.best_model_path)["state_dict"])
    return trainer


def trainer_options(config: Experiment, callbacks: list[Any], quiet: bool) -> dict[str, Any]:
    """The config's options for a Trainer, over defaults that write no files."""
    given, known = config.trainer or {}, parameters(Trainer)
    for key in given:
        if key not in known:
            raise ValueError(f"trainer has no option {key!r}. {suggest(key, known)}")
        if key in ("callbacks", "enable_checkpointing"):
            raise ValueError(f"A run sets trainer.{key} itself. List callbacks at the top level.")
    options = {"devices": 1, "logger": False, "enable_progress_bar": False}
    options |= {key: build_nested(value, "trainer") for key, value in given.items()}
    shown = [] if quiet or options["enable_progress_bar"] else [ShowSteps()]
    return {"enable_model_summary": False, "callbacks": callbacks + shown} | options


def _loss_is(config: Experiment, kind: type) -> bool:
    loss = config.loss and find(as_spec(config.loss), "loss")
    return isinstance(loss, type) and issubclass(loss, kind)
