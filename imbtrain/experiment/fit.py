"""The one path from encoded rows to a run: train, then calibrate on held-out logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from imbtrain.batches import batch_costs
from imbtrain.callbacks import Calibrate
from imbtrain.costs import CostMatrix
from imbtrain.data.options import changed
from imbtrain.data.schema import Schema
from imbtrain.data.splits import Splits
from imbtrain.data.streaming import StreamedSplits
from imbtrain.data.table import suggest
from imbtrain.decision import Budget
from imbtrain.ensembles import EmbeddingHead, Ensemble
from imbtrain.ensembles.table.model import TableModel, enough_folds
from imbtrain.experiment.budgets import check_budget_groups
from imbtrain.experiment.components import build, build_nested, find, parameters, prepare
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.evaluation.testing import on_test_rows
from imbtrain.experiment.finetune import BATCH_SIZE, FineTuning, Scheduled, trainer_options
from imbtrain.experiment.memory import background_of
from imbtrain.experiment.method import Method, Spec, as_spec, as_specs
from imbtrain.experiment.model_spec import ModelSpec
from imbtrain.experiment.rebalance import rebalanced
from imbtrain.experiment.run import Run
from imbtrain.functional.losses import regrets
from imbtrain.losses import CostLoss, ExpectedCostLoss
from imbtrain.models import Classifier
from imbtrain.seeding import seeded_globally
from imbtrain.training.loaders import scoring_loader, training_loader
from imbtrain.training.network import fit_network
from imbtrain.training.rows import Rows
from imbtrain.training.splits import periods

_LEAST_GAIN = 1e-3  # of the log loss that the class shares alone would give
_STRETCHES = 3  # of time, in each fold
_LEAST_LATER_ROWS = 100  # of each class, to calibrate on the later half alone


@dataclass
class Fit:
    """Trains a resolved ``method``.

    Attributes:
        checkpoints: A folder from which a second fit continues an interrupted one.
        watchers: Callbacks that show the progress.
    """

    method: Method
    seed: int
    checkpoints: Path | None = None
    watchers: Sequence[Callback] = ()

    def on(self, splits: Splits) -> Run:
        return self._trained(splits)[0]

    def measured(self, splits: Splits) -> tuple[Run, Evaluation | None]:
        """The trained run, and its evaluation if there are test rows."""
        run, out_of_fold = self._trained(splits)
        return run, on_test_rows(run, splits, out_of_fold) if splits.tables.test else None

    def _trained(self, splits: Splits) -> tuple[Run, Tensor | None]:
        out_of_fold = None
        with self.new_run(splits.schema) as run:
            if run.budget_column is not None:  # before any time is spent
                check_budget_groups(splits.tables.whole, run.budget_column, run.rule.limit)
            if isinstance(run.model, Ensemble):
                out_of_fold = self._ensemble(run, splits)
            elif self.method.finetune:
                self._finetuned(run, splits)
            else:
                self._network(run, splits)
                if isinstance(run.rule, Budget) and run.schema.encoder.rates:
                    out_of_fold = run.logits(splits.train.x)  # at least its ids' rates are
        run.memory.seen, run.schema.usual_gaps = splits.seen, splits.usual_gaps()
        run.memory.background = background_of(splits.train, run.schema.encoder)
        return run.eval(), out_of_fold

    @contextmanager
    def new_run(self, schema: Schema) -> Iterator[Run]:
        """An untrained run. The global generators follow the seed meanwhile, and are put back."""
        loss = self.method.loss and find(as_spec(self.method.loss), "loss")
        kind = loss if isinstance(loss, type) else object
        by_action = issubclass(kind, ExpectedCostLoss)
        parts = {
            part: as_spec(component) if (component := getattr(self.method, part)) else None
            for part in ("network", "module", "ensemble")
        }
        parts["ensemble"] = parts["ensemble"] and _suited(parts["ensemble"], schema)
        spec = ModelSpec(
            in_features=schema.encoder.width or None,
            outputs=len(schema.costs.actions if by_action else schema.classes),
            calibrated=not (by_action or (issubclass(kind, CostLoss) and schema.costs.columns)),
            seed=self.seed,
            decision=as_spec(self.method.decision or "MinExpectedCost"),
            **parts,
        )
        with seeded_globally(self.seed):
            yield Run(schema, spec)

    def _ensemble(self, run: Run, splits: Splits) -> Tensor:
        """Returns each training row's out-of-fold logits, or NaN if it was never held out."""
        rows, model = splits.train, run.model
        assert isinstance(model, Ensemble)
        groups = rows.groups
        if rows.times is not None:  # folds that trained only on the past would miss the newest rows
            spans = periods(rows.times, _STRETCHES * model.folds, groups)
            groups = groups if spans is None else spans
        options, folder = self._trainer_options([]), self.checkpoints
        model.fit(
            rows.x, rows.y, weights=rows.weights, groups=groups, trainer=options, checkpoints=folder
        )
        model.cpu()
        held, probs = model.held_out.rows.numpy(), model.held_out.probs.double()
        logits = probs.new_full((len(rows), rows.num_classes), torch.nan)
        logits[held] = probs.clamp_min(torch.finfo(torch.float32).tiny).log()
        if splits.val is not None:
            run.calibrate(run.logits(splits.val.x), splits.val)
            return logits
        if rows.times is not None:  # the class shares drift, and the later ones are nearer to come
            later = held[rows.times[held] >= np.median(rows.times)]
            held = later if rows.counts(later).min() >= _LEAST_LATER_ROWS else held
        run.calibrate(logits[held], rows[held])
        return logits

    def _network(self, run: Run, splits: Splits) -> None:
        (rows, sampler, counts), val = rebalanced(self.method, splits, self.seed), splits.val
        assert val
        assert val.costs
        assert rows.costs
        options, is_streamed = splits.schema.options, isinstance(splits, StreamedSplits)
        priced = rows.costs.per_example and not run.spec.calibrated
        if priced and is_streamed:
            raise ValueError(
                "A streamed file takes no loss with costs from columns. Leave it out, or load the "
                "file with --data.stream false."
            )
        interval = 250 if is_streamed else min(max(50, len(rows) // (8 * options.batch_size)), 2000)
        loader = training_loader(rows, sampler, options.batch_size, options.num_workers, priced)
        self._validated(run, self.module(run, counts, rows.costs), interval, loader, val)
        run.calibrate(run.logits(val.x), val)

    def _finetuned(self, run: Run, splits: Splits) -> None:
        tables, schema = splits.tables, run.schema
        assert splits.val
        assert tables.val
        network = FineTuning(schema.encoder, splits, run.model)
        numbered, val = network.numbered(splits.train, splits.val)
        rows, sampler, counts = rebalanced(self.method, splits, self.seed, numbered.x)
        assert rows.costs
        size = schema.options.batch_size if "batch_size" in changed(schema.options) else BATCH_SIZE
        priced = rows.costs.per_example and not run.spec.calibrated
        loader = training_loader(rows, sampler, size, 0, priced)
        options = trainer_options(self.method.trainer or {}, len(loader))
        tuning = replace(self, method=replace(self.method, trainer=options))
        module = self.module(run, counts, rows.costs, partial(Scheduled, network))
        tuning._validated(run, module, None, loader, val)
        schema.encoder = replace(schema.encoder, contents=network.contents())
        splits.val = schema.rows(tables.val)
        run.calibrate(run.logits(splits.val.x), splits.val)

    def _validated(
        self, run: Run, module: Any, interval: int | None, loader: Any, val: Rows
    ) -> None:
        assert val.costs
        is_priced = val.costs.per_example and not self.method.module
        calibrate = Calibrate(
            self.head,
            batch_costs if is_priced else None if val.costs.per_example else val.costs,
            weights=None if val.weights is None else "weights",
        )
        loaders = {"train_dataloaders": loader, "val_dataloaders": scoring_loader(val, is_priced)}
        self.train(run, module, calibrate, interval, **loaders)

    @property
    def head(self) -> str | None:
        """The submodule that gives the logits. Whatever a network returns is its logits."""
        return self.method.head if self.method.module else "network"

    def module(
        self,
        run: Run,
        counts: Tensor | None,
        costs: CostMatrix,
        kind: Callable[..., Any] | None = None,
    ) -> Any:
        """The LightningModule that trains the run's network, or the one that ``kind`` builds."""
        method = self.method
        if method.module:
            return run.model
        supplied: dict[str, Any] = {} if counts is None else {"counts": counts.clamp_min(1)}
        if costs.per_example:
            supplied["unit"] = float(regrets(costs.by_action).mean())
        else:
            supplied["costs"] = costs
        spec = as_spec(method.loss or "Loss")
        spec |= {
            key: torch.tensor(spec[key]).float() for key in spec.keys() & {"weight", "pos_weight"}
        }
        loss = build(spec, "loss", supplied)
        return (kind or partial(Classifier, run.model))(
            loss,
            optimizer=prepare(method.optimizer, "optimizer") if method.optimizer else None,
            costs=batch_costs if costs.per_example and isinstance(loss, CostLoss) else None,
        )

    def train(
        self,
        run: Run,
        module: LightningModule,
        calibrate: Calibrate,
        interval: int | None,
        **data: Any,
    ) -> Trainer:
        """Train ``module``, validating every ``interval`` steps or else every epoch."""
        specs, calibrated = as_specs(self.method.callbacks), run.spec.calibrated
        callbacks = [build(spec, "callbacks", {"seed": self.seed}) for spec in specs]
        options = self._trainer_options(callbacks + [calibrate] * calibrated)
        if interval and "check_val_every_n_epoch" not in options:
            options.setdefault("val_check_interval", interval)
        if type(options.get("val_check_interval")) is int:  # steps, which may span short epochs
            options.setdefault("check_val_every_n_epoch", None)
        # Without a least gain, classes that separate would train for ever.
        gain = _LEAST_GAIN * float(torch.special.entr(torch.tensor(run.schema.shares)).sum())
        monitor, patience = "val/log_loss" if calibrated else "val/loss", self.method.patience
        return fit_network(module, options, monitor, gain, patience, self.checkpoints, **data)

    def _trainer_options(self, callbacks: list[Any]) -> dict[str, Any]:
        given, known = self.method.trainer or {}, parameters(Trainer)
        for key in given:
            if key not in known:
                raise ValueError(f"trainer has no option {key!r}. {suggest(key, known)}")
            if key in ("callbacks", "enable_checkpointing"):
                raise ValueError(
                    f"A run sets trainer.{key} itself. List callbacks at the top level."
                )
        options = {key: build_nested(value, "trainer") for key, value in given.items()}
        watchers = () if options.get("enable_progress_bar") else self.watchers
        return options | {"callbacks": [*callbacks, *watchers]}


def _suited(ensemble: Spec, schema: Schema) -> Spec:
    """``ensemble``, with the arguments that follow from the table."""
    spec, kind, encoder = dict(ensemble), find(ensemble, "ensemble"), schema.encoder
    if "batch_size" in changed(schema.options):
        spec["batch_size"] = schema.options.batch_size
    if kind is TableModel:
        spec.setdefault("folds", enough_folds(schema.counts))
    if kind is EmbeddingHead:
        spec.setdefault("table_width", encoder.table_width if encoder.contents.kinds else 0)
    return spec
