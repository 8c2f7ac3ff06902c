"""``imbtrain fit``."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from imbtrain.cli.config import Experiment, FitConfig
from imbtrain.cli.formats import percent
from imbtrain.cli.mistakes import check_showable, worst_mistakes
from imbtrain.cli.progress import say
from imbtrain.cli.report import write_report
from imbtrain.cli.results import described
from imbtrain.cli.setup import split_of
from imbtrain.cli.show_steps import ShowSteps
from imbtrain.cli.summary import Figures, show_result
from imbtrain.data.options import changed
from imbtrain.data.reading.folders import with_folder_roles
from imbtrain.data.source import Source
from imbtrain.data.splits import Splits
from imbtrain.data.streaming import StreamSource, should_stream
from imbtrain.ensembles import decompose_error
from imbtrain.experiment.components import build
from imbtrain.experiment.evaluation.figures import Evaluation
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.folder import RUN_FILES, is_first_process, staged
from imbtrain.experiment.own_data import fit_on_datamodule
from imbtrain.experiment.resolve import encoder_options, resolved
from imbtrain.experiment.run import Run
from imbtrain.experiment.store import write_run
from imbtrain.seeding import seeded_globally
from imbtrain.training.fit import is_intact

Result = tuple[Run, Evaluation | None, Figures]


def fit(config: FitConfig) -> None:
    """Train, score the test rows, save the run and print its result."""
    config.data = data = with_folder_roles(config.data)
    if config.datamodule:
        for name in config.named("bias_variance") + [f"data.{name}" for name in changed(data)]:
            raise ValueError(f"A datamodule brings its own loaders, so leave out {name}.")
    else:
        config.check_table()
    is_large = not config.datamodule and should_stream(data)
    resolve = partial(resolved, config, data, tabular=not config.datamodule, is_large=is_large)
    config = resolve()
    streamed = is_large and not (config.ensemble or config.finetune)
    if config.bias_variance:
        config.check_one_device("bias_variance")
        if streamed or not (data.test_size or data.test_path):
            raise ValueError("bias_variance needs test rows, and no network that streams.")
    if config.refit and (config.datamodule or streamed):
        raise ValueError("refit is for a table, and no network that streams. Leave it out.")
    out = config.output_folder()
    with staged(out, RUN_FILES, config.overwrite) as stage, _resumable(stage, config) as folder:
        source = None if config.datamodule else _source(config, is_large, streamed)
        embeds = isinstance(source, Source) and bool(source.found.contents.kinds)
        check_showable(config.show_mistakes, embeds)
        config = resolve(embeds=embeds)
        training = Fit(config, config.seed, folder, [ShowSteps()])
        result = _on_table(config, training, source) if source else _on_datamodule(config, training)
        run, evaluation, figures = result
        if not is_first_process():
            return
        run.config = config.as_yaml()
        write_run(run.stored(), stage / "result")
        if evaluation:
            write_report(stage / "result", f"Test result of {out.name}", figures, evaluation)
    if evaluation:
        show_result(figures)
    print(f"Saved the run in {out}" + (", with report.html." if evaluation else ". No test rows."))


def _on_datamodule(config: FitConfig, training: Fit) -> Result:
    assert config.datamodule
    with seeded_globally(config.seed):
        own = build(config.datamodule, "datamodule")
        run, evaluation = fit_on_datamodule(training, own, config.costs)
    split = "Those of the datamodule's test loader."
    return run, evaluation, described(run, evaluation, None, split, []) if evaluation else {}


def _source(config: FitConfig, is_large: bool, streamed: bool) -> Source | StreamSource:
    reading = config.data, config.costs, config.seed, encoder_options(config)
    if not is_large:
        return Source.read(config.data.path, *reading)
    return StreamSource(*reading) if streamed else StreamSource(*reading).sampled()


def _on_table(config: FitConfig, training: Fit, source: Source | StreamSource) -> Result:
    """Measure a model on test rows, and then train the one to save on those too."""
    validate = not config.ensemble
    splits = source.splits(validate=validate)
    schema = splits.schema
    for line in (_described(splits), *schema.notes):
        say(line)
    run, evaluation = training.measured(splits)
    if not evaluation:
        return run, None, {}
    figures = described(
        run, evaluation, splits.tables.test, split_of(schema, splits.tables), schema.notes
    )
    figures |= worst_mistakes(evaluation, splits.tables.test, config.show_mistakes)
    del splits  # before the next fit encodes the rows again
    saved = "The measured one."
    if isinstance(source, Source):
        if config.bias_variance:
            figures["bias_variance"] = bias_and_variance(config, source)
        if (not validate if config.refit is None else config.refit) and not config.data.test_path:
            say(f"Training the model to save on all {len(source.all):,} rows.")
            folder = training.checkpoints and training.checkpoints / "refit"
            run = replace(training, checkpoints=folder).on(source.whole(validate=validate))
            run.schema.usual_gaps |= schema.usual_gaps
            saved = f"Trained again on all {len(source.all):,} rows, the test rows included."
    figures["setup"]["Saved model"] = saved
    return run, evaluation, figures


@contextmanager
def _resumable(stage: Path, config: Experiment) -> Iterator[Path]:
    """The folder for this config's checkpoints, which are of no use once the config is refused."""
    folder = stage / "work" / config.fingerprint()
    if any(map(is_intact, folder.glob("*.ckpt"))):
        say("Resuming the interrupted training.")
    try:
        yield folder
    except (TypeError, ValueError):
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _described(splits: Splits) -> str:
    parts = {"training": splits.train, "validation": splits.val, "test": splits.tables.test}
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in parts.items() if rows)
    names, totals = splits.schema.classes.names, splits.train.totals()
    classes = f"The positive class is {names[1]!r}" if len(names) == 2 else f"{len(names)} classes"
    share = (totals[1] if len(names) == 2 else totals.min()) / totals.sum()
    which = "" if len(names) == 2 else "the rarest "
    return f"Rows: {sizes}. {classes} ({which}{percent(float(share))})."


def bias_and_variance(config: Experiment, source: Source) -> dict[str, Any]:
    """Retrain on resampled training rows, and split the error on the test rows."""
    pool, test = source.test_split()
    if test is None and not config.data.test_path:
        raise ValueError("bias_variance needs test rows. Set data.test_size above 0.")
    held = source.split(pool, test, validate=False).test
    assert held

    def probabilities(rows: NDArray[np.intp]) -> Tensor:
        splits = source.split(pool[rows], test, validate=not config.ensemble)
        assert splits.tables.test
        run = Fit(replace(config, decision=None), config.seed).on(splits)
        return run.scores(run.table_logits(splits.tables.test.table))

    say(f"Retraining {config.bias_variance} times for bias and variance.")
    parts = decompose_error(
        probabilities,
        source.all.labels[pool],
        held.y,
        weights=held.weights,
        groups=source.all.take(pool).groups,
        rounds=config.bias_variance,
        seed=config.seed,
    )
    return {name: getattr(parts, name) for name in ("error", "bias_squared", "variance")}
