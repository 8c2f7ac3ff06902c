"""How often a run's 95% intervals hold the measured model's figures on fresh rows.

    python -m benchmarks.intervals [KINDS] [--runs 40] [--network MLP]

Each run draws a log of events, and fits and tests on it as imbtrain fit does. The truth comes
from predict on many fresh days, scored by scikit-learn and NumPy.
"""

import argparse
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from benchmarks.timing import print_header, print_row
from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.source import Source
from imbtrain.experiment.fit import Fit
from imbtrain.experiment.method import Method
from imbtrain.experiment.resolve import resolved

DAY_ROWS, DAYS, FRESH_DAYS, LIMIT, ALERT_COST = 200, 30, 600, 5, 10
COSTS = CostOptions(fp=ALERT_COST, tp=ALERT_COST, fn="amount")
BUDGET = {"use": "Budget", "limit": LIMIT, "per": "when"}
FIGURES = ["ap", "roc_auc", "recall", "precision", "cost", "savings", "saved"]


@dataclass
class Kind:
    data: dict = field(default_factory=dict)
    decision: dict | None = None
    visits: int = 1  # rows of one customer, who share most of their risk
    bursts: float = 0  # how much the rate differs from day to day, in log odds
    kept: int = 1  # one in so many negatives is in the log
    rate: float = -5  # the log odds of an average row


KINDS = {
    "stratified": Kind(),
    "few positives": Kind(rate=-6.5),
    "grouped": Kind({"group": "customer"}, visits=8),
    "timed": Kind({"time": "when"}, bursts=0.3),
    "weighted": Kind({"weight": "weight"}, kept=10),
    "budgeted": Kind(decision=BUDGET, bursts=0.3),
    "weighted and budgeted": Kind({"weight": "weight"}, BUDGET, kept=10),
}


def events(kind, days, rng):
    rows = days * DAY_ROWS
    customer, day = np.arange(rows) // kind.visits, np.arange(rows) // DAY_ROWS
    x = 0.9 * rng.normal(size=(rows, 3))[customer] + 0.45 * rng.normal(size=(rows, 3))
    odds = kind.rate + 1.5 * x[:, 0] + x[:, 1] + kind.bursts * rng.normal(size=days)[day]
    luck = rng.random(rows)
    luck = np.where(rng.random(rows) < 0.6, luck[customer], luck) if kind.visits > 1 else luck
    seconds = ((day + rng.random(rows)) * 86_400).astype("timedelta64[s]")
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(
        when=np.datetime64("2024-01-01") + seconds,
        customer=customer,
        amount=rng.lognormal(5, 1, rows),
        label=(luck < expit(odds)).astype(int),
    )


def source_of(kind, seed):
    """A log of about as many rows, however it was downsampled."""
    rng = np.random.default_rng(seed)
    log = events(kind, DAYS * min(kind.kept, 3), rng)
    log = log[(log.label == 1) | (rng.random(len(log)) < 1 / kind.kept)]
    log = log.assign(weight=np.where(log.label, 1, kind.kept))
    unused = {"when", "customer", "weight"} - set(kind.data.values())
    options = DataOptions(target="label", drop=sorted(unused), **kind.data)
    return Source.read(log, options, COSTS, seed)


def truth(run, kind, seed, days=FRESH_DAYS):
    """The run's figures on fresh rows. Totals are for one row."""
    fresh = events(kind, days, np.random.default_rng([seed, 1]))
    scored, y = run.predict(fresh), fresh.label.to_numpy()
    alerts = (scored.decision == "1").to_numpy()
    cost, nothing = np.where(alerts, ALERT_COST, y * fresh.amount).mean(), (y * fresh.amount).mean()
    return {
        "ap": average_precision_score(y, scored.p_1),
        "roc_auc": roc_auc_score(y, scored.p_1),
        "recall": recall_score(y, alerts),
        "precision": precision_score(y, alerts),
        "cost": cost,
        "savings": 1 - cost / (nothing if kind.decision else min(nothing, ALERT_COST)),
        "saved": nothing - cost,
    }


def outcomes(figures, true):
    """For each figure: whether its interval holds the truth, its error, and how wide that is."""
    values, ends = ({**part, **part["decisions"]} for part in (figures, figures["intervals"]))
    values["saved"] = figures["totals"]["saved"] / figures["real_life_rows"]
    ends["saved"] = np.divide(ends["totals"]["saved"], figures["real_life_rows"])
    return [
        {
            "figure": name,
            "holds": ends[name][0] <= true[name] <= ends[name][1],
            "error": values[name] - true[name],
            "width": ends[name][1] - ends[name][0],
        }
        for name in FIGURES
        if values[name] is not None
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--network", help="In place of the default table model.")
    args = parser.parse_args()
    print_header("Intervals that hold", *FIGURES, "Recall: mean error", "Recall: mean width")
    for name in args.kinds:
        kind, found = KINDS[name], []
        for seed in range(args.runs):
            source = source_of(kind, seed)
            method = resolved(Method(network=args.network, decision=kind.decision), source.options)
            run, evaluation = Fit(method, seed).measured(source.splits(validate=bool(args.network)))
            found += outcomes(evaluation.figures(), truth(run, kind, seed))
        means = pd.DataFrame(found).groupby("figure").mean()
        shares = (f"{means.holds[figure]:.0%}" for figure in FIGURES)
        print_row(name, *shares, f"{means.error.recall:+.3f}", f"{means.width.recall:.2f}")


if __name__ == "__main__":
    main()
