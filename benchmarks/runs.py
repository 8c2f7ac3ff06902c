"""Time and peak memory of the command line, in real processes.

python -m benchmarks.runs sizes|stream|sorted|compare|help [--rows N ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from sklearn.metrics import average_precision_score

from benchmarks.datasets import DATA
from benchmarks.timing import print_header, print_row

FEATURES = 10


def write_table(path, rows, one_in, seed=0, order=""):
    """Uniform features and a category. Three of the features are shifted in the rare rows."""
    columns = [f"(random() + {0.5 * (i < 3)} * label)::FLOAT AS x{i}" for i in range(FEATURES)]
    with duckdb.connect() as database:
        database.execute("SET threads = 1").execute(f"SELECT setseed({seed})").fetchall()
        database.sql(
            f"COPY (SELECT {', '.join(columns)}, 'shop ' || hash(i) % 4 AS shop, label FROM "
            f"(SELECT i, (i % {one_in} = 0)::INT AS label FROM range({rows}) AS t(i)) {order}) "
            f"TO '{path}'"
        )


def measure(name, *arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "imbtrain", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors.decode())
    report = Path(arguments[-1], "metrics.json")
    ap = f"{json.loads(report.read_text())['ap']:.3f}" if report.exists() else ""
    print_row(name, f"{time.perf_counter() - start:.1f}", f"{usage.ru_maxrss / 1024:.0f}", ap)


def fit_and_predict(folder, rows):
    table, run = folder / f"{rows}.csv", folder / f"run-{rows}"
    write_table(table, rows, 100)
    measure(
        f"`fit`, {rows:,} rows", "fit", "--data.path", table, "--data.target", "label", "--out", run
    )
    measure(f"`predict`, {rows:,} rows", "predict", run, table, "--out", f"{run}.csv")


def large_file(folder, rows):
    write_table(table := folder / f"{rows}.parquet", rows, 10_000)
    data = ["--data.path", table, "--data.target", "label", "--data.stream", "true"]
    measure(f"`fit`, {rows:,} rows", "fit", *data, "--out", folder / f"run-{rows}")


def sorted_file(folder, rows):
    """Fit on a file that is sorted by a telling feature, and test on fresh rows."""
    table, fresh, scored = (folder / f"{name}.parquet" for name in ("sorted", "fresh", "scored"))
    write_table(table, rows, 10_000, order="ORDER BY x0")
    write_table(fresh, rows, 10_000, seed=0.5)
    data = ["--data.path", table, "--data.target", "label", "--data.stream", "true"]
    measure(f"`fit`, {rows:,} sorted rows", "fit", *data, "--out", folder / "run")
    measure(f"`predict`, {rows:,} fresh rows", "predict", folder / "run", fresh, "--out", scored)
    truth = duckdb.sql(
        f"SELECT label, (least(x0, x1, x2) >= 0.5)::INT + (greatest(x0, x1, x2) > 1)::INT AS best "
        f"FROM '{fresh}'"
    ).df()
    for name, scores in (
        ("the run", duckdb.sql(f"SELECT p_1 FROM '{scored}'").df().p_1),
        ("the true odds", truth.best),
    ):
        print_row(f"Fresh rows, by {name}", "", "", average_precision_score(truth.label, scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sizes", "stream", "sorted", "compare", "help"])
    parser.add_argument("--rows", type=int, nargs="+")
    options = parser.parse_args()
    print_header("Command", "Seconds", "Peak MB", "Test AP")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.part == "sizes":
            for rows in options.rows or (100_000, 1_000_000):
                fit_and_predict(folder, rows)
        elif options.part == "stream":
            for rows in options.rows or [50_000_000]:
                large_file(folder, rows)
        elif options.part == "sorted":
            sorted_file(folder, *options.rows or [5_000_000])
        elif options.part == "compare":
            data = ["--data.path", DATA / "mammography.parquet", "--data.target", "target"]
            measure("`compare`, mammography", "compare", *data, "--out", folder / "compared")
        else:
            measure("`fit --help`", "fit", "--help")
