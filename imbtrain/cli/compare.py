"""``imbtrain compare``: several methods on the same folds."""

import shlex
import time
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from imbtrain.cli.config import CompareConfig, FitConfig
from imbtrain.cli.fit import bias_and_variance
from imbtrain.cli.progress import say
from imbtrain.cli.report import write_report
from imbtrain.cli.summary import number, ranking_grid, show
from imbtrain.data.options import DataOptions
from imbtrain.data.source import Source
from imbtrain.data.streaming import should_stream
from imbtrain.data.table import suggest
from imbtrain.ensembles.base import VALIDATION_OPTIONS
from imbtrain.experiment.evaluation import Evaluation
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.folder import REPORT_FILES, staged
from imbtrain.experiment.method import Method
from imbtrain.experiment.resolve import NOT_FOR_ENSEMBLES, resolved
from imbtrain.functional import metrics
from imbtrain.functional.metrics.bootstrap import Interval, bootstrap

METHOD_PARTS = ("loss", "sampler", "resampler", "callbacks", "module", "ensemble")
PLAIN = "plain"
BUILT_IN: dict[str, dict[str, Any]] = {
    PLAIN: {},
    "undersampling": {"sampler": {"use": "UnderSampler", "ratio": 0.1}},
    "oversampling": {"sampler": {"use": "SMOTESampler", "ratio": 0.25}},
    "hybrid": {"resampler": {"use": "smote_enn", "ratio": 0.25}},
    "embedding": {"callbacks": "EmbeddingSMOTE"},
    "cost-sensitive": {"loss": "CostWeightedCrossEntropy"},
    "bagging": {"ensemble": "Bagging", "optimizer": None},
    "table-model": {"ensemble": "TableModel", "network": None, "optimizer": None},
}
COMPARE_FILES = (*REPORT_FILES, "best.yaml")


@dataclass
class Trial:
    """A method's evaluation on the rows that the folds held out."""

    name: str
    config: FitConfig
    evaluation: Evaluation
    seconds: float


def compare(config: CompareConfig) -> None:
    """Rank the methods by cost, and write a report and the winner's config."""
    config.check_table()
    if should_stream(config.data):
        raise ValueError("compare needs a table that fits in memory. Pass a sample of the file.")
    out = config.output_folder("-compare")
    with staged(out, COMPARE_FILES, config.overwrite) as stage:
        folds = Folds(config)
        if len(names := folds.schema.classes.names) == 2:
            say(f"The positive class is {names[1]!r}.")
        if config.data.test_path:
            say("data.test_path is kept unseen, for the fit that follows.")
        for note in folds.schema.notes:
            say(note)
        trials, failures = [], {}
        for name, settings in _methods(config, folds).items():
            try:
                trials.append(folds.run(name, _configured(config, settings), stage / "work"))
            except Exception as error:  # one method's fault must not cost the others' results
                failures[name] = " ".join(str(error).split()) or type(error).__name__
                say(f"{name} failed: {failures[name]}")
        if not trials:
            raise ValueError(f"Every method failed. The first: {next(iter(failures.values()))}")
        methods = sorted(map(folds.figures, trials), key=lambda method: method["cost"][0])
        by_name = {trial.name: trial for trial in trials}
        best = by_name[methods[0]["name"]]
        notes = [
            f"{name} failed: {why}" for name, why in failures.items()
        ] + best.evaluation.caveats()
        figures = best.evaluation.figures() | _verdict(best, by_name, folds)
        figures |= {"methods": methods, "failed": failures, "notes": folds.schema.notes + notes}
        if config.bias_variance:
            figures["bias_variance"] = bias_and_variance(best.config, folds.source)
        title = f"Methods on {Path(str(config.data.path)).name}"
        write_report(stage / "result", title, figures, best.evaluation, ranking_grid(methods))
        winner = replace(best.config, bias_variance=0).as_yaml()
        (stage / "result" / "best.yaml").write_text(winner, encoding="utf-8")
    use = f"To train the leader: imbtrain fit --config {shlex.quote(str(out / 'best.yaml'))}"
    show(ranking_grid(methods), figures["summary"], *notes, f"Wrote {out / 'report.html'}.", use)


