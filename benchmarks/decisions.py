"""Calibrators, thresholds and metrics against scikit-learn's.

python -m benchmarks.decisions calibration|floor|speed|metrics|coverage
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn import metrics as sk
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import TunedThresholdClassifierCV
from torch import nn

import imbtrain as it
from benchmarks.datasets import BINARY, MULTICLASS, load_splits
from benchmarks.losses import mlp
from benchmarks.timing import fastest_times, print_header, print_row
from imbtrain.decision import BestThreshold, Budget, RecallFloor
from imbtrain.functional import metrics
from imbtrain.metrics import bootstrap

MISS_COSTS = (2, 5, 10, 20, 50, 100)


class GivenLogits(ClassifierMixin, BaseEstimator):
    """A classifier whose features are its logits, so that scikit-learn calibrates ours."""

    def fit(self, logits, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, logits):
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict(self, logits):
        return logits.argmax(1)


def sklearn_calibrator(method, logits, y):
    frozen, rows = FrozenEstimator(GivenLogits().fit(logits, y)), np.arange(len(y))
    return CalibratedClassifierCV(frozen, method=method, cv=[(rows, rows)]).fit(logits, y)


def trained(x, y, loss):
    network = mlp(x.shape[1], 64, 32, int(y.max()) + 1)
    optimizer = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
    for rows in torch.randint(len(y), (np.clip(15 * len(y) // 128, 150, 600), 128)):
        optimizer.zero_grad()
        loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return network.requires_grad_(False)


def relative_cost(probs, y):
    """Cost over that of the best constant action, for misses of several costs."""
    classes, ratios = probs.shape[1], []
    for miss in MISS_COSTS:
        errors = torch.full((classes,), float(miss)).index_fill(0, y.bincount().argmax(), 1)
        costs = it.CostMatrix(errors - errors.diag(), rows="predicted")
        ratios.append(1 - metrics.savings(it.MinExpectedCost(costs)(probs), y, costs).item())
    return np.mean(ratios)


def calibration_results(name, seed):
    torch.manual_seed(seed)
    splits = [map(torch.tensor, split) for split in load_splits(name, seed)]
    (x, y), (x_val, y_val), (x_test, y_test) = splits
    counts = y.bincount()
    for loss in (nn.CrossEntropyLoss(), it.ClassBalancedLoss(counts, beta=1), it.FocalLoss()):
        network = trained(x, y, loss)
        val, test, classes = network(x_val), network(x_test), len(counts)
        probs = {"Calibrator": it.Calibrator(classes).fit(val, y_val)(test)}
        if classes == 2:
            probs["segments=8"] = it.Calibrator(2, segments=8).fit(val, y_val)(test)
        for method in ("sigmoid", "isotonic", "temperature"):
            peer = sklearn_calibrator(method, val.double().numpy(), y_val.numpy())
            probs[method] = torch.tensor(peer.predict_proba(test.double().numpy()))
        for method, p in probs.items():
            log_loss = nn.functional.nll_loss(p.clamp_min(1e-7).log(), y_test).item()
            yield name, method, relative_cost(p, y_test), log_loss


def calibration(seeds=5):
    for names in (BINARY, MULTICLASS):
        rows = [
            row
            for name in names
            for seed in range(seeds)
            for row in calibration_results(name, seed)
        ]
        results = pd.DataFrame(rows, columns=["set", "method", "cost", "log loss"])
        table = results.pivot_table("cost", "set", "method", sort=False)
        for figure in ("cost", "log loss"):
            table.loc[f"Mean {figure}"] = results.groupby("method")[figure].mean()
        print_header("Set", *table.columns)
        for name, values in table.iterrows():
            print_row(name, *(f"{value:.3f}" for value in values))


def floor(trials=5000):
    print_header("Positives", "Recall", "Confidence", "Floor held", "Plain quantile held")
    for positives, recall, confidence in [(29, 0.9, 0.95), (100, 0.8, 0.9), (1000, 0.95, 0.99)]:
        rule, scores = RecallFloor(recall, confidence), torch.randn(trials, positives)
        ours = [rule.fit(row, torch.ones(positives)).threshold.item() for row in scores]
        plain = scores.quantile(1 - recall, 1, interpolation="lower")
        held = [float((stats.norm.sf(found) >= recall).mean()) for found in (ours, plain)]
        print_row(positives, recall, confidence, *held)


def rare_scores(rows, rate=0.01):
    y = (torch.rand(rows) < rate).long()
    return (torch.randn(rows) + 2 * y).numpy(), y.numpy()


def race(title, ours, peer):
    times = fastest_times({"ours": ours, "peer": peer}, budget=0.4)
    print_row(
        title, 1e3 * times["ours"], round(1e3 * times["peer"], 1), times["peer"] / times["ours"]
    )


def race_thresholds(rows):
    z, y = rare_scores(rows)
    x, rule = z[:, None], BestThreshold("balanced_accuracy")
    model = LogisticRegression().fit(x[:10_000], y[:10_000])
    peer = TunedThresholdClassifierCV(model, scoring="balanced_accuracy", cv="prefit", refit=False)
    race(
        f"Threshold, {rows:,} rows",
        lambda: rule.fit(model.predict_proba(x), y),
        lambda: peer.fit(x, y),
    )


def race_calibrators(rows, classes, segments=1):
    y = torch.cat(
        [
            torch.arange(classes),
            torch.multinomial(0.02 ** torch.linspace(0, 1, classes), rows - classes, True),
        ]
    )
    logits = torch.randn(rows, classes).scatter_add(1, y[:, None], torch.full((rows, 1), 3.0))
    race(
        f"Calibrator, {rows:,} x {classes:,}, segments={segments}",
        partial(it.Calibrator(classes, segments=segments).fit, logits, y),
        partial(
            sklearn_calibrator,
            "sigmoid" if segments == 1 else "isotonic",
            logits.numpy(),
            y.numpy(),
        ),
    )


def speed():
    print_header("Fit", "imbtrain, ms", "scikit-learn, ms", "Ratio")
    for rows in (10_000, 1_000_000):
        race_thresholds(rows)
    for case in [(20_000, 2), (1_000_000, 2), (20_000, 1000), (20_000, 2, 8), (1_000_000, 2, 8)]:
        race_calibrators(*case)
    print_header("Rows", "MinExpectedCost, ms", "Budget by group, ms", "BestThreshold, ms")
    costs = it.CostMatrix.binary(fp=1, fn=50)
    for rows in (1_000_000, 10_000_000):
        z, y = rare_scores(rows)
        probs, days = torch.sigmoid(2 * torch.tensor(z) - 6.6), torch.randint(365, (rows,))
        calls = {
            "rule": partial(it.MinExpectedCost(costs), probs),
            "budget": partial(Budget(costs, limit=100), probs, groups=days),
            "threshold": partial(BestThreshold().fit, probs, y),
        }
        print_row(f"{rows:,}", *(round(1e3 * t) for t in fastest_times(calls, 1.5, 5).values()))


def metric_speed():
    print_header("Metric", "imbtrain, ms", "scikit-learn, ms", "Ratio")
    pairs = [
        ("Average precision", metrics.average_precision, sk.average_precision_score),
        ("ROC AUC", metrics.roc_auc, sk.roc_auc_score),
    ]
    for rows in (10_000, 1_000_000, 10_000_000):
        z, y = rare_scores(rows)
        for title, ours, peer in pairs:
            race(f"{title}, {rows:,} rows", partial(ours, z, y), partial(peer, y, z))
    z, y = rare_scores(20_000)
    race(
        "Bootstrap of average precision, 20,000 rows",
        partial(bootstrap, metrics.average_precision, z, y),
        partial(
            stats.bootstrap,
            (y, z),
            sk.average_precision_score,
            paired=True,
            n_resamples=1000,
            method="percentile",
        ),
    )


def coverage(trials=300):
    truth = metrics.average_precision(*rare_scores(5_000_000, 0.02)).item()
    interval = partial(
        bootstrap, metrics.average_precision, resamples=300, generator=torch.default_generator
    )
    intervals = [interval(*rare_scores(1000, 0.02)) for _ in range(trials)]
    held = np.mean([low <= truth <= high for _, low, high in intervals])
    print(f"With about 20 positives, {held:.1%} of 95% intervals held the true average precision.")


if __name__ == "__main__":
    parts = {
        "calibration": calibration,
        "floor": floor,
        "speed": speed,
        "metrics": metric_speed,
        "coverage": coverage,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    torch.manual_seed(0)
    parts[parser.parse_args().part]()
