"""``imbtrain predict``, ``evaluate`` and ``revise``: what is done with a saved run."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from imbtrain.cli.config import Revision
from imbtrain.cli.formats import listed, percent
from imbtrain.cli.progress import say, spinner
from imbtrain.data.options import Name, changed
from imbtrain.data.reading.files import check_reading
from imbtrain.data.reading.parquet import is_parquet
from imbtrain.experiment.evaluation.decided import caveats
from imbtrain.experiment.evaluation.testing import on_table
from imbtrain.experiment.folder import REPORT_FILES, staged
from imbtrain.experiment.run import Run, load_run

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^\s*[+-]?[\d.,]+(e[+-]?\d+)?\s*$"


def predict(
    run: str,
    path: str,
    out: str | None,
    carry: Sequence[Name],
    changes: Revision,
    overwrite: bool,
    trust: bool,
    allow_drift: bool,
    explain: int,
) -> None:
    """Write one row for each row of ``path``, to ``out`` or to standard output."""
    target = None if out is None else _checked_target(Path(out).expanduser(), path, overwrite)
    loaded = _revised(_for_tables(run, trust), changes, path, allow_drift)
    scored = loaded.predict_chunks(
        path, carry, changes.data, allow_drift=allow_drift, explain=explain
    )
    chunks: Iterator[pa.Table] = map(_as_arrow, scored)
    if target is None:
        _write_csv(chunks, sys.stdout.buffer)
    else:
        chunks = chain([next(chunks)], chunks)  # so that a bad file fails before a folder is made
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".") as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                (_write_parquet if is_parquet(target) else _write_csv)(_counted(chunks), file)
            draft.replace(target)
        say(f"Wrote {target}.")
    for note in caveats(loaded.schema, loaded.spec.calibrated):
        say(note)


def evaluate(
    run: str,
    path: str,
    out: str | None,
    changes: Revision,
    overwrite: bool,
    trust: bool,
    allow_seen: bool,
    show_mistakes: bool,
) -> None:
    """Score a run on the labelled rows of ``path``, and write a report."""
    # matplotlib is slow to import, and predict does not need it.
    from imbtrain.cli.mistakes import worst_mistakes
    from imbtrain.cli.report import write_report
    from imbtrain.cli.results import described
    from imbtrain.cli.setup import period
    from imbtrain.cli.summary import show, show_result

    loaded, name = _revised(_for_tables(run, trust), changes, path, True), Path(path).name
    folder = Path(out).expanduser() if out else Path(run, f"evaluation-{Path(path).stem}")
    with staged(folder, REPORT_FILES, overwrite) as stage:
        evaluation, rows, notes = on_table(
            loaded, loaded.schema.read_table(path, changes.data), allow_seen
        )
        split = f"{len(rows):,} rows of {name}{period(loaded.schema, rows)}."
        figures = described(loaded, evaluation, rows, split, notes)
        figures |= worst_mistakes(evaluation, rows, show_mistakes)
        write_report(stage / "result", f"{Path(run).resolve().name} on {name}", figures, evaluation)
    show_result(figures)
    show(*notes, f"Wrote {folder / 'report.html'}.")


def revise(
    run: str,
    path: str | None,
    out: str,
    changes: Revision,
    overwrite: bool,
    trust: bool,
    allow_drift: bool,
) -> None:
    """Save a copy of a run that decides in another way."""
    if (path is None) == (changes.data.true_rate == "estimate"):
        raise ValueError(
            "A file of rows and --data.true_rate estimate go together. Pass both or none."
        )
    loaded = load_run(run, trust=trust)
    new = _revised(loaded, changes, path, allow_drift)
    if new is loaded:
        raise ValueError("Nothing would change. Pass --costs, --decision or --data.true_rate.")
    new.save(out, overwrite=overwrite)
    print(f"Saved the run in {out}. To test it: imbtrain evaluate {shlex.quote(out)} FILE")


def _revised(run: Run, changes: Revision, path: str | None, allow_drift: bool) -> Run:
    check_reading(changes.data, [path] if path else [])
    rate = changes.data.true_rate
    if rate is None and not changes.decision and not changed(changes.costs):
        return run
    if isinstance(rate, str):
        rate = run.estimate_rate(path, changes.data, allow_drift=allow_drift)
        shares = zip(rate.items(), run.schema.shares, strict=True)
        moves = [f"{name!r} {percent(new)} (was {percent(old)})" for (name, new), old in shares]
        say(f"Estimated shares: {listed(moves)}.")
    new = run.revised(costs=changes.costs, decision=changes.decision, true_rate=rate)
    if isinstance(changes.data.true_rate, str):
        # Labelled rows must not be weighted to agree with an estimate.
        new.schema.options.true_rate = None
    return new


def _for_tables(folder: str, trust: bool) -> Run:
    run = load_run(folder, trust=trust)
    if not run.schema.encoder.width:
        raise ValueError(
            f"The run in {folder} was trained on a datamodule, so it cannot read a table. "
            "Use imbtrain.load_run in Python."
        )
    return run


def _checked_target(target: Path, source: str, overwrite: bool) -> Path:
    if target.is_dir() or not (is_parquet(target) or target.suffix.lower() == ".csv"):
        raise ValueError(f"--out {target} is not a .csv or .parquet file. Name it as one.")
    if target.exists() and Path(source).expanduser().resolve() == target.resolve():
        raise ValueError(f"--out {target} is the input file. Choose another name.")
    if target.exists() and not overwrite:
        raise ValueError(f"{target} already exists. Pass another --out, or --overwrite.")
    return target


def _as_arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def _counted(chunks: Iterator[pa.Table]) -> Iterator[pa.Table]:
    rows = 0
    with spinner(transient=True) as progress:
        for chunk in chunks:
            rows += len(chunk)
            progress.update(progress.task_ids[0], description=f"Scored {rows:,} rows")
            yield chunk


def _write_parquet(chunks: Iterator[pa.Table], file: BinaryIO) -> None:
    first = next(chunks)
    with pq.ParquetWriter(file, first.schema, use_dictionary=["decision"]) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(chunk.cast(first.schema))


def _write_csv(chunks: Iterator[pa.Table], file: BinaryIO) -> None:
    for index, chunk in enumerate(chunks):
        names = _as_text(pa.array(chunk.column_names)).to_pylist()
        safe = pa.table(list(map(_as_text, chunk.columns)), names=names)
        pyarrow.csv.write_csv(safe, file, pyarrow.csv.WriteOptions(include_header=not index))


def _as_text(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    text = cells.cast(pa.string())
    risky = pc.and_not(
        pc.match_substring_regex(text, _FORMULA),
        pc.match_substring_regex(text, _NUMBER, ignore_case=True),
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
