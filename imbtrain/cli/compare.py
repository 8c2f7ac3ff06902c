"""``imbtrain compare``: several methods on the same folds."""

import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from imbtrain.cli.config import CompareConfig, FitConfig
from imbtrain.cli.fit import bias_and_variance
from imbtrain.cli.folds import Folds, Trial
from imbtrain.cli.formats import number, ranged
from imbtrain.cli.mistakes import check_showable, worst_mistakes
from imbtrain.cli.progress import say
from imbtrain.cli.report import write_report
from imbtrain.cli.results import described
from imbtrain.cli.setup import kept_apart, period
from imbtrain.cli.summary import ranking_grid, show, show_result
from imbtrain.data.options import DataOptions
from imbtrain.data.reading.folders import with_folder_roles
from imbtrain.data.streaming import should_stream
from imbtrain.data.table import suggest
from imbtrain.ensembles.base import VALIDATION_OPTIONS
from imbtrain.experiment.folder import REPORT_FILES, staged
from imbtrain.experiment.method import Method
from imbtrain.experiment.resolve import NOT_FOR_ENSEMBLES, encoder_options, resolved
from imbtrain.functional.metrics.bootstrap import Interval

METHOD_PARTS = ("loss", "sampler", "resampler", "callbacks", "module", "ensemble", "finetune")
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
_FOR_EMBEDDINGS = ["undersampling", "oversampling", "embedding", "cost-sensitive", "head"]
_OWN_KEYS = ("methods", "folds", "baseline")
COMPARE_FILES = (*REPORT_FILES, "best.yaml")


def compare(config: CompareConfig) -> None:
    """Rank the methods by cost, and write a report and the winner's config."""
    config.data = with_folder_roles(config.data)
    config.check_table()
    if should_stream(config.data):
        raise ValueError("compare needs a table that fits in memory. Pass a sample of the file.")
    if config.baseline is not None and config.baseline not in config.data.keep + config.data.drop:
        config.data = replace(config.data, drop=[*config.data.drop, config.baseline])
    out = config.output_folder("-compare")
    with staged(out, COMPARE_FILES, config.overwrite) as stage:
        folds = Folds(config)
        check_showable(config.show_mistakes, folds.embeds)
        if len(names := folds.schema.classes.names) == 2:
            say(f"The positive class is {names[1]!r}.")
        if config.data.test_path:
            say("data.test_path is kept unseen, for the fit that follows.")
        for note in folds.schema.notes:
            say(note)
        current = (
            None if config.baseline is None else folds.baseline(config.baseline, config.decision)
        )
        trials, failures = [], {}
        for name, settings in _methods(config, folds).items():
            try:
                trials.append(folds.run(name, _configured(config, settings, folds), stage / "work"))
            except Exception as error:  # one method's fault must not cost the others' results
                failures[name] = " ".join(str(error).split()) or type(error).__name__
                say(f"{name} failed: {failures[name]}")
        if not trials:
            raise ValueError(f"Every method failed. The first: {next(iter(failures.values()))}")
        by_name = {trial.name: trial for trial in trials}
        methods = [trial.figures() for trial in (*trials, current) if trial]
        methods.sort(key=lambda method: method["cost"][0])
        best = next(by_name[method["name"]] for method in methods if method["name"] in by_name)
        assert best.config
        notes = [f"{name} failed: {why}" for name, why in failures.items()]
        figures = described(
            best.run, best.evaluation, None, _split(folds), folds.schema.notes + notes
        )
        totals, verdict = figures["summary"], _verdict(best, by_name, current, folds)
        figures |= verdict | {"summary": f"{verdict['summary']} {totals}", "leader": best.name}
        figures |= {"methods": methods, "failed": failures, "importance": best.importance}
        figures |= worst_mistakes(best.evaluation, folds.held, config.show_mistakes)
        if config.bias_variance:
            source = folds.source.with_encoders(encoder_options(best.config))
            figures["bias_variance"] = bias_and_variance(best.config, source)
        title = f"Methods on {Path(str(config.data.path)).name}"
        write_report(stage / "result", title, figures, best.evaluation, ranking_grid(methods))
        winner = replace(best.config, bias_variance=0).as_yaml()
        (stage / "result" / "best.yaml").write_text(winner, encoding="utf-8")
    use = f"To train the leader: imbtrain fit --config {shlex.quote(str(out / 'best.yaml'))}"
    show_result(figures, ranking_grid(methods))
    show(*notes, f"Wrote {out / 'report.html'}.", use)


def _methods(config: CompareConfig, folds: Folds) -> dict[str, dict[str, Any]]:
    """Each method's settings, with plain training first and the config's own method last."""
    built_in = dict(BUILT_IN)
    if list(folds.schema.costs.actions) != folds.schema.classes.names:
        built_in["cost-sensitive"] = {"loss": "ExpectedCostLoss"}  # it alone learns extra actions
    listed = config.methods or list(built_in)
    if folds.embeds:
        built_in["head"] = BUILT_IN["table-model"] | {"ensemble": "EmbeddingHead"}
        listed = config.methods or _FOR_EMBEDDINGS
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


def _configured(config: CompareConfig, settings: dict[str, Any], folds: Folds) -> FitConfig:
    shared = {k: v for k, v in vars(config).items() if k not in (*_OWN_KEYS, *METHOD_PARTS)}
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
    return resolved(method, method.data, embeds=folds.embeds)


def _split(folds: Folds) -> str:
    schema, count = folds.schema, len(folds.splits)
    how = (
        "drawn within each class"
        if schema.options.time is None
        else "of time, each after its training rows"
    )
    return (
        f"{len(folds.held):,} rows{period(schema, folds.held)}, each held out by one of {count} "
        f"folds {how}.{kept_apart(schema)}"
    )


def _verdict(
    best: Trial, trials: dict[str, Trial], current: Trial | None, folds: Folds
) -> dict[str, Any]:
    """Whether the leader really costs less than plain training, and than the user's scores."""

    def against(other: Trial, name: str, choices: int) -> tuple[str, Interval]:
        # The leader was picked from several, so the interval is widened for their number.
        gap = folds.cost_gap(best, other, 1 - 0.05 / choices)
        if gap.low > 0:
            return f"costs more than {name} by {ranged(gap.value, gap[1:], number)} a row", gap
        saved = ranged(-gap.value, (-gap.high, -gap.low), number)
        if gap.high < 0:
            return f"costs less than {name} by {saved} a row", gap
        return f"cannot be told from {name}: it saves {saved} a row", gap

    verdict: dict[str, Any] = {
        "summary": "No method costs less than plain training.",
        "clear": False,
    }
    if PLAIN not in trials:
        verdict["summary"] = f"{best.name} leads, but plain training failed, so it has no baseline."
    elif best.name != PLAIN:
        words, gap = against(trials[PLAIN], "plain training", len(trials) - 1)
        summary = f"{best.name} leads, {'and' if gap.high < 0 else 'but'} {words}."
        verdict = {"summary": summary, "clear": gap.high < 0, "against_plain": list(gap)}
    if current:
        words, gap = against(current, "your scores", len(trials))
        verdict["summary"] += f" The leader {words}."
        verdict["against_baseline"] = list(gap)
    return verdict
