"""ROC AUC and average precision as a class grows rarer, and where undersampling puts the cut."""

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

import imbtrain as it
from benchmarks.questions import IMAGES
from benchmarks.timing import print_header, print_row
from imbtrain.functional import random_undersample
from imbtrain.functional.metrics import average_precision, roc_auc

IMBALANCES = [10, 100, 1000, 10_000]
FEATURES = ["broad", "sharp"]
TRAIN_RARE, TEST_RARE, TEST_COMMON = 200, 20_000, 2_000_000
SEEDS = 5


def generated(rare, common, rng):
    """Gaussian noise. All rare rows stand out a little in feature 0, and 60% far in feature 1."""
    x = rng.standard_normal((rare + common, 2))
    x[:rare, 0] += 2.5
    x[:rare, 1] += 5 * (rng.random(rare) < 0.6)
    return x, (np.arange(len(x)) < rare).astype(int)


def models(x, y, seed):
    """Each way of training, as a function from rows to the rare class's probability."""
    kept = random_undersample(x, y, generator=torch.Generator().manual_seed(seed))
    # The default tolerance is on the mean gradient, which at 1:10,000 is small from the start.
    whole, under = (LogisticRegression(tol=1e-8).fit(*rows) for rows in [(x, y), kept[:2]])
    correct = it.Calibrator.from_priors(trained=kept.y.bincount(), prior=y.mean())
    return {
        "all rows": lambda x: whole.predict_proba(x)[:, 1],
        "undersampled": lambda x: under.predict_proba(x)[:, 1],
        "undersampled, corrected": lambda x: correct(under.decision_function(x))[:, 1].numpy(),
    }


def measure():
    x, y = generated(TEST_RARE, TEST_COMMON, np.random.default_rng(SEEDS))
    rankings, cuts = [], []
    for imbalance in IMBALANCES:
        # One test set serves every imbalance: its common rows are weighted to give the mix.
        weights = np.where(y == 1, 1, imbalance * TEST_RARE / TEST_COMMON)
        for name, scores in zip(FEATURES, torch.from_numpy(x).T.sigmoid(), strict=True):
            figures = (float(metric(scores, y, weights)) for metric in (roc_auc, average_precision))
            rankings.append((name, imbalance, *figures))
        for seed in range(SEEDS):
            train = generated(TRAIN_RARE, TRAIN_RARE * imbalance, np.random.default_rng(seed))
            for name, model in models(*train, seed).items():
                probs = model(x)
                found = (probs[y == 1] > 0.5).sum()
                precision = found / weights[probs > 0.5].sum()
                ap = float(average_precision(probs, y, weights))
                cuts.append((name, imbalance, found / TEST_RARE, precision, ap))
    return [
        pd.DataFrame(rows, columns=["name", "imbalance", *columns])
        .groupby(["name", "imbalance"])
        .mean()
        for rows, columns in [
            (rankings, ["ROC AUC", "Average precision"]),
            (cuts, ["Recall at 0.5", "Precision at 0.5", "Average precision"]),
        ]
    ]


def report(rankings, cuts):
    for table in (rankings, cuts):
        print_header("", "Imbalance", *table.columns)
        for (name, imbalance), *figures in table.itertuples():
            print_row(name, f"1:{imbalance:,}", *(f"{figure:.3f}" for figure in figures))

    figure = Figure(figsize=(12, 3.3), layout="constrained")
    panels = [rankings[column] for column in rankings] + [cuts[column] for column in cuts][:2]
    styles = {
        "broad": "C4o-",
        "sharp": "C2o-",
        "all rows": "C0o-",
        "undersampled": "C1o-",
        "undersampled, corrected": "kx:",
    }
    row = figure.subplots(1, 4, sharey=True)
    for axes, panel in zip(row, panels, strict=True):
        for name, values in panel.groupby("name"):
            axes.plot([f"1:{n:,}" for n in IMBALANCES], values, styles[name], label=name)
        axes.set(title=panel.name, ylim=(0, 1.03))
    figure.legend(handles=[*row[0].lines, *row[2].lines], loc="outside lower center", ncols=5)
    figure.savefig(IMAGES / "ranking.png", dpi=80)


if __name__ == "__main__":
    report(*measure())
