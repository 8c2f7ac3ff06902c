"""Train methods on the same folds, and pool the rows that those hold out."""

import json
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.special import ndtri
from scipy.stats import rankdata
from torch import Tensor

from imbtrain.cli.config import CompareConfig, FitConfig
from imbtrain.cli.progress import say
from imbtrain.data.source import Source
from imbtrain.decision import Calibrator
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.evaluation.importance import column_importance
from imbtrain.experiment.evaluation.testing import among, on_rows
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.method import Method
from imbtrain.experiment.resolve import encoder_options
from imbtrain.experiment.scorer import Decisions, Scorer
from imbtrain.functional import metrics
from imbtrain.functional.metrics.bootstrap import Interval, bootstrap
from imbtrain.training.rows import Rows


@dataclass
class Trial:
    """A method's evaluation on the rows that the folds held out.

    Attributes:
        run: Untrained. It holds the method's rule.
        importance: Of the columns, in the last fold.
    """

    name: str
    config: FitConfig | None
    run: Scorer
    evaluation: Evaluation
    seconds: float
    importance: dict[str, float]

    def figures(self) -> dict[str, Any]:
        figures = self.evaluation.figures()
        rates, ends = figures["decisions"], figures["intervals"]
        return {
            "name": self.name,
            "cost": [rates["cost"], *ends["decisions"]["cost"]],
            "ap": [figures["ap"], *ends["ap"]],
            "savings": rates["savings"],
            "savings_interval": ends["decisions"]["savings"],
            "seconds": self.seconds,
        }


class Folds:
    """The folds that all methods share, and the rows that they hold out."""

    def __init__(self, config: CompareConfig) -> None:
        data = replace(config.data, test_path=None)
        self.source = source = Source.read(
            data.path, data, config.costs, config.seed, encoder_options(config)
        )
        self.splits, self.seed = source.folds(config.folds), config.seed
        rows = np.concatenate([held for _, held in self.splits])
        self.held, others = source.all.take(rows), np.delete(np.arange(len(source.all)), rows)
        self.held.left_out = (*source.all.left_out, source.all.table.take(others))
        # It prices the pooled rows. Each fold trains on an encoding of its own.
        self.schema = source.schema(source.all.take(self.splits[0][0]))

    @property
    def embeds(self) -> bool:
        return bool(self.schema.encoder.contents.kinds)

    def run(self, name: str, config: FitConfig, workspace: Path) -> Trial:
        parts, count = [], len(self.splits)
        source = self.source.with_encoders(encoder_options(config))
        for index in range(count):
            file = workspace / config.fingerprint() / f"{index + 1}-of-{count}.safetensors"
            kept = file.exists()
            if not kept:
                self._train_fold(config, source, index, file)
            parts.append(load_file(file))
            say(f"{name}: fold {index + 1} of {count}" + " (done earlier)" * kept)
        with safe_open(file, "pt") as last:
            importance = json.loads(last.metadata()["importance"])
        scores, actions, seconds = (
            torch.cat([part[key] for part in parts]) for key in ("scores", "actions", "seconds")
        )
        pooled = self._pooled(config, Decisions(scores, actions))
        return Trial(name, config, *pooled, seconds.sum().item(), importance)

    def baseline(self, column: object, decision: Any) -> Trial:
        """The user's own scores, calibrated on each fold's training rows and decided alike."""
        if len(self.schema.classes) != 2:
            raise ValueError(
                "baseline is one score for two classes. Set data.positive, or leave it out."
            )
        method, rows = Method(decision=decision), self.source.all
        values = rows.table.numbers(column, "baseline", complete=True)
        ranks = torch.from_numpy(ndtri((rankdata(values) - 0.5) / len(values)))
        if metrics.roc_auc(ranks, rows.labels) < 0.5:  # as with a credit score
            ranks = -ranks
            say(f"A lower {column} is read as a higher risk.")
        parts = []
        for train, held in self.splits:
            known, tested = rows.take(train), rows.table.take(held)
            y, weights = (
                torch.from_numpy(known.labels),
                known.real_life_weights(self.schema.classes, self.schema.options),
            )
            masses, costs = (
                None if weights is None else torch.from_numpy(weights),
                self.schema.costs,
            )
            scale = Calibrator(2, segments=8, inputs="logits").fit(ranks[train], y, masses)
            logits = scale(ranks).double().clamp_min(1e-300).log()
            with Fit(method, self.seed).new_run(self.schema) as run:
                run.calibrate(
                    logits[train],
                    Rows(logits[train], y, 2, masses, costs.matrix(known.table), known.groups),
                )
            parts.append(run.decide(logits[held], costs.matrix(tested), tested))
        pooled = self._pooled(method, Decisions(*map(torch.cat, zip(*parts, strict=True))))
        # Its ranking is that of the scores themselves, whatever the folds' calibrators did.
        pooled[1].scores = torch.stack([-ranks, ranks], 1)[
            np.concatenate([held for _, held in self.splits])
        ].softmax(1)
        return Trial(f"{column} (yours today)", None, *pooled, 0, {})

    def cost_gap(self, trial: Trial, other: Trial, confidence: float) -> Interval:
        """What ``trial`` costs a row more than ``other``, on the same draws of the rows."""
        rows = trial.evaluation
        return bootstrap(
            partial(metrics.mean_cost, costs=rows.costs),
            rows.actions,
            rows.labels,
            baseline=other.evaluation.actions,
            weights=rows.weights,
            groups=rows.groups,
            resamples=3000,
            confidence=confidence,
            generator=torch.Generator().manual_seed(self.seed),
        )

    def _pooled(self, method: Method, decided: Decisions) -> tuple[Scorer, Evaluation]:
        """A budget goes to all folds' rows together, since those make up whole days."""
        with Fit(method, self.seed).new_run(self.schema) as run:
            return run, among(run, self.held, np.arange(len(self.held)), decided)

    def _train_fold(self, config: FitConfig, source: Source, index: int, file: Path) -> None:
        splits = source.split(*self.splits[index], not config.ensemble)
        assert splits.tables.test
        start = time.perf_counter()
        run = Fit(config, config.seed, file.with_suffix("")).on(splits)
        evaluation = on_rows(run, splits.tables.test)
        result: dict[str, Tensor] = {
            "scores": evaluation.scores.contiguous(),
            "actions": evaluation.actions,
            "seconds": torch.tensor([time.perf_counter() - start]),
        }
        is_last = index == len(self.splits) - 1
        importance = column_importance(run, splits.tables.test) if is_last else {}
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(result, file.with_suffix(".draft"), {"importance": json.dumps(importance)})
        file.with_suffix(".draft").replace(file)
