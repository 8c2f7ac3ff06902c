"""The default model on sharp rules, on 1,000 classes, and on one row at a time.

python -m benchmarks.table_limits [sharp] [classes] [one_row]
"""

import argparse
import statistics
import time
import timeit
import warnings
from functools import partial

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.metrics import average_precision_score

import imbtrain as it
from benchmarks import event_logs
from benchmarks.datasets import load_table
from benchmarks.timing import print_header, print_row

# Where 70% of the rows are positive, against 0.2% elsewhere. a and b run from 0 to 99.
RULES = {
    "diagonal band": lambda t: abs(t.a - t.b - 7) <= 1,
    "bent band": lambda t: abs(0.6 * t.a + t.b + 0.004 * t.a**2 - 90) <= 1.2,
    "ring": lambda t: abs(np.hypot(t.z0, t.z1) - 1.2) < 0.025,
    "two boxes": lambda t: (abs(t.z0 - 0.5) < 0.1) & (abs(t.z1) < 0.2) | (t.z2 > 1) & (t.a == 40),
    "three-way": lambda t: (t.z0 > 0.8) & (t.z1 < -0.5) & t.b.between(20, 45),
}
LIGHTGBM = [{}, {"n_estimators": 400, "learning_rate": 0.03}]


def ruled(rule, rows, rng):
    table = pd.DataFrame(rng.normal(size=(rows, 6))).add_prefix("z")
    table[["a", "b"]] = rng.integers(100, size=(rows, 2))
    truth = np.where(rule(table), 0.7, 0.002)
    return table, rng.random(rows) < truth, truth


def sharp():
    print_header("AP", "Rows", "imbtrain", "LightGBM", "slower LightGBM", "True probabilities")
    for name, rule in RULES.items():
        for rows in (5000, 30_000):
            results = []
            for rng in map(np.random.default_rng, (100, 101)):
                (x, y, _), (test, later, truth) = ruled(rule, rows, rng), ruled(rule, 40_000, rng)
                models = (
                    it.ImbalancedClassifier(),
                    *(LGBMClassifier(verbose=-1, **k) for k in LIGHTGBM),
                )
                scores = [model.fit(x, y).predict_proba(test)[:, 1] for model in models]
                results.append([average_precision_score(later, own) for own in (*scores, truth)])
            print_row(name, f"{rows:,}", *(f"{ap:.2f}" for ap in np.mean(results, 0)))


def classes(count=1000, rows=50_000):
    """Gaussian classes in 20 columns, whose sizes fall to a hundredth."""
    rng = np.random.default_rng(0)
    centres, shares = rng.normal(size=(count, 20)), np.geomspace(1, 0.01, count)
    y = np.r_[np.arange(count).repeat(3), rng.choice(count, rows + 2000, p=shares / shares.sum())]
    x = centres[y] + 0.8 * rng.normal(size=(len(y), 20))
    start = time.perf_counter()
    model = it.ImbalancedClassifier().fit(x[:rows], y[:rows])
    seconds = time.perf_counter() - start
    best = (x[rows:] @ centres.T - (centres**2).sum(1) / 2) / 0.8**2 + np.log(shares)
    print_header("Classes", "Rows", "Seconds", "Accuracy", "Best possible")
    accuracies = ((s.argmax(1) == y[rows:]).mean() for s in (model.predict_proba(x[rows:]), best))
    print_row(count, rows, seconds, *accuracies)


def one_row():
    tables = {name: load_table(name)[:2] for name in ("mammography", "bank_marketing", "satimage")}
    tables["log with 5,000 ids"] = event_logs.log(*event_logs.CASES["5,000 ids"], 0)[:2]
    print_header("One row, ms", "Columns", "`predict_proba`", "`predict`")
    for name, (table, y) in tables.items():
        model, rows = (
            it.ImbalancedClassifier().fit(table, y),
            [table[i : i + 1] for i in range(200)],
        )
        medians = (
            statistics.median(timeit.timeit(partial(call, row), number=1) for row in rows)
            for call in (model.predict_proba, model.predict)
        )
        print_row(name, table.shape[1], *(1000 * seconds for seconds in medians))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sharp, classes, one_row)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    for name in parser.parse_args().parts:
        parts[name]()
