"""Time ``imbtrain fit`` with each method, on a table and on one ten times as long.

python -m benchmarks.methods [--rows N ...]
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from benchmarks.runs import write_table
from benchmarks.timing import print_header, print_row
from imbtrain import cli

PARTS = {
    "network": "MLP",
    "sampler": "UnderSampler OverSampler BalancedSampler WeightedSampler ClusterSampler "
    "HardNegativeSampler SMOTESampler BorderlineSMOTESampler ADASYNSampler",
    "resampler": "random_oversample smote borderline_smote adasyn random_undersample "
    "cluster_undersample near_miss distance_undersample enn tomek_links smote_enn smote_tomek",
    "callbacks": "EmbeddingSMOTE EmbeddingBorderlineSMOTE EmbeddingADASYN EmbeddingMixup",
    "loss": "CostWeightedCrossEntropy ExpectedCostLoss FocalLoss ClassBalancedLoss "
    "LogitAdjustedLoss LDAMLoss",
    "ensemble": "TableModel Bagging RUSBoost AdaOUBoost Stacking",
}


def fit(table, *options):
    """Seconds for 300 steps and all the rest of a run, and its test average precision."""
    out = table.with_name("run")
    data = ["--data.path", str(table), "--data.target", "label", "--out", str(out), "--overwrite"]
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        cli.run(["fit", *data, "--trainer.max_steps", "300", *options])
    return time.perf_counter() - start, json.loads((out / "metrics.json").read_text())["ap"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000, 300_000])
    sizes = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        tables = [Path(folder, f"{rows}.parquet") for rows in sizes]
        for table, rows in zip(tables, sizes, strict=True):
            write_table(table, rows, 100)
        fit(tables[0])  # so that no method pays for the imports
        print_header(
            "Method", *(f"{rows:,} rows: {what}" for rows in sizes for what in ("s", "AP"))
        )
        for part, names in PARTS.items():
            for name in names.split():
                cells = [cell for table in tables for cell in fit(table, f"--{part}", name)]
                print_row(f"`{name}`", *cells)
