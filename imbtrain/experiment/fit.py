"""``imbtrain fit``."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.data.source import Source, Splits
from imbtrain.data.streaming import StreamSource, should_stream
from imbtrain.ensembles import decompose_error
from imbtrain.experiment.config import Experiment, FitConfig, repeatable
from imbtrain.experiment.outcome import Outcome
from imbtrain.experiment.own_data import train_on_datamodule
from imbtrain.experiment.progress import is_first_process, say
from imbtrain.experiment.report import REPORT_FILES, write_report
from imbtrain.experiment.run import Run
from imbtrain.experiment.store import RUN_FILES, output_folder, resumable, save_run, staged
from imbtrain.experiment.summary import scores_grid, sentence, show
from imbtrain.experiment.training import check_one_device, resolved, train


def fit(config: FitConfig) -> None:
    """Train, score the test rows, save the run and print its result."""
    streamed = not config.datamodule and should_stream(config.data)
    config = resolved(config, tabular=not (config.datamodule or streamed))
    if config.bias_variance:
        check_one_device(config, "bias_variance")
        if streamed or not (config.data.test_size or config.data.test_path):
            raise ValueError("bias_variance needs test rows, and a table that fits in memory.")
    out = output_folder(config)
    with staged(out, RUN_FILES, config.overwrite) as stage, resumable(stage, config) as workspace:
        if config.datamodule:
            run, outcome = train_on_datamodule(config, workspace)
        else:
            source = (StreamSource if streamed else Source)(config.data, config.costs, config.seed)
            run, outcome = _train_on_table(config, source, workspace)
        if not is_first_process():
            return
        save_run(run, stage / "result")
        (stage / "result" / "config.yaml").write_text(repeatable(config), encoding="utf-8")
        if outcome:
            figures = outcome.figures()
            figures |= {"summary": sentence(figures), "notes": run.schema.notes + outcome.caveats()}
            if config.bias_variance:
                assert isinstance(source, Source)
                figures["bias_variance"] = bias_and_variance(config, source)
            write_report(stage / "result", f"Test result of {out.name}", figures, outcome)
    for name in REPORT_FILES:  # they describe the model that was replaced
        for stale in out.glob(f"evaluation-*/{name}") if config.overwrite else ():
            stale.unlink()
    if outcome:
        show(scores_grid(figures), figures["summary"], *outcome.caveats())
    print(f"Saved the run in {out}" + (", with report.html." if outcome else ". No test rows."))


def _train_on_table(
    config: FitConfig, source: Source | StreamSource, workspace: Path
) -> tuple[Run, Outcome | None]:
    splits = source.splits(validate=not config.ensemble)
    say(_described(splits))
    for note in splits.schema.notes:
        say(note)
    run = train(config, splits, workspace)
    return run, None if splits.test is None else run.outcome_on(splits.test, splits.test_table)


def _described(splits: Splits) -> str:
    parts = {"training": splits.train, "validation": splits.val, "test": splits.test}
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in parts.items() if rows)
    names, rows = splits.schema.classes.names, splits.train
    totals = rows.y.bincount(rows.weights, len(names))
    classes = f"The positive class is {names[1]!r}" if len(names) == 2 else f"{len(names)} classes"
    share = (totals[1] if len(names) == 2 else totals.min()) / totals.sum()
    which = "" if len(names) == 2 else "the rarest "
    return f"Rows: {sizes}. {classes} ({which}{100 * share:.3g}%)."


def bias_and_variance(config: Experiment, source: Source) -> dict[str, Any]:
    """Retrain on resampled training rows, and split the error on the test rows."""
    pool, test = source.test_split()
    if test is None:
        raise ValueError("bias_variance needs test rows. Set data.test_size above 0.")
    held = source.split(pool, test, validate=False).test
    assert held

    def probabilities(rows: NDArray[np.intp]) -> Tensor:
        splits = source.split(pool[rows], test, validate=not config.ensemble)
        assert splits.test
        with TemporaryDirectory() as workspace:
            run = train(replace(config, decision=None), splits, Path(workspace), quiet=True)
        return run.outcome_on(splits.test).scores

    say(f"Retraining {config.bias_variance} times for bias and variance.")
    parts = decompose_error(
        probabilities,
        source.all.labels[pool],
        held.y,
        weights=held.weights,
        groups=None if source.groups is None else source.groups[pool],
        rounds=config.bias_variance,
        seed=config.seed,
    )
    return {name: getattr(parts, name) for name in ("error", "bias_squared", "variance")}
