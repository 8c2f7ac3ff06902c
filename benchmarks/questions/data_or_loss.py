"""Cluster undersampling and SMOTE against a cost-weighted loss, on sparse counts."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import StandardScaler

import imbtrain as it
from benchmarks.questions import IMAGES
from benchmarks.timing import fastest_times, print_header, print_row
from imbtrain.functional import cluster_undersample, knn, smote

IMBALANCES = [100, 1000, 10_000]
FEATURES, MARKERS, PROFILES = 2000, 20, 10
RARE, KEPT = 50, 1000
TEST_RARE, TEST_COMMON = 2000, 1_000_000
SEEDS = 3


def generated(rare, common, rng):
    """Counts of about 25 events a row, with the rare rows first.

    An event is one of the markers half the time in a rare row, and 1% of the time in a common one.
    Other events follow Zipf's law, in the order of the row's profile.
    """
    orders = np.random.default_rng(0).random((PROFILES, FEATURES - MARKERS)).argsort(1) + MARKERS
    y = (np.arange(rare + common) < rare).astype(int)
    lengths = rng.poisson(25, len(y))
    ranks = ((FEATURES - MARKERS + 1) ** rng.random(lengths.sum())).astype(int) - 1
    events = orders[rng.integers(PROFILES, size=len(y)).repeat(lengths), ranks]
    marked = rng.random(len(events)) < np.where(y, 0.5, 0.01).repeat(lengths)
    events[marked] = rng.integers(MARKERS, size=marked.sum())
    starts = np.append(0, lengths.cumsum())
    x = sparse.csr_matrix((np.ones(len(events)), events, starts), (len(y), FEATURES))
    x.sum_duplicates()
    return x, y


def resample(x, y, rng):
    """The common rows that undersampling keeps, and the rare rows after SMOTE."""
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    kept = cluster_undersample(x, y, counts={0: KEPT}, generator=generator)
    result = kept.then(smote, generator=generator)
    return [sparse.csr_matrix(result.x.to_dense()[result.y == label]) for label in (0, 1)]


def any_class_smote(x, rng):
    """The second fault: partners are the nearest rows of any class."""
    neighbours = knn(x[:RARE], x, k=6)[1][:, 1:].numpy()
    sources = np.arange(KEPT - RARE) % RARE
    partners = neighbours[sources, rng.integers(5, size=len(sources))]
    steps = (x[partners] - x[sources]).multiply(rng.random((len(sources), 1)))
    return sparse.vstack([x[:RARE], x[sources] + steps])


def fit(x, y, cost=1):
    return LogisticRegression(class_weight={1: cost}, tol=1e-6, max_iter=1000).fit(x, y)


def fit_stacked(common, rare):
    return fit(sparse.vstack([common, rare]), np.repeat([0, 1], KEPT))


def fit_all(x, y, imbalance, rng):
    common, rare = resample(x, y, rng)
    # The first fault: these rows alone are scaled to unit variance.
    scaled = StandardScaler(with_mean=False).fit(x).transform(common)
    mixed = any_class_smote(x, rng)
    return {
        "cost-weighted loss": fit(x, y, imbalance),
        "resampled": fit_stacked(common, rare),
        "resampled, mixed scales": fit_stacked(scaled, rare),
        "resampled, any-class neighbours": fit_stacked(common, mixed),
        "resampled, both faults": fit_stacked(scaled, mixed),
    }


def score(model, val, test, imbalance):
    x, y = test
    weights = np.where(y == 1, 1, imbalance * TEST_RARE / TEST_COMMON)
    logits = torch.from_numpy(model.decision_function(x))
    probs = it.Calibrator(2).fit(model.decision_function(val[0]), val[1])(logits)
    costs = it.CostMatrix.binary(fp=1, fn=imbalance)
    decisions = {
        "As trained": logits > 0,
        "Calibrated, same costs": it.MinExpectedCost(costs)(probs),
        "Calibrated, cut at 0.5": probs.argmax(1),
    }
    figures = {}
    for name, actions in decisions.items():
        flagged = actions.bool().numpy()
        figures[name, "precision"] = y[flagged].sum() / weights[flagged].sum()
        figures[name, "recall"] = y[flagged].sum() / TEST_RARE
    return figures | {("Any cut", "AP"): average_precision_score(y, logits, sample_weight=weights)}


def trial(imbalance, seed, test):
    rng = np.random.default_rng([imbalance, seed])
    train, val = (generated(RARE, RARE * imbalance, rng) for _ in range(2))
    models = fit_all(*train, imbalance, rng)
    return {name: score(model, val, test, imbalance) for name, model in models.items()}


def measure():
    test = generated(TEST_RARE, TEST_COMMON, np.random.default_rng(0))
    results = {
        (imbalance, name, seed): figures
        for imbalance in IMBALANCES
        for seed in range(SEEDS)
        for name, figures in trial(imbalance, seed, test).items()
    }
    return pd.DataFrame(results).T


def report(results):
    means = results.groupby(level=[0, 1], sort=False).mean()
    print_header("Imbalance", "Training", *map(": ".join, means.columns))
    for (imbalance, name), *figures in means.itertuples():
        print_row(f"1:{imbalance:,}", name, *(f"{figure:.3f}" for figure in figures))

    figure = Figure(figsize=(12, 5), layout="constrained")
    panels = means.drop(columns=[("Any cut", "AP")])
    grid = figure.subplots(2, 3, sharex=True, sharey="row")
    for axes, (decision, metric) in zip(grid.T.flat, panels, strict=True):
        bars = panels[decision, metric].unstack(sort=False).rename("1:{:,}".format)
        bars.plot.bar(ax=axes, title=f"{decision}: {metric}", rot=0, width=0.8, legend=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(IMAGES / "data_or_loss.png", dpi=80)


def time_training():
    rng = np.random.default_rng(0)

    def resampled(x, y):
        return fit_stacked(*resample(x, y, rng))

    print_header("Imbalance", "Cost-weighted loss (s)", "Resampled (s)")
    for imbalance in IMBALANCES:
        x, y = generated(RARE, RARE * imbalance, rng)
        calls = {"loss": partial(fit, x, y, imbalance), "resampled": partial(resampled, x, y)}
        print_row(f"1:{imbalance:,}", *fastest_times(calls, budget=5, rounds=3).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["scores", "time"])
    if parser.parse_args().part == "scores":
        report(measure())
    else:
        time_training()
