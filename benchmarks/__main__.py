"""Rerun every benchmark, one process after another. It takes most of a day on two cores.

python -m benchmarks [--creditcard FILE] [NAME ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile

TIMED_TABLES = (
    "bank_marketing credit_kaggle2011 creditcard_fraud mammography nass_crash shuttle_multi sylva "
    "150000 1500000"
)
# For each script, the arguments of each of its runs.
RUNS = {
    "main_job": [""],
    "tables": [
        "--results {results}",
        f"--creditcard {{creditcard}} --results {{results}} --time --sets {TIMED_TABLES}",
    ],
    "event_logs": [""],
    "table_limits": [""],
    "resampling": ["generated", "generated --rows 1000", "real --budget 0.1", "million"],
    "outliers": [""],
    "rare_events": ["run --thin 1 10", "run --fraud {creditcard}"],
    "samplers": ["draw huge loader stream"],
    "sampler_peers": [""],
    "embedding_quality": ["--results {results}"],
    "fine_tuning": ["--results {results}"],
    "embedding_cost": [""],
    "content": [""],
    "losses": ["speed", "step", "rare"],
    "decisions": ["calibration", "floor", "coverage", "speed", "metrics"],
    "ensembles": ["speed", "scores"],
    "runs": ["sizes", "stream", "sorted", "compare", "help"],
    "intervals": [""],
    "methods": [""],
    "questions.ranking": [""],
    "questions.outliers": [""],
    "questions.data_or_loss": ["scores", "time"],
    "questions.bias_variance": [""],
}
# These keep glibc from handing memory back, whose page faults would swamp small differences.
KEEP = {"MALLOC_TRIM_THRESHOLD_": "4000000000"}
ENVIRONMENTS = {
    "losses": KEEP | {"MALLOC_MMAP_THRESHOLD_": "4000000000"},
    "embedding_cost": KEEP | {"MALLOC_MMAP_MAX_": "0"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(RUNS), help=f"some of {', '.join(RUNS)}")
parser.add_argument("--creditcard", default="data/creditcard.csv")
options = parser.parse_args()
if unknown := set(options.names) - set(RUNS):
    parser.error(f"there is no benchmark {min(unknown)!r}")

failed = []
for name in options.names:
    for arguments in RUNS[name]:
        with tempfile.TemporaryDirectory() as folder:
            paths = {"creditcard": options.creditcard, "results": f"{folder}/results.jsonl"}
            words = [word.format(**paths) for word in arguments.split()]
            print(f"\n## {name}", *words, flush=True)
            environment = dict(os.environ) | ENVIRONMENTS.get(name, {})
            command = [sys.executable, "-m", f"benchmarks.{name}", *words]
            if subprocess.run(command, env=environment, check=False).returncode:
                failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