class Folds:
    """The folds that all methods share, and the rows that they hold out."""

    def __init__(self, config: CompareConfig) -> None:
        self.source = source = Source.read(config.data.path, config.data, config.costs, config.seed)
        self.splits, self.seed = source.folds(config.folds), config.seed
        rows = np.concatenate([held for _, held in self.splits])
        # It prices the pooled rows. Each fold trains on an encoding of its own.
        pooled = source.split(self.splits[0][0], rows, validate=False)
        assert pooled.test
        self.schema, self.held = pooled.schema, replace(pooled.test, x=torch.empty(0))
        assert self.held.costs
        self.costs = self.held.costs

    def run(self, name: str, config: FitConfig, workspace: Path) -> Trial:
        parts = []
        for index in range(len(self.splits)):
            file = (
                workspace / config.fingerprint() / f"{index + 1}-of-{len(self.splits)}.safetensors"
            )
            kept = file.exists()
            if not kept:
                self._train_fold(config, index, file)
            parts.append(load_file(file))
            say(f"{name}: fold {index + 1} of {len(self.splits)}" + " (done earlier)" * kept)
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        held, calibrated = self.held, bool(joined["calibrated"].all())
        scores, actions = joined["scores"], joined["actions"]
        evaluation = Evaluation(
            self.schema, held.y, self.costs, held.weights, scores, actions, calibrated
        )
        return Trial(name, config, evaluation, joined["seconds"].sum().item())

    def figures(self, trial: Trial) -> dict[str, Any]:
        evaluation = trial.evaluation
        return {
            "name": trial.name,
            "cost": list(self.cost(trial)),
            "ap": list(self._interval(metrics.average_precision, evaluation.scores, resamples=200)),
            "savings": evaluation.figures()["decisions"]["savings"],
            "seconds": trial.seconds,
        }

    def cost(self, trial: Trial, **options: Any) -> Interval:
        cost = partial(metrics.mean_cost, costs=self.costs)
        return self._interval(cost, trial.evaluation.actions, **options)

    def _interval(self, metric: Any, scores: Tensor, **options: Any) -> Interval:
        generator = torch.Generator().manual_seed(self.seed)
        options |= {
            "weights": self.held.weights,
            "groups": self.held.groups,
            "generator": generator,
        }
        return bootstrap(metric, scores, self.held.y, **options)

    def _train_fold(self, config: FitConfig, index: int, file: Path) -> None:
        splits = self.source.split(*self.splits[index], not config.ensemble)
        assert splits.test
        start = time.perf_counter()
        run = Fit(config, config.seed, file.with_suffix("")).on(splits)
        evaluation = run.evaluate(splits.test, splits.test_table)
        result = {
            "scores": evaluation.scores.contiguous(),
            "actions": evaluation.actions,
            "calibrated": torch.tensor([evaluation.calibrated]),
            "seconds": torch.tensor([time.perf_counter() - start]),
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(result, file.with_suffix(".draft"))
        file.with_suffix(".draft").replace(file)


def _methods(config: CompareConfig, folds: Folds) -> dict[str, dict[str, Any]]:
    """Each method's settings, with plain training first and the config's own method last."""
    built_in = dict(BUILT_IN)
    if list(folds.schema.costs.actions) != folds.schema.classes.names:
        built_in["cost-sensitive"] = {"loss": "ExpectedCostLoss"}  # it alone learns extra actions
    listed = config.methods or list(built_in)
    chosen = {PLAIN: None} | (dict.fromkeys(listed) if isinstance(listed, list) else listed)
    own = {part: getattr(config, part) for part in config.named(*METHOD_PARTS)}
    methods = {}
    for name, settings in (chosen | ({"yours": own} if own else {})).items():
        if settings is None and name not in built_in:
            raise ValueError(f"There is no built-in method {name!r}. {suggest(name, built_in)}")
        methods[str(name)] = built_in[name] if settings is None else settings
        known = [field.name for field in fields(Method)]
        for key in methods[str(name)].keys() - known:
            raise ValueError(f"methods.{name} has no setting {key!r}. {suggest(key, known)}")
    return methods


def _configured(config: CompareConfig, settings: dict[str, Any]) -> FitConfig:
    shared = {k: v for k, v in vars(config).items() if k not in ("methods", "folds", *METHOD_PARTS)}
    method = FitConfig(**shared | settings)
    if not method.named("network", *METHOD_PARTS):
        method.network = "MLP"
    method.check_one_device("compare")
    # What is shared goes to the methods that can use it.
    if not method.module:
        method.head = settings.get("head")
    if method.ensemble:
        usual = {name: getattr(DataOptions, name) for name in NOT_FOR_ENSEMBLES}
        method.data = replace(method.data, **usual)
        method.patience = settings.get("patience", Method.patience)
        trainer = {k: v for k, v in (method.trainer or {}).items() if k not in VALIDATION_OPTIONS}
        method.trainer = settings.get("trainer", trainer)
    return resolved(method, method.data)


def _verdict(best: Trial, trials: dict[str, Trial], folds: Folds) -> dict[str, Any]:
    """Whether the leader really costs less than plain training."""
    if best.name == PLAIN or PLAIN not in trials:
        unmeasured = f"{best.name} leads, but plain training failed, so it has no baseline."
        summary = "No method costs less than plain training." if PLAIN in trials else unmeasured
        return {"summary": summary, "clear": False}
    # The leader was picked from several, so the interval is widened for their number.
    confidence = 1 - 0.05 / (len(trials) - 1)
    plain = trials[PLAIN].evaluation.actions
    gap = folds.cost(best, baseline=plain, confidence=confidence, resamples=3000)
    saved = f"{number(-gap.value)} a row ({number(-gap.high)} to {number(-gap.low)})"
    summary = f"{best.name} leads, and costs less than plain training by {saved}."
    if gap.high >= 0:
        summary = f"{best.name} leads, but cannot be told from plain training: it saves {saved}."
    return {"summary": summary, "clear": gap.high < 0, "against_plain": list(gap)}
